import numpy as np
import pytest

from mpexp.errors import DataError, MpexpError

pytestmark = pytest.mark.filterwarnings("error:.*not used")

X, Y = np.arange(60.0).reshape(20, 3), np.arange(20) % 3
POINTS = {"x": X[:, 0], "y": X[:, 1], "z": X[:, 2], "labels": Y}
WHOLE = {"validation_share": 0}


def unnamed(*arrays):
    return {f"arr_{index}": array for index, array in enumerate(arrays)}


@pytest.mark.parametrize(
    ("named", "message"),
    [
        (POINTS, "labels could be y or labels.*dataset.features and dataset.labels"),
        ({"x": X[:, 0], "y": X[:, 1], "z": X[:, 2], "kind": Y}, "x may be one column.*dataset.features"),
        ({**POINTS, "options": {"labels": "labels"}}, "x may be one column"),
        ({"data": X, "images": X[:, None], "target": Y}, "features could be data or images"),
        ({"x": X, "X": X, "y": Y}, "features could be x or X"),
        ({"x": X, "y": Y, "sample_weight": Y, "sample_weights": Y}, "dataset.weights"),
        ({"x": X, "y": Y, "x_val": X, "y_val": Y, "val_labels": Y}, "held-out labels.*dataset.validation_labels"),
        (unnamed(X[:10], X[10:], Y[:10], Y[10:]), "order.*dataset.features and dataset.labels"),
        (unnamed(X[:15], X[15:], Y[:15], Y[15:]), "order"),
        (unnamed(X, Y, Y), "order"),
        ({"x": X, "y": Y, "options": {"labels": "kind"}}, r"x, y, but no 'kind'. Set dataset.labels"),
        ({"x": X, "y": Y, "more": X, "options": {"validation_features": "more"}}, "dataset.validation_labels"),
        ({"a": X, "b": X[:, None], "y": Y, "options": {"features": ["a", "b"]}}, "b has shape"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_keys_that_settle_it(load, named, message):
    with pytest.raises(DataError, match=message):
        load(**named)


@pytest.mark.parametrize("option", [{"features": []}, {"labels": {"a": 1}}, {"weights": ["x", "y"]}])
def test_an_option_that_is_no_name_is_refused(load, option):
    with pytest.raises(MpexpError, match=f"dataset.{next(iter(option))}=.*name of an array"):
        load(x=X, y=Y, options=option)


def test_columns_are_joined_on_both_sides(load):
    held_out = {f"{name}_test": array[:4] for name, array in POINTS.items()}
    dataset = load(**POINTS, **held_out, options={"features": ["x", "y", "z"]})
    np.testing.assert_equal((dataset.train, dataset.validation), ((X, Y), (X[:4], Y[:4])))


def test_a_held_out_coordinate_is_never_taken_for_the_labels(load):
    unlabelled = {f"{name}_test": POINTS[name][:4] for name in "xyz"}
    with pytest.warns(UserWarning, match="not used: x_test, y_test, z_test"):
        assert load(**POINTS, **unlabelled, options={"features": ["x", "y", "z"], **WHOLE}).validation is None


def test_the_keys_that_the_refusal_suggests_read_a_split_in_scikit_learns_order(load):
    arrays = X[:10], X[10:], Y[:10], Y[10:]
    with pytest.raises(DataError) as refusal:
        load(*arrays)
    suggested = str(refusal.value).rpartition(": ")[2].rstrip(".").split()
    dataset = load(*arrays, options=dict(word.removeprefix("dataset.").split("=") for word in suggested))
    np.testing.assert_equal((dataset.train, dataset.validation), (arrays[::2], arrays[1::2]))


def test_chosen_labels_are_held_out_by_their_own_twin(load):
    named = {"x_train": X, "y_train": Y, "fine_train": Y + 3, "x_test": X, "y_test": Y, "test_fine": Y + 4}
    with pytest.warns(UserWarning, match=r"not used: y_train, y_test\."):
        dataset = load(**named, options={"labels": "fine_train"})
    np.testing.assert_equal((dataset.train[1], dataset.validation[1]), (Y + 3, Y + 4))


def test_weights_are_found_beside_chosen_arrays_or_named(load):
    found = load(a=X, b=Y, sample_weight=Y + 1, options={"features": "a", "labels": "b", **WHOLE})
    named = load(x=X, y=Y, w=Y + 1, options={"weights": "w", **WHOLE})
    np.testing.assert_equal([found.train, named.train], [(X, Y, Y + 1)] * 2)


@pytest.mark.parametrize(
    ("named", "unused"),
    [
        ({"x": X, "y": Y, "ids": Y}, "ids"),
        ({"x": X, "y": Y, "labels": np.array(["a", "b", "c"]), "features": np.arange(3)}, "labels.*features"),
        ({"x": X, "y": Y, "notes": np.array([{}, []], object)}, "notes"),
        ({"x": X, "y": Y, "x_test": X}, "x_test"),
        ({"x_train": X, "y_train": Y, "x_val": X, "y_val": Y, "x_test": X, "y_test": Y}, "x_test.*y_test"),
        (unnamed(X, Y, X[:5], Y[:5]), "arr_2.*arr_3"),
    ],
)
def test_a_file_with_one_reading_is_read_and_its_other_arrays_are_named(load, named, unused):
    with pytest.warns(UserWarning, match=f"not used: {unused}.*dataset.features="):
        np.testing.assert_equal(load(**named, options=WHOLE).train, (X, Y))


def test_a_single_feature_needs_no_key(load):
    np.testing.assert_equal(load(x=X[:, 0], y=Y, options=WHOLE).train, (X[:, 0], Y))


def test_the_command_line_takes_the_keys_that_it_asks_for(command):
    np.savez("points.npz", **POINTS)
    arguments = ["task=scan", "model=mlp", "dataset=arrays", "dataset.path=points.npz", "train.execution=graph"]
    refused = command(*arguments)
    assert (refused.status, "dataset.labels" in refused.err) == (1, True), refused
    settled = command(*arguments, "dataset.features=[x,y,z]", "dataset.labels=labels")
    assert settled.status == 0, settled
