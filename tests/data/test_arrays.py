import numpy as np
import pytest

from mpexp.data import synthetic
from mpexp.data.arrays import arrays
from mpexp.data.mnist import crop_and_flip, mnist
from mpexp.errors import DataError

X, Y = np.arange(40.0).reshape(20, 2), np.arange(20) % 3


@pytest.mark.parametrize(
    "keys", [("x", "y"), ("X", "Y"), ("X_train", "y_train"), ("train_images", "train_labels"), ("arr_0", "arr_1")]
)
def test_key_spellings(load, keys):
    dataset = load(**dict(zip(keys, (X, Y), strict=True)))
    assert (len(dataset.train[0]), len(dataset.validation[0]), dataset.classes) == (16, 4, 3)
    assert sorted(np.r_[dataset.train[0][:, 0], dataset.validation[0][:, 0]]) == list(X[:, 0])


@pytest.mark.parametrize("labels", [np.arange(200) % 5, np.arange(200) % 10, np.arange(200) // 20])
def test_every_class_is_on_both_sides_in_any_order(load, labels):
    dataset = load(x=np.ones((200, 2)), y=labels)
    assert set(dataset.train[1]) == set(dataset.validation[1]) == set(labels)


def test_big_endian_arrays_arrive_in_the_machines_order(load):
    x, y = load(x=X.astype(">i4"), y=Y.astype(">i2"), options={"validation_share": 0}).train
    assert (x.dtype, y.dtype) == (np.int32, np.int16)
    assert (x.tolist(), y.tolist()) == (X.tolist(), Y.tolist())


def test_a_files_own_split_is_kept(load):
    dataset = load(x_train=X, y_train=Y, x_test=X[:5], y_test=Y[:5] + 1)
    assert (len(dataset.train[0]), len(dataset.validation[0]), dataset.classes) == (20, 5, 4)


@pytest.mark.parametrize(
    ("labels", "classes"), [(np.eye(3)[Y], 3), (Y * 1.0, 3), (Y + 1.0, 4), (Y > 0, 2), (Y / 7, None), (X, None)]
)
def test_classes(load, labels, classes):
    assert load(x=X, y=labels).classes == classes


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"a": X, "b": Y}, "has the arrays a, b"),
        ({"x": X, "y": Y[1:]}, "lengths differ"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": X[:, :0], "y": Y}, "no columns"),
        ({"x": X, "y": Y, "sample_weight": Y * 0}, "only zeros"),
        ({"x": X, "y": Y, "sample_weight": Y - 1}, "negative weights"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X.astype(object), "y": Y}, "pickled"),
        ({"x": X, "y": Y.astype(str)}, "not numbers"),
        ({"x": X, "y": Y, "x_val": X[:, :1], "y_val": Y}, "rows of shape"),
        ({"x": X, "y": Y, "options": {"max_bytes": 100}}, "over the limit of 100"),
    ],
)
def test_refusals(load, named, message):
    with pytest.raises(DataError, match=message):
        load(**named)


def test_a_truncated_file_is_named(tmp_path):
    np.savez(path := tmp_path / "cut.npz", x=X, y=Y)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DataError, match=r"cut\.npz is truncated"):
        arrays(path=str(path))


@pytest.mark.parametrize("make", [synthetic.vectors, synthetic.images, synthetic.sequences])
def test_synthesizers_follow_their_seed(make):
    first, again, other = (make(seed=seed, rows=16).train[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_mnist(real_data):
    dataset = mnist(path=str(real_data / "mnist.npz"))
    assert (dataset.train[0].shape, dataset.train[0].max()) == ((60000, 28, 28, 1), 1)
    assert np.bincount(dataset.validation[1])[:2].tolist() == [980, 1135]


def test_crops_shift_by_up_to_four_pixels_and_flip():
    images = np.zeros((400, 28, 28, 1))
    images[:, 14, 8] = 1
    _, rows, columns, _ = np.nonzero(crop_and_flip(images, np.random.default_rng(0)))
    assert set(rows) == set(range(10, 19))
    assert set(columns) == set(range(4, 13)) | set(range(15, 24))


def test_a_share_that_holds_nothing_out_is_reported(load):
    assert not load(x=X, y=Y).unused
    assert not load(x=X, y=Y, options={"validation_share": 0}).unused
    assert "x_val" in load(x=X, y=Y, x_val=X, y_val=Y).unused["validation_share"]
    assert "less than one row" in load(x=X, y=Y, options={"validation_share": 0.01}).unused["validation_share"]


def test_more_rows_than_mnist_has_are_reported(tmp_path):
    images = np.zeros((20, 28, 28), np.uint8)
    np.savez(path := tmp_path / "mnist.npz", x_train=images, y_train=Y, x_test=images[:5], y_test=Y[:5])
    assert not mnist(path=str(path), rows=20).unused
    assert "only 20" in mnist(path=str(path), rows=21).unused["rows"]
