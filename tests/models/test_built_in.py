from functools import partial

import keras
import numpy as np
import pytest

import mpexp
from mpexp.data import synthetic
from mpexp.data.dataset import Dataset
from mpexp.errors import DataError
from mpexp.models.cnn import cnn
from mpexp.models.mlp import mlp
from mpexp.models.recurrent import gru, lstm
from mpexp.models.transformer import transformer

CASES = [
    (mlp, synthetic.vectors, "mixed_bfloat16"),
    (cnn, synthetic.images, "mixed_float16"),
    (gru, synthetic.sequences, "mixed_bfloat16"),
    (lstm, synthetic.sequences, "mixed_float16"),
    (transformer, synthetic.sequences, "mixed_float16"),
    (mlp, synthetic.vectors, "float8"),
    (transformer, synthetic.sequences, "float8"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "synthesizer", "policy"), CASES)
def test_each_learns_its_synthetic_task_and_passes(model, synthesizer, policy):
    dataset = synthesizer(seed=0)
    report = mpexp.audit(
        lambda: model(dataset, keras.optimizers.Adam(3e-3)), dataset.train, policy, validation_data=dataset.validation
    )
    assert report.passed, report
    assert report.metrics["candidate"]["val_accuracy"] > 0.5


@pytest.mark.parametrize(
    ("labels", "classes", "width", "loss"),
    [
        (np.arange(4), None, 4, keras.losses.SparseCategoricalCrossentropy),
        (np.eye(4), 4, 4, keras.losses.CategoricalCrossentropy),
        (np.arange(4) / 3, None, 1, keras.losses.MeanSquaredError),
    ],
)
def test_the_head_suits_the_labels(labels, classes, width, loss):
    model = mlp(Dataset((np.ones((4, 2, 2)), labels), classes=classes), keras.optimizers.SGD())
    assert (model.output_shape, type(model.loss)) == ((None, width), loss)


@pytest.mark.parametrize("model", [cnn, gru, partial(transformer, blocks=1)])
def test_a_dataset_of_the_wrong_shape_is_refused(model):
    with pytest.raises(DataError, match=r"needs features of shape.*\(8, 20\)"):
        model(synthetic.vectors(seed=0, rows=8), keras.optimizers.SGD())


def test_the_transformer_takes_an_images_lines_as_its_steps():
    images = np.zeros((4, 6, 5, 3), "float32")
    model = transformer(Dataset((images, np.arange(4))), keras.optimizers.SGD(), blocks=1)
    assert model.get_layer("project").input.shape == (None, 6, 15)
