"""A folder has one owner, and its record only grows."""

import json
import shlex

import keras
import pytest

from tests.app.project import finish, roles, wait_until
from tests.app.runs.folders import AUDIT, CSV, NET, RESUMED, STOP, TRAIN, UNSCANNED, contents, stored, training
from tests.app.runs.net import build

WAITING = [*UNSCANNED, f"+callbacks.wait._target_={NET}.Wait"]


def test_a_refused_command_changes_nothing(command, project, monkeypatch):
    assert command(*UNSCANNED, *CSV, *RESUMED).status == 0
    before = contents(project.folder / "run"), stored(project)
    refusals = {
        "with seed=0": ["seed=1", "resume=true"],
        "Raise train.epochs": ["train.epochs=2", "resume=true"],
        "no-such-layer": ["policy.keep_float32=[no-such-layer]", "train.epochs=4", "resume=true"],
        "no_such_function": [f"model.source={NET}:no_such_function"],
    }
    for words, change in refusals.items():
        result = command(*UNSCANNED, *CSV, "hydra.run.dir=run", *change)
        assert (result.status, words in result.err) == (1, True), result
    monkeypatch.setenv("DATA_SEED", "1")
    result = command(*UNSCANNED, *CSV, *RESUMED)
    assert (result.status, "The data differs" in result.err) == (1, True), result
    assert (contents(project.folder / "run"), stored(project)) == before


@pytest.mark.slow
@pytest.mark.parametrize("task", [[*UNSCANNED, *CSV], AUDIT], ids=["train", "audit"])
def test_a_rerun_sets_every_earlier_file_aside(command, project, task):
    assert command(*task, "hydra.run.dir=run").status == 0
    before = contents(project.folder / "run")
    assert command(*task, "hydra.run.dir=run", "seed=1").status == 0
    assert contents(project.folder / "run/previous-1") == {
        name: content for name, content in before.items() if name not in (".mpexp.lock", "backend.log")
    }


def test_a_model_is_trained_on_in_the_folder_where_it_lies(command, project):
    (project.folder / "run").mkdir()
    build(width=5).save(project.folder / "run/model.keras")
    result = command(*TRAIN, "model.source=run/model.keras", "hydra.run.dir=run")
    assert (result.status, "Warning" in result.err) == (0, False), result
    assert len(list(project.folder.glob("run/**/model.keras"))) == 2


@pytest.mark.slow
def test_more_epochs_keep_the_earlier_result_on_disk_and_in_the_run(command, project):
    assert command(*UNSCANNED, *RESUMED).status == 0
    before = training(project)
    assert command(*UNSCANNED, *RESUMED, "train.epochs=4").status == 0
    (run,) = project.runs()
    kept = project.folder / "mlruns" / run.info.run_id / "artifacts/previous-1/training.json"
    assert training(project, "run/previous-1") == json.loads(kept.read_text()) == before


@pytest.mark.slow
def test_the_ranking_names_the_model_that_it_ranked(command, project):
    sweep = ["-m", *UNSCANNED, "train.epochs=12", "hydra.sweep.dir=widths"]
    assert command(*sweep, "+model.args.width=64,1").status == command(*sweep, "+model.args.width=2").status == 0
    assert (project.folder / "widths/previous-1/summary.json").exists()
    for lost in (None, "widths/0/previous-1/model.keras"):
        if lost:
            (project.folder / lost).unlink()
        assert command("task=compare").status == 0
        for place in project.read("summary.json")[-1]["ranking"]["places"]:
            units = keras.saving.load_model(place["model"]).get_layer("hidden").units
            assert place["name"].endswith(f"width={units}")


def test_a_sweep_in_the_default_folder_stays_in_it_and_resumes_as_it_says(command, project, monkeypatch):
    sweep = ["-m", *UNSCANNED, *STOP, "policy=float32,mixed_float16"]
    monkeypatch.setenv("STOP_AT", "step 5")
    stopped = command(*sweep)
    way_on = shlex.split(stopped.out.partition("rerun the command with: ")[2])
    resumed = command(*sweep, *way_on)
    assert (stopped.status, resumed.status) == (143, 0), resumed
    assert ("1 finished before" in resumed.out, "resuming after batch 2 of epoch 2" in resumed.out) == (True, True)
    (folder,) = project.folder.glob("multirun/*/*")
    assert project.files("training.json") == [folder / "0/training.json", folder / "1/training.json"]
    assert (folder / "summary.html").exists()


@pytest.mark.slow
def test_a_second_process_is_refused_until_the_owner_is_killed(command, project):
    owner = project.start("-m", *WAITING, "hydra.sweep.dir=sweep", env={"WAIT": "1"})
    wait_until((project.folder / "waiting").exists, owner)
    before = contents(project.folder / "sweep")
    intruders = [
        [*WAITING, "hydra.run.dir=sweep/0"],
        [*AUDIT, "hydra.run.dir=sweep/0"],
        ["-m", *WAITING, "hydra.sweep.dir=sweep", "resume=true"],
        ["-m", *WAITING, "hydra.sweep.dir=."],
        ["task=compare", "hydra.run.dir=sweep"],
    ]
    for arguments in intruders:
        result = command(*arguments)
        assert (result.status, result.err.startswith("Error: Another mpexp process")) == (1, True), result
    assert contents(project.folder / "sweep") == before
    assert [run.info.status for run in roles(project.runs(), "train")] == ["RUNNING"]
    owner.kill()
    finish(owner)
    assert command("-m", *WAITING, "hydra.sweep.dir=sweep", "resume=true").status == 0
