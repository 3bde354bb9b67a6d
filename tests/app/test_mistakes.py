"""Bad input gets a short message, before anything is trained or logged."""

import json
import shlex

import numpy as np
import pytest

from mpexp.tracking.store import open_store
from tests.app.project import CUSTOM, SMALL
from tests.tracking.stores import dead_port

MISTAKES = {
    "policy=mixed_flaot16": "Did you mean mixed_float16? Choose from: bfloat16, float16, float32",
    "train.epoch=3": "train.epoch is not a key. Did you mean epochs?",
    "+train.epoch=3": "train.epoch is not a key",
    "seeds=1": "Did you mean seed?",
    "train.epochs=many": "train.epochs is not valid",
    "train.epochs=0 optimizer.learning_rate=nan": "above 0.\ntrain.epochs=0 is not valid",
    "seed=-1": "from 0 to 4294967295",
    "seed=0,1": "add --multirun",
    "device=tpu": "Choose from: auto, gpu, cpu",
    "backend=numpy": "Choose from: tensorflow, jax, torch",
    "task=audti": "Choose from: audit, scan, train, diagnose, calibrate, compare",
    "policy.loss_scale=2**15": "auto, dynamic, none or a positive number",
    "margin=0": "above 0",
    "model=mlp model.hidden=[8,0]": "model.hidden[1]=0",
    "model=null": "--keys lists the options",
    "~seed": "seed has no value",
    "model=custom": "model.source has no value",
    "model=custom model.source=net.txt": "file.py:function, package.module:function or a .keras file",
    "model=custom model.source=nett.py:build": "nett.py. Files of that kind in its folder: net.py",
    "model=custom model.source=net.py:biuld": "no function 'biuld'. It defines: Loud, network, build",
    "model=custom model.source=net:biuld": "no function 'biuld'",
    "model=custom model.source=net.keras": "there is no file",
    "dataset=arrays dataset.path=données/é.npz": "données/é.npz.",
    "dataset=arrays dataset.path=.": "is a folder",
    "checks.layer_error.limt=3": "checks.layer_error.limt is not a key",
    "checks.layer_error.limit=big": "checks.layer_error.limit='big' is not valid",
    "checks.layer_error.limit=nan": "checks.layer_error.limit=nan is not valid",
    "--policy=float16": "key=value, without dashes",
    "mixed_float16": "Write key=value",
    "--config-dir nowhere": "there is no folder",
    "--cfg job policy=float61": "Did you mean float16?",
    "--cfg job train.epochs=many": "train.epochs is not valid",
    "--cfg job -m": "Only one of",
    "-m seed=0,1 train.epochs=2,0": "train.epochs=0 is not valid",
    "-m seed=range(0)": "no jobs",
    "-m backend=tensorflow,jax": "backend cannot be swept in one process",
    "-m tracking.experiment=a,b": "cannot be swept",
    "-m task=compare": "Leave out -m",
    "task=compare": "has no experiment 'mpexp'",
}


def assert_refused(result, words):
    assert result.status == 1
    assert words in result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize("arguments", MISTAKES)
def test_a_mistake_in_the_configuration(command, project, arguments):
    result = command(*arguments.split())
    assert_refused(result, MISTAKES[arguments])
    assert len(result.err.splitlines()) <= 4
    assert not project.files("*.json")


def test_the_quoted_form_that_is_offered_works(command):
    result = command("policy.keep_float32=[tête/a,b]", "train.epochs=0")
    (offered,) = shlex.split(result.err.splitlines()[-1])
    assert "tête/a" in command("--cfg", "job", offered).out


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["train.epochs=0"], ["-m", "checks.layer_error.limit=8,big"]])
def test_help_and_mistakes_import_nothing_slow(new_project, arguments):
    result = new_project.run(*arguments, python=("-X", "importtime", "-m", "mpexp"))
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.status == (0 if arguments == ["--help"] else 1)
    assert "hydra" in imported
    assert not imported & {"tensorflow", "keras", "jax", "mlflow", "matplotlib", "scipy"}
    assert [file.name for file in new_project.folder.iterdir()] == ["net.py"]


def test_an_unreachable_server_stops_the_job_before_training(command, project):
    with dead_port() as port:
        assert_refused(command(*SMALL, f"tracking.uri=http://127.0.0.1:{port}"), f"127.0.0.1:{port} is unreachable")
    assert not project.files("*.json")


def test_an_old_pass_is_set_aside_by_a_job_that_could_not_run_and_left_by_a_refused_command(command, project):
    (project.folder / "report.json").write_text('{"verdict": "pass"}')
    assert command(*SMALL, "hydra.run.dir=.", "tracking.uri=./runs").status == 1
    assert not (project.folder / "previous-1").exists()
    assert command(*CUSTOM, "hydra.run.dir=.", "model.source=net.py:data").status == 1
    verdicts = [
        json.loads((project.folder / name / "report.json").read_text())["verdict"] for name in (".", "previous-1")
    ]
    assert verdicts == ["error", "pass"]


def test_a_deleted_experiment(command, project):
    store = open_store(None, "mpexp")
    store.client.delete_experiment(store.experiment_id)
    assert_refused(command(*SMALL), "mlflow experiments restore")


def test_a_builder_that_returns_no_model(command, project):
    project.add("def forgetful():\n    build()\n")
    assert_refused(command(*CUSTOM, "model.source=net.py:forgetful"), "returned NoneType, not a Keras model")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["model.source", "dataset.source"])
@pytest.mark.parametrize("statement", ["return {}['typo']", "raise SystemExit('typo')"])
def test_an_exception_in_the_users_code_shows_their_frames_and_fails_the_runs(command, project, key, statement):
    project.add(f"def helper():\n    {statement}\ndef broken():\n    return helper()\n")
    result = command(*CUSTOM, f"{key}=net.py:broken")
    assert_refused(result, "typo")
    assert [line.split()[-1] for line in result.err.splitlines() if "File " in line] == ["broken", "helper"]
    assert project.read("report.json")[0]["verdict"] == "error"
    assert {run.info.status for run in project.runs()} == {"FAILED"}


X, Y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
BAD_ARRAYS = {
    "lengths": ({"x": X, "y": Y[:-1]}, "39"),
    "nan": ({"x": np.where(X > 2, np.nan, X), "y": Y}, "NaN"),
    "labels": ({"x": X, "y": Y - 1}, "label"),
    "empty": ({"x": X[:0], "y": Y[:0]}, "no rows"),
    "pickled": ({"x": np.array([{}, []], object), "y": Y[:2]}, "pickle"),
    "keys": ({"foo": X, "bar": Y, "baz": Y}, "foo"),
}


@pytest.mark.parametrize("name", BAD_ARRAYS)
def test_bad_arrays_are_a_data_error_and_never_the_precisions_fault(command, project, name):
    arrays, words = BAD_ARRAYS[name]
    np.savez("data.npz", **arrays)
    assert_refused(command("model=mlp", "dataset=arrays", "dataset.path=data.npz"), words)
    (report,) = project.read("report.json")
    assert (report["verdict"], report["findings"], report["culprits"]) == ("error", [], [])


def test_a_label_beyond_a_custom_models_head_is_a_data_error(command, project):
    project.add(
        "def narrow():\n"
        "    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, activation='softmax')])\n"
        "    model.compile('adam', 'sparse_categorical_crossentropy')\n"
        "    return model\n"
    )
    np.savez("data.npz", x=X, y=Y + 1)
    result = command("model=custom", "model.source=net.py:narrow", "dataset=arrays", "dataset.path=data.npz")
    assert_refused(result, "The label 2 is out of range")
    assert project.read("report.json")[0]["culprits"] == []


def test_a_truncated_or_oversized_npz_is_named(command, project):
    arguments = ["model=mlp", "dataset=arrays", "dataset.path=data.npz"]
    np.savez("data.npz", x=X, y=Y)
    assert_refused(command(*arguments, "dataset.max_bytes=100"), "max_bytes")
    file = project.folder / "data.npz"
    file.write_bytes(file.read_bytes()[:600])
    assert_refused(command(*arguments), "data.npz")
