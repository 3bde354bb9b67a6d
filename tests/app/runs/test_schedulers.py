"""A scheduler's signal is never a verdict, and one dead worker is one lost job."""

import signal

import numpy as np
import pytest

from mpexp.app.config import composer
from tests.app.project import roles
from tests.app.runs.folders import AUDIT, IN_THE_PROJECT, STOP, UNSCANNED, copy_net, training, weights

pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

# submitit takes the warning signal for the time limit once a job is within ten minutes of that.
SUBMITIT = ["-m", "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=8", "hydra.sweep.dir=sweep"]
AT_THE_LIMIT = {"STOP_AT": "step 5", "SIGNAL": "SIGUSR2"}


@pytest.mark.parametrize(
    ("overrides", "requeues"),
    [(["task=train"], 100), (["task=audit"], 3), (["task=train", "hydra.launcher.max_num_timeout=0"], 0)],
)
def test_slurm_queues_a_job_again_by_default(overrides, requeues):
    sweep = composer.Composer(composer.parse_arguments([])).compose(
        ["hydra/launcher=submitit_slurm", *overrides], sweep=True
    )
    assert sweep.hydra.launcher.max_num_timeout == requeues


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGHUP"])
def test_a_warning_signal_stops_a_training_at_a_checkpoint(command, project, monkeypatch, request, name):
    # Under nohup the signal is ignored, and mpexp leaves it so.
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    monkeypatch.setenv("STOP_AT", "step 5")
    monkeypatch.setenv("SIGNAL", name)
    assert command(*UNSCANNED, *STOP).status > 128
    assert ([run.info.status for run in project.runs()], len(project.files("checkpoint.npz"))) == (["KILLED"], 1)


@pytest.mark.slow
def test_a_training_that_reaches_the_limit_is_queued_again_and_goes_on(command, project):
    result = project.run(*SUBMITIT, *UNSCANNED, *STOP, env=AT_THE_LIMIT)
    assert (result.status, (project.folder / "stopped").exists()) == (0, True), result
    assert any("resuming after batch 2 of epoch 2" in log.read_text() for log in project.folder.rglob("*.out"))
    assert [run.info.status for run in project.runs()] == ["FINISHED"] * 2
    assert command(*UNSCANNED, *STOP, "hydra.run.dir=whole").status == 0
    np.testing.assert_equal(*(weights(project.folder / name / "model.keras") for name in ("sweep/0", "whole")))


@pytest.mark.exhaustive
def test_without_requeuing_the_job_is_interrupted_and_can_be_resumed(project, command):
    sweep = [*SUBMITIT, "++hydra.launcher.max_num_timeout=0", *AUDIT, *STOP]
    result = project.run(*sweep, env=AT_THE_LIMIT)
    assert (result.status, "interrupted by SIGUSR2" in result.err, "resume=true" in result.out) == (1, True, True)
    assert [(run.info.status, run.data.tags.get("verdict")) for run in roles(project.runs(), "audit")] == [
        ("KILLED", None)
    ]
    assert command("-m", "hydra.sweep.dir=sweep", *AUDIT, *STOP, "resume=true").status == 0
    assert command("task=compare").status == 0


@pytest.mark.slow
def test_a_dead_worker_leaves_the_running_jobs_alone(project):
    # The second job trains only once submitit has given the first up, which is some seconds after its death.
    dying = (
        "    if width == 1:\n"
        "        Path('dead').touch()\n"
        "        os._exit(9)\n"
        "    while not Path('dead').exists() or time.time() < Path('dead').stat().st_mtime + 20:\n"
        "        time.sleep(0.1)\n"
        "    hidden = "
    )
    copy_net(project, ("    hidden = ", dying))
    result = project.run(*SUBMITIT, *UNSCANNED, *IN_THE_PROJECT, "+model.args.width=1,8")
    assert (result.status, training(project, "sweep/1")["verdict"]) == (1, "pass"), result
    verdicts = [line.split()[0] for line in result.out.splitlines() if " mixed_float16 model.args.width" in line]
    assert "PASS" in verdicts
    assert sorted(run.info.status for run in roles(project.runs(), "train")) == ["FINISHED", "KILLED"]
