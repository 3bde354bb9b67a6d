"""A job is repeated by its run's id, or from the config.yaml that it stored."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from mpexp.sweeps.outcome import Outcome
from mpexp.tracking.store import open_store
from tests.app.project import BARE, CUSTOM, SMALL, curve, roles
from tests.released.archives import unpack
from tests.small import tensorflow_only

SAMPLE = Path(__file__).parents[1] / "released/rerun"
TRAIN = ["task=train", "monitor.scan=false"]


def composed(command, *arguments):
    result = command(*arguments, "--cfg", "job", "--resolve")
    assert result.status == 0, result.err
    return yaml.safe_load(result.out) | {"rerun": None, "tracking": None}


def last_id(project, role):
    return roles(project.runs(), role)[-1].info.run_id


def git(project, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=project.folder, check=True, capture_output=True)


@pytest.mark.slow
def test_a_rerun_repeats_the_losses_and_says_what_differs(command, project):
    git(project, "init")
    git(project, "add", "net.py")
    git(project, "commit", "-m", "first")
    given = [*TRAIN, *BARE, "+model.args.width=4", "policy=mixed_bfloat16", "seed=3"]
    assert command(*given).status == 0
    first = project.runs()[0]
    assert composed(command, f"rerun={first.info.run_id}") == composed(command, *given)
    further = composed(command, f"rerun={first.info.run_id}", "model.args.width=6", "policy=float32")
    assert (further["model"]["args"], further["policy"]["name"], further["seed"]) == ({"width": 6}, "float32", 3)

    project.add("# A comment.\n")
    result = project.run(f"rerun={first.info.run_id}")  # A process reads a source file only once.
    said = " ".join(result.err.split())
    assert (result.status, "with changes" in said, "files of the model" in said) == (0, True, True)
    second = project.runs()[1]
    assert [run.data.tags["mlflow.source.git.dirty"] for run in (first, second)] == ["false", "true"]
    assert curve(project, second, "loss") == curve(project, first, "loss")

    assert command("task=compare").status == 0
    labels = [one["overrides"][0] for one in project.read("summary.json")[0]["comparisons"]]
    commit = first.data.tags["mlflow.source.git.commit"][:7]
    assert sorted(label.partition(", commit ")[2] for label in labels) == [f"{commit} with changes)", f"{commit})"]


@pytest.mark.slow
def test_a_job_of_a_sweep_is_repeated_alone_and_a_new_seed_joins_the_sweep(command, project):
    assert command("-m", *SMALL, "~checks.loss_curve", "policy=mixed_bfloat16", "seed=0,1").status == 0
    assert f"rerun={last_id(project, 'audit')}  seed=1" in command(f"rerun={last_id(project, 'sweep')}").err
    assert composed(command, f"rerun={last_id(project, 'baseline')}")["policy"]["name"] == "float32"
    assert command("-m", f"rerun={last_id(project, 'audit')}", "seed=2,3").status == 0
    assert command("task=compare").status == 0
    assert [one["seeds"] for one in project.read("summary.json")[-1]["comparisons"]] == [[0, 1, 2, 3]]


def test_a_secret_is_asked_for_again(command, project):
    project.add("def private(token):\n    assert token == 'hunter2hunter2'\n    return data()\n")
    given = [*TRAIN, *CUSTOM, "dataset.source=net.py:private", "+dataset.args.token=hunter2hunter2"]
    assert command(*given).status == 0
    again = f"rerun={last_id(project, 'train')}"
    folder = str(project.files("config.yaml")[0].parent)
    for arguments in ([again], ["--config-dir", folder, "--config-name", "config"]):
        refused = command(*arguments)
        assert (refused.status, "dataset.args.token=..." in refused.err) == (1, True)
        assert composed(command, *arguments, "dataset.args.token=other")["dataset"]["args"] == {"token": "other"}
    assert command(again, "dataset.args.token=hunter2hunter2").status == 0


def test_a_stored_config_composes_as_its_command_did_also_without_the_users_yaml(command, project):
    (project.folder / "mine/optimizer").mkdir(parents=True)
    (project.folder / "mine/optimizer/lion.yaml").write_text("_target_: keras.optimizers.Lion\nlearning_rate: 0.001\n")
    given = ["--config-dir", "mine", *TRAIN, *SMALL, "optimizer=lion", "schedule=cosine", "callbacks=early_stopping"]
    assert command(*given).status == 0
    expected = composed(command, *given)
    shutil.rmtree(project.folder / "mine")
    stored = ["--config-dir", str(project.files("config.yaml")[0].parent), "--config-name", "config"]
    assert composed(command, *stored) == composed(command, f"rerun={last_id(project, 'train')}") == expected
    assert command(*stored, "seed=1").status == 0


def test_a_run_that_does_not_exist_is_refused(command):
    result = command(f"rerun={'0' * 31}a")
    assert (result.status, "Traceback" in result.err, f"{'0' * 31}a" in result.err) == (1, False, True)


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize("release", ["8bf2ca6", "50e84e9"])
def test_a_run_of_an_earlier_release_is_repeated_and_pools_with_it(command, project, release):
    unpack(release, project.folder)
    run = next(one for one in roles(project.runs(), "audit") if one.data.params["policy"] == "mixed_bfloat16")
    assert command(f"rerun={run.info.run_id}", "seed=2").status == 0
    command("task=compare")
    seeds = {one["policy"]: one["seeds"] for one in project.read("summary.json")[-1]["comparisons"]}
    assert seeds["mixed_bfloat16"] == [0, 1, 2]


def test_the_released_record_of_a_command_is_repeated(command, project):
    """The sample is of `model=mlp policy=mixed_bfloat16 ~checks.loss_curve seed=5`. Never regenerate it."""
    store = open_store(None, "mpexp")
    run_id = store.client.create_run(store.experiment_id).info.run_id
    store.client.log_artifacts(run_id, SAMPLE)
    assert Outcome.from_json((SAMPLE / "outcome.json").read_text()).report.passed
    assert json.loads((SAMPLE / "command.json").read_text())["schema_version"] == 1
    config = composed(command, f"rerun={run_id}")
    assert (config["policy"]["name"], config["seed"], "loss_curve" in config["checks"]) == ("mixed_bfloat16", 5, False)
