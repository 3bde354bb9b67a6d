"""Every option in conf/ composes and builds, and users' own files are read as they meant them."""

import pickle
from dataclasses import asdict

import numpy as np
import pytest
import yaml

from mpexp.app.config import composer
from mpexp.app.config.request import read_request
from mpexp.calibration.operators import OPERATORS
from mpexp.report import plain

EXPERIMENT = "# @package _global_\n# café\ntrain:\n  epochs: 77\n"
NEEDS = {
    "policy=int8": ["task=scan"],
    "policy=int4": ["task=scan"],
    "model=script": ["model.source=net.py"],
    "dataset=script": ["model=script", "model.source=net.py"],
    "dataset=folder": ["dataset.path=."],
    "dataset=lines": ["dataset.path=net.py"],
    "model=custom": ["model.source=net.py:build", "dataset.source=net.py:data"],
    "dataset=custom": ["dataset.source=net.py:data"],
    "dataset=arrays": ["dataset.path=data.npz"],
    "dataset=las": ["dataset.path=tile.laz"],
}


def options(*groups):
    return [f"{group}={file.stem}" for group in groups for file in sorted((composer.CONF / group).glob("*.yaml"))]


def request(*overrides):
    config = composer.Composer(composer.parse_arguments([])).compose(list(overrides), sweep=False)
    return read_request(config, config.hydra.runtime.choices)


def write(project, name, content):
    file = project.folder / "mine" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


@pytest.mark.parametrize(
    "option", [*options("model", "dataset", "policy", "optimizer"), "checks=standard", "checks=smoke"]
)
def test_every_option_composes(command, project, option):
    for name in ("data.npz", "tile.laz"):
        (project.folder / name).touch()
    group, name = option.split("=")
    composed = request(option, *NEEDS.get(option, []))
    assert composed.params[group] == name
    assert composed.checks


@pytest.mark.slow
@pytest.mark.parametrize("option", [option for option in options("model") if option not in NEEDS])
def test_a_model_alone_builds_on_the_dataset_it_picks(option, tmp_path):
    overrides = [option, "optimizer=sgd", "optimizer.momentum=0.5"]
    if request(option).params["dataset"] == "mnist":
        # Without a path it would be downloaded.
        images, labels = np.zeros((10, 28, 28), np.uint8), np.arange(10, dtype=np.uint8)
        np.savez(tmp_path / "mnist.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
        overrides.append(f"dataset.path='{tmp_path / 'mnist.npz'}'")
    composed = request(*overrides)
    model = composed.call("model", composed.call("dataset"), composed.call("optimizer"))
    assert model.compiled
    assert model.optimizer.momentum == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*OPERATORS, *(option.partition("=")[2] for option in options("operator"))}))
def test_an_operators_file_gives_the_defaults_of_the_python_api(command, name):
    needs = {"source": "net.py:build", "inputs": {"x": ["normal", 0, 1]}} if name == "custom" else {}
    source = ["operator.source=net.py:build"] if needs else []
    composed = request("task=calibrate", f"operator={name}", *source)
    configured, default = composed.call("operator"), OPERATORS[name](**needs)
    assert type(configured) is type(default)
    assert plain(asdict(configured)) == plain(asdict(default))
    # Launchers send configurations to their workers.
    assert pickle.loads(pickle.dumps(composed.config)) == composed.config


def test_each_task_logs_only_its_own_keys():
    audit, calibration = request().params, request("task=calibrate", "operator=gru").params
    assert {"model", "train.epochs"} <= audit.keys() - calibration.keys()
    assert {"operator", "operator.units", "trials"} <= calibration.keys() - audit.keys()


def test_the_defaults():
    params = request().params
    assert [params[group] for group in ("model", "policy", "checks")] == ["spconv", "mixed_float16", "standard"]


def test_a_custom_model_trains_for_8_epochs_in_batches_of_32(command):
    train = request("model=custom", *NEEDS["model=custom"]).config.train
    assert (train.epochs, train.batch_size) == (8, 32)


def test_a_named_dataset_beats_the_models_pick():
    assert request("dataset=images", "model=mlp").params["dataset"] == "images"


def test_a_check_can_be_tuned_or_removed_alone():
    tuned, removed = request("checks.layer_error.limit=3").checks, request("~checks.layer_error").checks
    assert [check.limit for check in tuned if check not in removed] == [3]


def test_a_value_that_follows_the_seed_does_not_split_a_comparison():
    first, second = (request("model=mlp", "dataset.seed=${seed}", f"seed={seed}") for seed in (0, 1))
    assert first.settings == second.settings
    assert first.section("dataset") != second.section("dataset")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("long.yaml", EXPERIMENT.encode()),
        ("long.yaml", EXPERIMENT.encode("utf-8-sig")),
        ("long.yaml", EXPERIMENT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("long.yaml", EXPERIMENT.encode("utf-16")),
        ("long.yml", EXPERIMENT.encode()),
    ],
    ids=["clean", "mark", "crlf", "utf-16", "yml"],
)
def test_a_users_file_gives_the_clean_files_result(command, project, name, content):
    write(project, f"experiment/{name}", content)
    shown = yaml.safe_load(command("--config-dir", "mine", "+experiment=long", "--cfg", "job").out)
    assert shown["train"]["epochs"] == 77
    # A run composes by another road than --cfg. This one stops at a seed that it takes from the file.
    assert "-77" in command("--config-dir", "mine", "+experiment=long", "seed=-${train.epochs}").err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (EXPERIMENT.encode("latin-1"), "long.yaml is not UTF-8"),
        (
            b"train:\n  epochs: 1".decode().encode("utf-16-le"),
            "long.yaml is not UTF-8 text, or UTF-16 with a",
        ),
        (b"train:\n\tepochs: 1\n", "long.yaml is not a valid configuration file"),
        (b"# @package _global_\ntrain:\n  epoch: 1\n", "epoch is not a key. Did you mean epochs?"),
        (b"train:\n  epochs: 1\n", "# @package _global_"),
    ],
    ids=["latin-1", "no mark", "tab", "typo", "no header"],
)
def test_a_users_file_that_cannot_be_used_is_named(command, project, content, words):
    write(project, "experiment/long.yaml", content)
    result = command("--config-dir", "mine", "+experiment=long")
    assert (result.status, words in result.err) == (1, True), result.err


def test_a_shadowed_option_is_an_error_if_chosen_and_a_warning_if_not(command, project):
    write(project, "policy/float16.yaml", b"name: float16\nloss_scale: 128\n")
    assert "Error: " + str(project.folder / "mine/policy/float16.yaml") in command("-cd", "mine", "policy=float16").err
    assert "Warning: " + str(project.folder / "mine/policy/float16.yaml") in command("-cd", "mine", "seed=-1").err
