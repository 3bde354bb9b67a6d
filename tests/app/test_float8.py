"""policy=float8 on the command line."""

import shlex

import keras
import pytest

from mpexp.keras_support.quantization import quantized_layers
from tests.app.project import CUSTOM, SMALL

pytestmark = pytest.mark.slow

OUTLIER = """
def normed():
    return network(keras.layers.Dense(8, name="second"))

def outlier():
    x, y = data()
    x[70, 3] = 1e6
    return x, y
"""
SHALLOW = """
def shallow():
    model = keras.Sequential([keras.layers.Dense(1, dtype="float32")])
    model.compile("sgd", "mse")
    return model
"""


def test_the_override_of_a_repair_passes(command, project):
    project.add(OUTLIER)
    audit = [*CUSTOM, "policy=float8", "model.source=net.py:normed", "dataset.source=net.py:outlier"]
    result = command(*audit, "repair=true")
    (rerun,) = [line.partition("the command: ")[2] for line in result.out.splitlines() if "To try it" in line]
    assert (result.status, shlex.split(rerun)) == (3, ["policy.keep_bfloat16=['first']"]), result
    result = command(*audit, *shlex.split(rerun))
    assert (result.status, "of the work in float8" in result.out, "Is it worth it?" in result.out) == (0, True, True)


def test_a_training_resumes_and_saves_a_quantized_model_that_can_be_audited(command, project):
    train = ["task=train", *SMALL, "policy=float8", "policy.keep_bfloat16=[hidden_2]", "resume=true"]
    for folder, epochs in ("whole", 3), ("parts", 2), ("parts", 3):
        result = command(*train, f"hydra.run.dir={folder}", f"train.epochs={epochs}")
        assert result.status == 0, result
    whole, parts = (keras.saving.load_model(project.folder / name / "model.keras") for name in ("whole", "parts"))
    assert list(quantized_layers(whole)) == ["hidden_1"] and float(whole.get_layer("hidden_1").inputs_scale) < 0.1
    assert all((a == b).all() for a, b in zip(whole.get_weights(), parts.get_weights(), strict=True))

    result = command(
        "model=custom", "model.source=whole/model.keras", "dataset=vectors", "policy=float8", "train.epochs=1"
    )
    assert result.status == 0, result


@pytest.mark.parametrize("task", ["audit", "train"])
def test_a_model_without_such_a_layer_is_told_so(command, project, task):
    project.add(SHALLOW)
    result = command(*CUSTOM, f"task={task}", "policy=float8", "model.source=net.py:shallow")
    assert (result.status, "no layer that float8 reaches" in result.err) == (1, True), result
