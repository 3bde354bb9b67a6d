"""The same sweep under each of Hydra's launchers."""

import os
import shutil
import subprocess
import sys
import tempfile

import keras
import pytest

from tests.app.project import BARE, CUSTOM, GRID, SMALL, Project, roles
from tests.reports.browser import chromium
from tests.tracking.stores import Server, empty_store

pytestmark = pytest.mark.slow


def losses(project, uri=None):
    client, children = project.store(uri).client, roles(project.runs(uri), "audit", "baseline")
    assert len(children) == 9
    assert {run.info.status for run in children} == {"FINISHED"}
    return {
        run.info.run_name: sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, "loss"))
        for run in children
    }


@pytest.fixture(scope="module")
def basic_losses(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("basic"))
    empty_store(project.folder)
    assert project.run(*GRID, *SMALL).status == 0
    return losses(project)


def test_joblib_through_a_server_and_its_comparison_view(new_project, basic_losses, tmp_path_factory):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    with Server(tmp_path_factory.mktemp("server")) as server:
        launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
        result = new_project.run(*GRID, *SMALL, *launcher, env={"MLFLOW_TRACKING_URI": server.uri})
        assert result.status == 0, result.err
        assert losses(new_project, server.uri) == basic_losses
        assert not (new_project.folder / "mlflow.db").exists()

        shutil.rmtree(new_project.folder / "multirun")
        assert new_project.run("task=compare", f"tracking.uri={server.uri}").status == 0
        assert [one["seeds"] for one in new_project.read("summary.json")[0]["comparisons"]] == [[0, 1, 2]] * 3

        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1600, "height": 1000})
            page.route(lambda url: not url.startswith(server.uri), lambda route: route.abort())
            page.goto(result.out.split()[-1])
            page.get_by_text("mixed_bfloat16 seed=2 mlp").first.wait_for(timeout=120_000)


@pytest.fixture(params=["joblib", "submitit", "ray"])
def launch(request, project):
    pytest.importorskip(f"hydra_plugins.hydra_{request.param}_launcher")
    if request.param != "ray":
        launcher = {
            "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
            "submitit": ["hydra/launcher=submitit_local", "hydra.sweeper.max_batch_size=3"],
        }
        yield lambda *arguments: project.run(*arguments, *launcher[request.param])
        return
    # Without all of these, Ray probes cloud metadata addresses and listens on the outward interface.
    home = project.folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    env = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    init = {"address": "local", "include_dashboard": "false", "num_cpus": 2}
    with tempfile.TemporaryDirectory(prefix="ray") as sockets:
        ray = ["hydra/launcher=ray", *(f"++hydra.launcher.ray.init.{key}={init[key]}" for key in init)]
        options = {"env": {**env, "RAY_TMPDIR": sockets}, "before": loopback_only()}
        yield lambda *arguments: project.run(*arguments, *ray, **options)


@pytest.mark.parametrize("launch", ["submitit", "ray"], indirect=True)
def test_a_sweep_of_audits_gives_the_same_losses(project, launch, basic_losses):
    result = launch(*GRID, *SMALL)
    assert result.status == 0, result.err
    assert losses(project) == basic_losses


def test_a_sweep_of_trainings_is_resumed_in_the_right_folders(project, launch):
    sweep = ["-m", "task=train", *BARE, "hydra.sweep.dir=multirun", "resume=true"]
    assert project.run(*sweep, "+model.args.width=2").status == 0
    result = launch(*sweep, "+model.args.width=2,3,4")
    assert result.status == 0, result
    models = [keras.saving.load_model(file) for file in sorted(project.files("model.keras"))]
    assert [model.layers[0].units for model in models] == [2, 3, 4]
    assert [run.info.status for run in project.runs()] == ["FINISHED"] * 4


def loopback_only():
    """As root, a command prefix that leaves the process no interface but loopback."""
    if os.geteuid() != 0:
        return []
    raise_loopback = (
        "import fcntl, os, socket, struct, sys\n"
        "SIOCSIFFLAGS, IFF_UP = 0x8914, 1\n"
        "fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack('16sH22x', b'lo', IFF_UP))\n"
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    prefix = ["unshare", "--net", sys.executable, "-c", raise_loopback]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("as root, Ray runs only in its own network namespace, which this machine does not allow")
    return prefix


def test_a_worker_that_dies_is_an_error_and_the_next_batch_still_runs(project):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    project.add("def deadly():\n    import os\n    os._exit(9)\n")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweeper.max_batch_size=1"]
    assert project.run("-m", *CUSTOM, "model.source=net.py:deadly,net.py:build", *launcher).status == 1
    build, deadly = project.read("summary.json")[0]["comparisons"]
    assert (build["verdict"], deadly["verdict"]) == ("inconclusive", "error")
    assert "RUNNING" not in {run.info.status for run in project.runs()}
