"""A sweep that was cut short is no pass, and goes on where it stopped."""

import json
import signal

import pytest

from tests.app.project import BARE, CUSTOM, roles

SWEEP = [
    "-m",
    *CUSTOM,
    "model.source=net.py:counted",
    "policy=mixed_float16,mixed_bfloat16",
    "hydra.sweep.dir=multirun",
]
COUNTED = """
def counted():
    import os
    from hydra.core.hydra_config import HydraConfig
    folder = os.path.basename(HydraConfig.get().runtime.output_dir)
    if os.path.exists(f"stop-at-{folder}"):
        os.kill(os.getpid(), int(open(f"stop-at-{folder}").read()))
    if os.path.exists(f"raise-at-{folder}"):
        raise OSError("the weights are not there")
    return build()
"""


def finished_at(project):
    files = project.folder.glob("multirun/*/outcome.json")
    return {file.parent.name: json.loads(file.read_text())["finished"] for file in files}


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_names_the_missing_jobs_and_resuming_runs_only_those(project, command, number):
    project.add(COUNTED)
    (project.folder / "stop-at-2").write_text(str(int(number)))
    stopped = project.run(*SWEEP, "seed=0,1")
    missing = [f"net.py:counted mixed_bfloat16 seed={seed}" for seed in (0, 1)]
    if number == signal.SIGTERM:
        assert all(words in stopped.out for words in (*missing, "hydra.sweep.dir=multirun resume=true"))
    compared = command("task=compare")
    summary = project.read("summary.json")[-1]
    assert (compared.status, summary["verdict"], summary["missing"]) == (1, "error", missing)
    assert summary["policies"]["mixed_bfloat16"] == {"verdict": "error"}
    assert missing[0] in project.files("summary.html")[-1].read_text()

    (project.folder / "stop-at-2").unlink()
    before = finished_at(project)
    assert project.run(*SWEEP, "seed=0,1", "resume=true").status == 0
    assert before.keys() == {"0", "1"}
    assert before.items() < finished_at(project).items()
    assert finished_at(project).keys() == {"0", "1", "2", "3"}
    (parent,) = roles(project.runs(), "sweep")
    assert (parent.info.status, len(roles(project.runs(), "baseline"))) == ("FINISHED", 2)
    assert "RUNNING" not in {run.info.status for run in project.runs()}
    assert command("task=compare").status == 0
    assert [one["seeds"] for one in project.read("summary.json")[-1]["comparisons"]] == [[0, 1]] * 2


@pytest.mark.slow
def test_errors_are_redone_and_values_may_be_added_but_not_changed(project, command):
    project.add(COUNTED)
    (project.folder / "raise-at-1").touch()
    assert command(*SWEEP).status == 1
    (project.folder / "raise-at-1").unlink()
    before = finished_at(project)
    changed = command(*SWEEP, "train.epochs=3", "resume=true")
    assert (changed.status, "they differ in train.epochs" in changed.err) == (1, True)
    assert (project.folder / "multirun/summary.json").exists()
    assert command(*SWEEP, "seed=0,1", "resume=true").status == 0
    after = finished_at(project)
    assert (after["0"] == before["0"], after["1"] == before["1"], len(after)) == (True, False, 4)
    assert len(roles(project.runs(), "baseline")) == 2
    assert command(*SWEEP, "seed=0,1", "resume=true").status == 0
    assert finished_at(project) == after


@pytest.mark.slow
def test_a_failure_is_a_result_and_is_kept(project, command):
    faulty = ["-m", "task=train", *CUSTOM, "model.source=net.py:faulty", "hydra.sweep.dir=multirun", "resume=true"]
    assert command(*faulty).status == 3
    before = finished_at(project)
    assert (command(*faulty).status, finished_at(project)) == (3, before)


@pytest.mark.slow
def test_jobs_of_a_file_that_has_changed_run_again(project):
    sweep = ["-m", "task=train", *BARE, "hydra.sweep.dir=multirun", "resume=true"]
    assert project.run(*sweep).status == 0
    project.add("def bare():\n    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])\n")
    result = project.run(*sweep)
    assert (result.status, "has changed" in result.err) == (0, True), result
    assert len(project.files("model.keras")) == 2


def test_a_cut_short_sweep_without_a_roster_is_no_pass_either(project, command):
    assert command("-m", *CUSTOM, "policy=float32").status == 0
    client, (parent,) = project.store().client, roles(project.runs(), "sweep")
    (project.folder / "mlruns" / parent.info.run_id / "artifacts/sweep.json").unlink()
    client.update_run(parent.info.run_id, "KILLED", "sweep custom policy (3 jobs)")
    assert command("task=compare").status == 1
    assert project.read("summary.json")[-1]["missing"] == [f"2 of the sweep {parent.info.run_id}"]
    client.delete_run(parent.info.run_id)
    assert command("task=compare").status == 0


@pytest.mark.slow
def test_a_sweep_that_was_deleted_in_mlflow_starts_again_and_says_so(project, command):
    sweep = ["-m", "task=train", *BARE, "hydra.sweep.dir=multirun", "resume=true"]
    assert command(*sweep).status == 0
    project.store().client.delete_run(roles(project.runs(), "sweep")[0].info.run_id)
    result = command(*sweep)
    assert (result.status, "every job runs again" in result.err, len(project.files("model.keras"))) == (0, True, 2)
