"""What `task=train` watches, and `task=diagnose`."""

import json
from pathlib import Path

import pytest

from tests.app.project import CUSTOM, SMALL, curve

pytestmark = pytest.mark.slow

DRIFTING = Path(__file__).parents[2] / "scripts/faults/late/cases/drifting_norm.py"
MODEL = ["model=custom", f"model.source={DRIFTING}:build"]
INFINITE = """
from keras import ops


class Applied(keras.layers.Layer):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def call(self, x):
        return self.function(x)


def normed(x):
    return x * ops.rsqrt(ops.mean(x * x, axis=-1, keepdims=True) + 1e-3)


def masked(x):
    return ops.softmax(x + ops.cast(ops.where(ops.arange(4) > 2, -1e9, ops.cast(x, "float32") * 0), x.dtype))


def squashed(x):
    return ops.exp(-ops.square(x))


def wide(rows=slice(None)):
    x, y = data()
    x[rows] *= 1000
    return x, y


def late():
    return wide(slice(96, 128))


def build(names):
    layers = [Applied(globals()[name], name=name) for name in names] + [keras.layers.Dense(8)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, dtype="float32")])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    return model
"""


def test_a_silent_overflow_is_foreseen_and_fails_the_run_even_across_a_resume(command, project):
    train = ["task=train", *MODEL, f"dataset.source={DRIFTING}:data", "hydra.run.dir=outputs", "resume=true"]
    result = command(*train, "train.epochs=12", "train.shuffle=false", "monitor.per_layer=true")
    assert (result.status, "norm: a square inside it has grown" in result.err) == (3, True), result
    (training,), (run,) = project.read("training.json"), project.runs()
    assert (training["culprits"][0]["where"], training["model"]) == ("norm", "model.keras")
    bits = [value for _, value in curve(project, run, "headroom/norm")]
    assert (bits[0] > 10, min(bits)) == (True, 0)
    assert "Headroom" in project.files("training.html")[0].read_text(encoding="utf-8")
    assert command(*train, "train.epochs=13", "train.shuffle=false", "monitor.headroom=false").status == 3
    assert project.read("training.json")[-1]["incident"] == training["incident"]


def train_through(command, project, layers, rows):
    project.add(INFINITE)
    model = [*CUSTOM, f"+model.args.names=[{layers}]", f"dataset.source=net.py:{rows}", "train.batch_size=32"]
    result = command("task=train", *model, "train.shuffle=false", "hydra.run.dir=outputs")
    return result, project.read("training.json")[0]


@pytest.mark.parametrize(("layers", "rows", "step"), [("normed", "wide", 0), ("normed,masked", "late", 3)])
def test_a_silent_overflow_that_nothing_foretold_fails_the_run(command, project, layers, rows, step):
    result, training = train_through(command, project, layers, rows)
    assert (result.status, [one["where"] for one in training["culprits"]]) == (3, ["normed"]), result
    assert (training["incident"], training["model"]) == (f"incidents/step-{step}", "model.weights.h5")
    assert training["repair"]["keep_float32"] == ["normed"]


@pytest.mark.parametrize(("layers", "rows"), [("masked", "data"), ("squashed", "wide"), ("squashed", "late")])
def test_a_harmless_infinity_is_examined_and_leaves_nothing(command, project, layers, rows):
    result, training = train_through(command, project, layers, rows)
    assert (result.status, "not finite at step" in result.out) == (0, True), result
    assert ({one["status"] for one in training["findings"]}, training["incident"]) == ({"pass"}, None)
    assert project.files("incident.json") == project.files("report.json") == []


def test_a_run_that_recovers_from_a_collapsed_scale_passes_with_a_warning(command, project):
    project.add("def far():\n    x, y = data()\n    return x, y + 3e6\n")
    result = command("task=train", *CUSTOM, "dataset.source=net.py:far", "train.epochs=1", "train.batch_size=4")
    (training,) = project.read("training.json")
    (warning,) = [one for one in training["findings"] if one["status"] != "pass"]
    assert (result.status, warning["status"], "collapsed loss scale" in warning["message"]) == (0, "warn", True)


def test_a_bad_batch_is_not_blamed_on_the_precision(command, project):
    project.add("def wild():\n    x, y = data()\n    y[100] = 1e30\n    return x, y\n")
    result = command("task=train", *CUSTOM, "dataset.source=net.py:wild", "policy=mixed_bfloat16")
    (training,) = project.read("training.json")
    assert (result.status, training["culprits"]) == (3, []), result
    assert "precision is not the cause" in training["findings"][-1]["message"]


def test_a_built_in_model_on_a_schedule_is_diagnosed(command, project):
    model = [*SMALL, "schedule=cosine", "policy.loss_scale=1e9"]
    assert command("task=train", *model, "hydra.run.dir=run").status == 3
    (incident,) = (project.folder / "run/incidents").iterdir()
    result = command("task=diagnose", *model, f"incident={incident}", "repair=false")
    (report,) = project.read("report.json")
    assert (result.status, report["policy"], report["repair"]) == (3, "mixed_float16", None), result
    assert report["culprits"] == json.loads((project.folder / "run/report.json").read_text())["culprits"]


@pytest.mark.parametrize(("arguments", "words"), [([], "incident="), (["incident=nowhere"], "nowhere")])
def test_a_diagnosis_needs_an_incident(command, arguments, words):
    result = command("task=diagnose", *MODEL, *arguments)
    assert (result.status, words in result.err) == (1, True), result
