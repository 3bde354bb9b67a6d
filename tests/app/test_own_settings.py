"""A user's arguments, optimizer, schedule, callbacks and metrics take effect, or mpexp says that they do not."""

import pytest
from mlflow import MlflowClient

from mpexp.reports import messages
from tests.app.project import BARE, CUSTOM, SMALL, curve, roles
from tests.tracking.stores import Server

FLOAT32 = "policy=float32"


@pytest.fixture(autouse=True)
def _unwarned():
    messages.warn_once.cache_clear()


def test_arguments_reach_the_functions(command, project):
    assert command(*BARE, FLOAT32, "+dataset.args.rows=64", "+model.args.width=3").status == 0
    (run,) = project.runs()
    assert (len(curve(project, run, "loss")), run.data.params["model.args.width"]) == (2 * 2, "3")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["+model.args.widht=3"], "Did you mean width?"),
        (["-m", "+dataset.args.size=1,2"], "dataset.args.size is no argument of net.py:split. It takes: rows"),
        (["optimizer.global_clipnrom=1"], "Did you mean global_clipnorm?"),
        (["optimizer=sgd", "+optimizer.beta_1=0.5"], "optimizer.beta_1 is not a key"),
        (["+optimizer.clipnorm=1", "+optimizer.clipvalue=1"], "optimizer is not valid"),
        (["schedule=cosine", "schedule.warmup=100"], "schedule.warmup=100.0 is not valid"),
        (["schedule=cosine", "callbacks=reduce_on_plateau"], "cannot change a learning rate that follows a schedule"),
        (["callbacks=early_stopping", "dataset.source=net.py:data"], "no validation part"),
        (["callbacks=early_stopping", "+callbacks.early_stopping.patients=2"], "Did you mean patience?"),
        (["+callbacks.early_stopping.patience=2"], "Choose it first, with callbacks=early_stopping"),
        (["+callbacks.odd._target_=builtins.dict"], "must give a Keras callback"),
        (["train.metrics=[acuracy]"], "Did you mean accuracy?"),
        (["-m", "task=train", "checks.loss_curve.margin=0.1,0.2"], "cannot be swept, because it has no effect"),
        (["-m", "task=scan", "train.epochs=1,2"], "task=scan does not read it"),
        (["model.source=net.h5"], "older HDF5 format"),
        (["model.source=net.weights.h5"], "load_weights"),
        (["model.source=export/saved_model.pb"], "is a SavedModel"),
    ],
)
def test_a_mistake_is_named_before_training(command, project, arguments, words):
    result = command(*BARE, *arguments)
    assert (result.status, words in result.err, "Traceback" in result.err) == (1, True, False), result.err
    assert "\nbaseline," not in result.err


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "adamw", "rmsprop", "sgd"])
def test_any_argument_reaches_any_optimizer(command, project, optimizer):
    frozen = ["+optimizer.gradient_accumulation_steps=100", f"optimizer={optimizer}", "optimizer.global_clipnorm=1.0"]
    assert command("task=train", *BARE, FLOAT32, *frozen).status == 0
    first, second = project.read("training.json")[0]["epochs"]
    assert first["val_loss"] == second["val_loss"]


@pytest.mark.parametrize("task", ["audit", "train"])
def test_a_schedule_follows_the_runs_length(command, project, task):
    assert command(f"task={task}", *BARE, FLOAT32, "schedule=step", "train.epochs=4").status == 0
    rates = [value for _, value in curve(project, project.runs()[0], "learning_rate")]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5])


@pytest.mark.slow
def test_an_audit_logs_each_epoch_and_ends_both_runs_where_float32_stopped(command, project):
    stopping = ["callbacks=early_stopping", "callbacks.early_stopping.min_delta=100", "train.epochs=9"]
    metrics = "train.metrics=[mae,{_target_:keras.metrics.RootMeanSquaredError,name:rmse}]"
    assert command("-m", *BARE, *stopping, metrics, "policy=mixed_float16,mixed_bfloat16").status == 0
    runs = roles(project.runs(), "audit", "baseline")
    assert len(runs) == 3
    for run in runs:
        assert [step for step, _ in curve(project, run, "mae")] == [5, 11, 17, 23]
        # One more point, for the best weights, to which the callback went back.
        points = curve(project, run, "val_rmse")
        assert (len(points), run.data.metrics["val_rmse"]) == (5, pytest.approx(points[0][1]))
        assert len(run.inputs.dataset_inputs) == 2


def test_the_optimizer_of_a_compiled_model_is_logged_and_the_configured_one_warned_of(command, project):
    assert "Warning" not in command(*CUSTOM, FLOAT32).err
    (project.folder / "conf/experiment").mkdir(parents=True)
    (project.folder / "conf/experiment/fast.yaml").write_text("# @package _global_\noptimizer: {learning_rate: 0.5}\n")
    result = command("-m", "--config-dir", "conf", "+experiment=fast", *CUSTOM, "schedule=cosine", "model.loss=mae")
    assert result.status == 0
    for key in ("optimizer.learning_rate", "schedule", "model.loss"):
        assert f"{key} has no effect: the model comes compiled" in result.err
    assert len(project.runs()) == 4
    for run in project.runs():
        assert run.data.params["optimizer.learning_rate"] == "0.02"
        assert not {"schedule", "model.loss"} & run.data.params.keys()


def test_sweeping_it_is_an_error_unless_the_builder_is_given_it(command, project):
    rates = ["-m", *CUSTOM, FLOAT32, "optimizer.learning_rate=0.001,0.1"]
    result = command(*rates)
    assert (result.status, "optimizer.learning_rate cannot be swept" in result.out) == (1, True)
    assert not any(
        run.data.metrics or run.data.params.get("optimizer.learning_rate") == "0.1" for run in project.runs()
    )
    project.add(
        "def rated(rate):\n    model = bare()\n    model.compile(keras.optimizers.SGD(rate), 'mse')\n    return model\n"
    )
    (project.folder / "rated.py").write_text((project.folder / "net.py").read_text())
    result = command(*rates, "model.source=rated.py:rated", "+model.args.rate=${optimizer.learning_rate}")
    assert (result.status, "Warning" in result.err) == (0, False), result
    assert [run.data.params["optimizer.learning_rate"] for run in roles(project.runs(), "audit")[2:]] == [
        "0.001",
        "0.1",
    ]


@pytest.mark.slow
def test_keys_that_the_task_or_the_data_leaves_unread_warn(command, project):
    project.add(
        "def batches():\n    import tensorflow as tf\n    return tf.data.Dataset.from_tensor_slices(data()).batch(64)\n"
    )
    result = command(
        *CUSTOM, FLOAT32, "dataset.source=net.py:batches", "train.batch_size=8", "trials=50", "strict=true"
    )
    assert result.status == 0
    assert all(f"{key} has no effect" in result.err for key in ("train.batch_size", "trials", "strict"))
    assert not {"train.batch_size", "trials"} & project.runs()[0].data.params.keys()
    assert "Warning" not in command(*SMALL, FLOAT32, "train.batch_size=8").err


@pytest.mark.slow
@pytest.mark.parametrize("task", ["audit", "train"])
def test_a_metric_that_the_models_own_step_drops_warns(command, project, task):
    project.add(
        "class Terse(keras.Sequential):\n"
        "    def compute_metrics(self, *args, **kwargs):\n"
        "        return {'loss': super().compute_metrics(*args, **kwargs)['loss']}\n"
        "def terse():\n    return Terse([keras.Input((4,)), keras.layers.Dense(1)])\n"
    )
    metrics = [f"task={task}", *BARE, FLOAT32, "train.metrics=[mae,RootMeanSquaredError]"]
    assert "Warning" not in command(*metrics).err
    assert "does not log mae" in command(*metrics, "model.source=net.py:terse").err


@pytest.mark.slow
def test_a_fault_is_found_and_repaired_with_callbacks_acting(command, project):
    acting = ["callbacks=[early_stopping,reduce_on_plateau]", "callbacks.reduce_on_plateau.min_delta=100"]
    acting += ["callbacks.early_stopping.min_delta=100", "train.epochs=9", "dataset.source=net.py:split"]
    assert command("-m", *CUSTOM, *acting, "model.source=net.py:faulty", "repair=true", "seed=0,1").status == 3
    for report in project.read("report.json"):
        assert (report["repair"]["keep_float32"], report["repair"]["verified"]) == (["loud"], True)
    for run in roles(project.runs(), "baseline"):
        assert [rate for _, rate in curve(project, run, "learning_rate")] == pytest.approx([0.02] * 3 + [0.01])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["audit", "train"])
@pytest.mark.parametrize(("generator", "status"), [("np.random.default_rng()", 1), ("np.random", 0)])
def test_jobs_that_should_share_data_and_do_not_are_an_error(command, project, task, generator, status):
    project.add(f"def drawn():\n    x = {generator}.normal(size=(64, 4))\n    return x, x[:, :1]\n")
    result = command("-m", f"task={task}", *CUSTOM, "dataset.source=net.py:drawn", "policy=float32,mixed_bfloat16")
    assert (result.status, "Seed the data function" in result.out) == (status, bool(status)), result
    prints = {run.inputs.dataset_inputs[0].dataset.digest for run in roles(project.runs(), task)}
    assert len(prints) == 1 + status


@pytest.mark.slow
def test_mlflows_variables_choose_the_experiment_and_the_run(command, project, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "nightly")
    assert command("task=train", *SMALL).status == 0
    client = MlflowClient(f"sqlite:///{project.folder}/mlflow.db")
    experiment = client.get_experiment_by_name("nightly").experiment_id
    monkeypatch.setenv("MLFLOW_RUN_ID", given := client.create_run(experiment).info.run_id)
    assert command("task=train", *SMALL).status == 0
    assert project.read("training.json")[-1]["run_id"] == given
    assert (len(client.search_runs([experiment])), client.get_experiment_by_name("mpexp")) == (2, None)


@pytest.mark.slow
def test_a_password_in_the_stores_address_reaches_no_logged_file(command, project, tmp_path_factory):
    with Server(folder := tmp_path_factory.mktemp("server")) as server:
        uri = server.uri.replace("//", "//me:hunter2@")
        assert command("-m", "task=train", *BARE, f"tracking.uri={uri}").status == 0
    files = [file for top in (folder, project.folder / "multirun") for file in top.rglob("*") if file.is_file()]
    assert {"outcome.json", "sweep.json"} <= {file.name for file in files}
    assert not [file for file in files if b"hunter2" in file.read_bytes()]
