"""Nothing is lost to signals, concurrent starts, a vanishing server or a disk that refuses."""

import os
import resource
import shutil
import signal
import subprocess

import pytest

from tests.app.project import CUSTOM, SMALL, finish, logged_steps, roles, wait_until
from tests.tracking.stores import Server

pytestmark = pytest.mark.slow


def test_eight_processes_start_at_once_on_a_new_store(new_project):
    processes = [new_project.start(*SMALL, "policy=float32", f"seed={seed}") for seed in range(8)]
    results = list(map(finish, processes))
    assert [result.status for result in results] == [0] * 8, [result.err for result in results]
    assert sorted(report["seed"] for report in new_project.read("report.json")) == list(range(8))
    assert [run.info.status for run in new_project.runs()] == ["FINISHED"] * 8


def test_a_kill_during_first_use_leaves_a_store_that_opens(new_project):
    process, partial = new_project.start(*SMALL), new_project.folder / "mlflow.db.partial"
    wait_until(lambda: partial.exists() and partial.stat().st_size > 50_000, process)
    process.kill()
    finish(process)
    assert not (new_project.folder / "mlflow.db").exists()
    assert new_project.run(*SMALL, "policy=float32").status == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_flushes_and_marks_the_runs_killed(project, number):
    database = project.folder / "mlflow.db"
    # The builder sends the signal itself, at a known step, well before the next timed flush.
    project.add(
        "def stopping():\n"
        "    import os\n"
        "    from mpexp.tracking import tracker\n"
        "    tracker.FLUSH_SECONDS, log = 1e9, tracker.TrackedRun.log_metrics\n"
        "    def log_then_stop(run, metrics, step=0):\n"
        "        log(run, metrics, step)\n"
        f"        if step == 10: os.kill(os.getpid(), {int(number)})\n"
        "    tracker.TrackedRun.log_metrics = log_then_stop\n"
        "    return build()\n"
    )
    result = project.run("-m", *CUSTOM, "model.source=net.py:stopping", "seed=0,1")
    assert result.status == 128 + number
    assert "Traceback" not in result.err
    assert [run.info.status for run in project.runs()] == ["KILLED"] * 3
    assert logged_steps(database) == 11


def test_a_signal_to_a_parallel_sweep_leaves_no_run_open(project):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    process = project.start("-m", *SMALL, "train.epochs=20000", "seed=0,1", "hydra/launcher=joblib")
    wait_until(lambda: logged_steps(project.folder / "mlflow.db"), process)
    process.terminate()
    assert finish(process).status == 128 + signal.SIGTERM
    assert {run.info.status for run in project.runs()} == {"KILLED"}


def test_after_sigkill_the_flushed_metrics_remain_and_compare_says_what_it_left_out(project, command):
    process = project.start(*SMALL, "train.epochs=20000", "seed=1")
    # A run lists a metric once a whole flush has gone through.
    wait_until(lambda: logged_steps(project.folder / "mlflow.db", "latest_metrics"), process)
    flushed = logged_steps(project.folder / "mlflow.db")
    process.kill()
    finish(process)
    (baseline,) = roles(project.runs(), "baseline")
    steps = {point.step for point in project.store().client.get_metric_history(baseline.info.run_id, "loss")}
    assert "loss" in baseline.data.metrics
    assert steps >= set(range(flushed))
    assert command(*SMALL).status == 0
    assert "Left out mlp mixed_float16 seed=1" in command("task=compare").out
    assert project.read("summary.json")[0]["comparisons"][0]["seeds"] == [0]


def test_a_server_that_goes_away_costs_only_the_logging(new_project, tmp_path_factory):
    project = new_project
    project.add(
        "def waiting():\n"
        "    import pathlib, time\n"
        "    pathlib.Path('started').touch()\n"
        "    while not pathlib.Path('gone').exists():\n"
        "        time.sleep(0.05)\n"
        "    return build()\n"
    )
    with Server(tmp_path_factory.mktemp("server")) as server:
        arguments = [*CUSTOM, "model.source=net.py:waiting", f"tracking.uri={server.uri}"]
        processes = [project.start(*arguments), project.start("-m", *arguments, "seed=0,1", "hydra.sweep.dir=multirun")]
        wait_until(
            lambda: (project.folder / "started").exists() and len(project.files("backend.log")) == 2, processes[0]
        )
    (project.folder / "gone").touch()
    for result in map(finish, processes):
        assert result.status == 0, result.err
        assert all(words in result.err for words in ("Not logged", "metric values", "report.json"))
    assert [report["verdict"] for report in project.read("report.json")] == ["pass"] * 3
    assert project.read("summary.json")[0]["comparisons"][0]["seeds"] == [0, 1]


def as_ordinary_user():
    """A command prefix under which file permissions bind root too."""
    if os.geteuid() != 0:
        return []
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("root ignores file permissions, and cannot give that up here")
    return prefix


@pytest.mark.parametrize(
    ("locked", "words"),
    [("outputs", "cannot be written"), (".", "readonly database"), ("mlflow.db", "readonly database")],
)
def test_a_read_only_place_is_named_before_training(project, locked, words):
    (project.folder / "outputs").mkdir()
    (project.folder / locked).chmod(0o555)
    result = project.run(*SMALL, before=as_ordinary_user())
    (project.folder / locked).chmod(0o755)
    assert (result.status, words in result.err, "Traceback" in result.err) == (1, True, False), result.err
    assert not project.files("report.json")


def test_a_disk_that_is_full_from_the_start_is_named_and_breaks_nothing(new_project):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = new_project.run(*SMALL, preexec_fn=fill, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert (result.status, "disk may be full" in result.err) == (1, True), result.err
    assert not (new_project.folder / "mlflow.db").exists()


def test_a_disk_that_fills_during_training_still_gives_the_verdict(project):
    project.add(
        "def filling():\n"
        "    import resource\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))\n"
        "    return build()\n"
    )
    result = project.run(*CUSTOM, "model.source=net.py:filling", env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert "PASS  mixed_float16" in result.out, result.err
    assert (result.status, "Check the free space" in result.err, "Traceback" in result.err) == (1, True, False)
    assert not project.files("report.json") + project.files("*.partial")
    assert project.runs()
