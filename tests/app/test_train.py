"""`task=train`: its model, its records, and going on after a stop."""

import json
import shutil
import signal
import warnings
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import mpexp
from mpexp.keras_support.paths import layer_paths
from mpexp.parts.sources import load_function
from tests.app.project import BARE, CUSTOM, SMALL, curve, roles

TRAIN = ["task=train", *BARE]
KILLER = """
class Killer(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        import os
        if (self.epoch, batch) == (2, 3) and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
"""


def load(file):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return keras.saving.load_model(file)


def test_it_keeps_a_model_with_its_dtypes_and_logs_every_epoch(command, project):
    result = command(*TRAIN, "train.epochs=3", "train.metrics=[mae]", "+model.args.width=5")
    assert (result.status, "Warning" in result.err) == (0, False), result
    (training,), (run,) = project.read("training.json"), project.runs()
    assert (training["schema_version"], training["verdict"], training["run_id"]) == (1, "pass", run.info.run_id)
    model = load(project.store().client.download_artifacts(run.info.run_id, "model.keras", str(project.folder)))
    assert [layer.dtype_policy.name for layer in model.layers] == ["mixed_float16", "mixed_float16", "float32"]
    assert (model.layers[0].units, int(model.optimizer.iterations)) == (5, 18 - training["metrics"]["skipped_steps"])
    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")[192:]
    error = np.abs(model.predict(x, verbose=0) - (x[:, :1] - x[:, 1:2])).mean()
    assert training["metrics"]["val_mae"] == pytest.approx(error, rel=1e-3)
    for name in ("val_loss", "mae", "val_mae"):
        assert curve(project, run, name) == [(logs["step"], logs[name]) for logs in training["epochs"]]
    assert [step for step, _ in curve(project, run, "grad_norm")] == list(range(18))
    assert {one.tags[0].value for one in run.inputs.dataset_inputs} == {"training", "validation"}


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["none", "128"])
def test_pins_and_the_loss_scale_are_in_the_saved_model(command, project, scale):
    assert command(*TRAIN, "policy.keep_float32=[first]", f"policy.loss_scale={scale}").status == 0
    model = load(*project.files("model.keras"))
    assert [layer.compute_dtype for layer in model.layers] == ["float32", "float16", "float32"]
    assert model.optimizer.loss_scale_factor == (None if scale == "none" else 128)


@pytest.mark.slow
def test_the_saved_model_can_be_audited(command, project):
    assert command(*TRAIN, "policy=mixed_bfloat16", "hydra.run.dir=kept").status == 0
    assert command(*CUSTOM, "model.source=kept/model.keras").status == 0
    (outcome,) = project.read("outcome.json")
    assert max(outcome["curves"]["loss_scale"]) > 1


@pytest.mark.slow
def test_a_run_that_is_not_finite_exits_3_and_leaves_no_model_to_mistake_for_its_own(command, project):
    assert command("task=train", *CUSTOM, "hydra.run.dir=outputs").status == 0
    result = command("task=train", *CUSTOM, "model.source=net.py:faulty", "hydra.run.dir=outputs")
    assert (result.status, "not finite at step 0" in result.out) == (3, True)
    _, training = project.read("training.json")
    assert (training["verdict"], training["incident"]) == ("fail", "incidents/step-0")
    assert (training["culprits"][0]["where"], training["repair"]["keep_float32"]) == ("loud", ["loud"])
    assert ("Culprit loud" in result.out, len(project.files("report.html"))) == (True, 1)
    assert project.files("model.keras") == [project.folder / "outputs/previous-1/model.keras"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "warning", "file"),
    [
        ("Block()", "give block/inner another dtype", "model.weights.h5"),
        ("Block(np.random.default_rng(0))", "Keras cannot describe it", "model.weights.h5"),
        ("keras.layers.Lambda(lambda x: 2 * x)", "needs safe_mode=False", "model.keras"),
    ],
)
def test_a_model_that_will_not_load_as_it_trained_says_so_and_keeps_its_weights(command, project, layer, warning, file):
    project.add(
        "class Block(keras.Layer):\n"
        "    def __init__(self, anything=None, **options):\n"
        "        super().__init__(**options)\n"
        "        self.inner = keras.layers.Dense(8, name='inner')\n"
        "    def build(self, shape):\n"
        "        self.inner.build(shape)\n"
        "    def call(self, x):\n"
        "        return self.inner(x)\n"
        f"def odd():\n    return network({layer})\n"
    )
    result = command("task=train", *CUSTOM, "model.source=net.py:odd")
    assert (result.status, warning in result.err) == (0, True), result
    assert ("load_weights" in result.err) == (file == "model.weights.h5")
    rebuilt = mpexp.build_model(load_function("net.py:odd"), "mixed_float16")
    rebuilt.load_weights(*project.files(file))
    loss = rebuilt.evaluate(*load_function("net.py:data")(), verbose=0)
    assert loss < project.read("training.json")[0]["epochs"][0]["loss"] / 2


@pytest.mark.slow
def test_a_schedule_without_a_config_stops_neither_an_audit_nor_the_saving(command, project):
    project.add(
        "class Slowing(keras.optimizers.schedules.LearningRateSchedule):\n"
        "    def __call__(self, step):\n"
        "        return 0.02 / (1 + keras.ops.cast(step, 'float32'))\n"
        "def slowing():\n"
        "    model = bare()\n"
        "    model.compile(keras.optimizers.Adam(Slowing()), 'mse')\n"
        "    return model\n"
    )
    assert command(*CUSTOM, "model.source=net.py:slowing").status == 0
    result = command("task=train", *CUSTOM, "model.source=net.py:slowing")
    assert (result.status, "loads uncompiled" in result.err) == (0, True), result
    assert load(*project.files("model.keras")).layers[0].compute_dtype == "float16"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cnn", "gru", "lstm", "transformer"])
def test_a_built_in_model_loads_with_its_dtypes(command, project, model):
    result = command("task=train", f"model={model}", "policy=mixed_bfloat16", "train.epochs=1", "dataset.rows=64")
    assert (result.status, "Warning" in result.err) == (0, False), result
    (file,), (dtypes,) = project.files("model.keras"), project.read("dtypes.json")
    assert [one.compute_dtype for one in layer_paths(load(file)).values()] == [one["compute"] for one in dtypes]
    assert (b"mpexp" in zipfile.ZipFile(file).read("config.json")) == (model == "transformer")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_resumes_to_the_same_weights_in_the_same_mlflow_run(project, number):
    project.add(KILLER)
    arguments = [*TRAIN, "train.epochs=5", "schedule=cosine", "+callbacks.killer._target_=net.Killer"]
    assert project.run(*arguments, "hydra.run.dir=whole").status == 0
    killed = project.run(*arguments, "hydra.run.dir=parts", env={"SIGNAL": str(int(number))})
    assert killed.status == (-number if number == signal.SIGKILL else 128 + number), killed
    assert not (project.folder / "parts/model.keras").exists()
    resumed = project.run(*arguments, "hydra.run.dir=parts", "resume=true")
    place = "after epoch 2" if number == signal.SIGKILL else "after batch 4 of epoch 3"
    assert (resumed.status, place in resumed.out, "Epoch 2/5" in resumed.out) == (0, True, False), resumed
    np.testing.assert_equal(*(load(project.folder / name / "model.keras").get_weights() for name in ("whole", "parts")))
    whole, parts = project.runs()
    assert parts.info.status == "FINISHED"
    assert curve(project, parts, "val_loss") == curve(project, whole, "val_loss")


def test_a_finished_run_goes_on_for_more_epochs_but_not_with_other_settings_or_data(command, project):
    again = [*TRAIN, "hydra.run.dir=parts", "resume=true"]
    assert "starts from the beginning" in command(*again).out
    for change, words in [("seed=1", "with seed=0, and this one has seed=1"), ("train.epochs=1", "Raise train.epochs")]:
        result = command(*again, change)
        assert (result.status, words in result.err) == (1, True), result
    assert json.loads((project.folder / "parts/training.json").read_text())["verdict"] == "pass"
    assert (
        command(*again, "train.epochs=4").status == command(*TRAIN, "train.epochs=4", "hydra.run.dir=whole").status == 0
    )
    np.testing.assert_equal(*(load(project.folder / name / "model.keras").get_weights() for name in ("whole", "parts")))


def test_other_data_than_the_checkpoints_is_refused(command, project):
    project.add("def unseeded():\n    x = np.random.default_rng().normal(size=(32, 4))\n    return x, x[:, :1]\n")
    again = [*TRAIN, "dataset.source=net.py:unseeded", "hydra.run.dir=outputs", "resume=true"]
    assert command(*again).status == 0
    result = command(*again, "train.epochs=3")
    assert (result.status, "differs from that of the checkpoint" in result.err) == (1, True)
    assert (project.folder / "outputs/model.keras").exists()


def test_resume_needs_a_folder(command):
    for arguments, key in [([], "hydra.run.dir"), (["-m", "seed=0,1"], "hydra.sweep.dir")]:
        result = command(*arguments, "task=train", *SMALL, "resume=true")
        assert (result.status, key in result.err) == (1, True)


@pytest.mark.slow
def test_a_sweep_ranks_a_builders_argument_and_names_the_best_model(command, project):
    result = command("-m", *TRAIN, "optimizer.learning_rate=0.02", "+model.args.width=1,32", "seed=0,1")
    assert result.status == 0, result
    losses = np.array([one["metrics"]["val_loss"] for one in project.read("training.json")]).reshape(2, 2)
    ranking = project.read("summary.json")[0]["ranking"]
    best, worst = ranking["places"]
    assert (ranking["metric"], best["name"]) == ("val_loss", "mixed_float16 model.args.width=32")
    assert [worst["mean"], best["mean"]] == pytest.approx(losses.mean(axis=1))
    assert best["spread"] == pytest.approx(losses[1].std(ddof=1))
    assert Path(best["model"]).parent.name == str(2 + losses[1].argmin())
    assert load(best["model"]).layers[0].units == 32
    assert command("task=compare", "rank.metric=val_loss", "rank.mode=max").status == 0
    assert project.read("summary.json")[-1]["ranking"]["places"][0]["name"] == worst["name"]
    assert len(roles(project.runs(), "train")) == 4


@pytest.mark.slow
def test_the_example_project_is_audited_and_swept(command, project):
    shutil.copytree(Path(__file__).parents[2] / "examples/project", project.folder, dirs_exist_ok=True)
    gauges = ["--config-dir", "conf", "+experiment=gauges"]
    audited = command(*gauges)
    assert (audited.status, "Warning" in audited.err) == (0, False), audited
    swept = command(*gauges, "-m", "task=train", "model.args.width=4,64", "hydra.sweep.dir=widths")
    assert (swept.status, "Best model: widths/1/model.keras" in swept.out) == (0, True), swept
    epochs = json.loads((project.folder / "widths/1/training.json").read_text())["epochs"]
    assert len((project.folder / "widths/1/history.csv").read_text().splitlines()) == 1 + len(epochs)


@pytest.mark.slow
def test_the_lidar_network_trains_and_loads(command, project):
    import mpexp.models.spconv  # noqa: F401  Importing it registers the layers.

    result = command("task=train", "policy=mixed_bfloat16", "train.epochs=1", "model.filters=4")
    assert (result.status, "Warning" in result.err) == (0, False), result
    assert 0 < project.read("training.json")[0]["metrics"]["val_accuracy"] <= 1
    assert {layer.compute_dtype for layer in load(*project.files("model.keras")).layers} >= {"bfloat16", "float32"}
