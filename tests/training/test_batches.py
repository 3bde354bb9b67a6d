import keras
import numpy as np
import pytest

from mpexp.errors import DataError
from mpexp.training.batches import read_epoch
from mpexp.training.indexed import Schedule
from tests.small import data, tensorflow_only

X, Y = data(70)


def make_batches(*arguments):
    return read_epoch(*arguments).batches


class Pairs(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"x": X[:8] + np.random.random()}, Y[:8]


def test_rows_keep_their_order_structure_and_last_partial_batch():
    batches = make_batches(({"a": X.astype("float64"), "b": [X, Y]}, Y.tolist()), 32, 0)
    assert [len(y) for _, y in batches] == [32, 32, 6]
    assert batches[0][0]["a"].dtype == np.float32
    np.testing.assert_array_equal(batches[2][0]["b"][1], Y[64:])


def test_rows_sorted_by_class_are_shuffled_together():
    order = np.argsort(Y)
    ((x, y), *_) = make_batches((X[order], Y[order]), 16, 0)
    assert len(set(y)) == 3
    np.testing.assert_array_equal(x[:, :3].argmax(axis=1), y)


def test_a_random_pydataset_gives_the_same_batches_for_a_seed():
    first, again, other = (make_batches(Pairs(), 32, seed)[1][0]["x"] for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_augmentation_differs_by_epoch_and_repeats_by_step():
    schedule = Schedule([(X, Y)], 2, augment=lambda x, rng: x + rng.random())
    assert np.array_equal(schedule[1][0], schedule[1][0]) and not np.array_equal(schedule[0][0], schedule[1][0])


@tensorflow_only
def test_tf_datasets():
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    assert [len(y) for _, y in make_batches(rows.batch(50), 32, 0)] == [50, 20]
    with pytest.raises(DataError, match="never ends"):
        make_batches(rows.batch(8).repeat(), 32, 0)
    with pytest.raises(DataError, match="Batch it first"):
        make_batches(rows, 32, 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((X, Y[:-1]), "x has 70 rows, y has 69"),
        ((X[:0], Y[:0]), "no rows"),
        (({"a": np.where(np.arange(70)[:, None] == 9, np.nan, X)}, Y), r"x\['a'\] has 6 NaN.*row 9"),
        ((X.astype("float64") * 1e300, Y), "infinite"),
        (([[1, 2], [3]], [0, 1]), "not rectangular"),
        (object(), "cannot train on"),
    ],
)
def test_bad_data_is_refused(given, message):
    with pytest.raises(DataError, match=message):
        make_batches(given, 32, 0)


def endless():
    while True:
        yield X[:8], Y[:8]


def test_an_endless_generator_needs_steps_per_epoch():
    assert len(make_batches(endless(), 32, 0, 3)) == 3
    with pytest.raises(DataError, match="steps_per_epoch=200"):
        make_batches(endless(), 32, 0)


def test_pandas_objects_are_read_as_fit_reads_them():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"size": X[:, 0], "count": Y, "flag": Y > 0})
    ((x, y),) = make_batches((table, pandas.Series(Y)), 100, 0)
    np.testing.assert_array_equal(x, np.c_[X[:, 0], Y, Y > 0].astype("float32"))
    np.testing.assert_array_equal(y, Y[:, None])
