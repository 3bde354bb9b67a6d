import keras
import numpy as np
import pytest

from mpexp.errors import DataError
from mpexp.models.mlp import mlp

pytestmark = pytest.mark.filterwarnings("error:.*whole numbers")

RNG = np.random.default_rng(0)
X, PRICES, Y = RNG.normal(size=(200, 6)), RNG.integers(20_000, 90_000, 200), np.arange(200) % 3
SIGNS = np.where(X[:, 0] > 0, 1, -1)


@pytest.mark.parametrize("labels", [PRICES, np.arange(200), np.arange(200.0), 255 * (Y > 0), 1990 + Y])
def test_classes_that_the_rows_cannot_fill_are_warned_of(load, labels):
    with pytest.warns(UserWarning, match=f"makes {int(labels.max()) + 1:,} classes.*dataset.label_type=regression"):
        load(x=X, y=labels)


@pytest.mark.parametrize(
    ("labels", "label_type", "classes"),
    [
        (np.arange(200) % 50, "auto", 50),
        (1990 + Y, "classes", 1993),
        (2.0 * Y, "auto", None),
        (2.0 * Y, "classes", 5),
        (0.7 * np.eye(3)[Y] + 0.1, "auto", None),
        (0.7 * np.eye(3)[Y] + 0.1, "classes", 3),
        (np.eye(3)[Y], "regression", None),
    ],
)
def test_the_label_type_settles_the_classes(load, labels, label_type, classes):
    assert load(x=X, y=labels, options={"label_type": label_type}).classes == classes


def test_whole_numbers_can_be_a_regression_target(load):
    dataset = load(x=X, y=PRICES, options={"label_type": "regression", "validation_share": 0})
    model = mlp(dataset, keras.optimizers.SGD())
    assert (model.output_shape, type(model.loss)) == ((None, 1), keras.losses.MeanSquaredError)
    assert dataset.train[1].tolist() == PRICES.tolist()


@pytest.mark.parametrize("labels", [Y / 2, X])
def test_quantities_are_refused_as_classes(load, labels):
    with pytest.raises(DataError, match="holds no classes"):
        load(x=X, y=labels, options={"label_type": "classes"})


@pytest.mark.parametrize("labels", [Y - 1, 10**6 * Y])
def test_a_built_in_model_says_how_to_use_numbers_that_are_no_classes(load, labels):
    dataset = load(x=X, y=labels, options={"label_type": "classes"})
    with pytest.raises(DataError, match=r"out of range.*dataset\.label_type=regression"):
        mlp(dataset, keras.optimizers.SGD())


@pytest.mark.parametrize("labels", [SIGNS, SIGNS[:, None] * 1.0])
def test_signs_reach_a_model_as_they_are_and_a_built_in_one_learns_them(load, labels, tmp_path):
    dataset = load(x=X, y=labels)
    assert (dataset.classes, np.unique(dataset.train[1]).tolist()) == (2, [-1, 1])
    keras.utils.set_random_seed(0)
    model = mlp(dataset, keras.optimizers.Adam(0.01))
    model.fit(*dataset.train, epochs=5, verbose=0)
    model.save(tmp_path / "model.keras")
    x, y = dataset.validation
    right = np.mean(np.sign(model(x)).ravel() == y.ravel())
    scores = keras.saving.load_model(tmp_path / "model.keras").evaluate(x, y, verbose=0, return_dict=True)
    assert scores["accuracy"] == pytest.approx(right)
    assert right > 0.85
