"""One audit, from the command to the store."""

import json
import os
import pty

import numpy as np
import pytest

from tests.app.project import CUSTOM, SHORT, SMALL, roles

STEP_KEYS = {"loss", "grad_norm", "grad_norm/head/kernel", "loss_scale", "skipped_steps"}
WITHOUT_NETWORK = """
import atexit, json, runpy, sys
seen = []
def refuse(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.gethostbyname"):
        seen.append(str(details))
        raise OSError("no network in this test")
sys.addaudithook(refuse)
atexit.register(lambda: json.dump(seen, open("connections.json", "w")))
runpy.run_module("mpexp", run_name="__main__")
"""


@pytest.mark.slow
def test_first_use_in_an_awkward_folder_is_quiet_stays_offline_and_logs_everything(new_project):
    project = new_project
    project.folder = project.folder / "mes données 100%25?"
    # What an old MLflow leaves behind, and a newer one refuses.
    (project.folder / "mlruns/0").mkdir(parents=True)
    (project.folder / "mlruns/0/meta.yaml").write_text("name: Default\n")
    result = project.run(*SMALL, "seed=0", "train.execution=auto", python=("-c", WITHOUT_NETWORK))
    assert result.status == 0, result.err
    assert all(len(line) < 40 for line in result.err.splitlines()), result.err
    assert "PASS  mixed_float16, seed 0" in result.out
    assert "mlflow ui --backend-store-uri" in result.out
    assert json.loads((project.folder / "connections.json").read_text()) == []

    (report,) = project.read("report.json")
    client = project.store().client
    baseline, candidate = (client.get_run(report[key]) for key in ("baseline_run_id", "run_id"))
    assert (baseline.data.params["policy"], candidate.data.params["policy"]) == ("float32", "mixed_float16")
    assert candidate.data.tags["baseline_run_id"] == baseline.info.run_id
    assert baseline.data.tags["candidate_run_id"] == candidate.info.run_id
    assert candidate.data.tags["verdict"] == report["verdict"] == "pass"
    for side, run in (("baseline", baseline), ("candidate", candidate)):
        assert (run.info.status, run.data.params["seed"]) == ("FINISHED", "0")
        assert {"device", "version.keras", "version.tensorflow", "mlflow.source.name"} <= run.data.tags.keys()
        assert {*STEP_KEYS, "val_accuracy"} <= run.data.metrics.keys()
        losses = sorted(client.get_metric_history(run.info.run_id, "loss"), key=lambda point: point.step)
        assert [point.step for point in losses] == list(range(8))
        assert np.mean([point.value for point in losses[4:]]) == pytest.approx(report["metrics"][side]["final_loss"])
    logged = {artifact.path for artifact in client.list_artifacts(report["run_id"])}
    assert logged >= {"report.json", "report.html", "report.md", "junit.xml", "dtypes.json", "config.yaml"}
    assert {"float16", "float32"} == {layer["compute"] for layer in project.read("dtypes.json")[0]}


def test_a_fault_exits_3_and_is_named_with_its_repair(command, project):
    result = command(*CUSTOM, "model.source=net.py:faulty", "repair=true", "hydra.job.chdir=true")
    (report,) = project.read("report.json")
    assert (result.status, report["verdict"], report["culprits"][0]["where"]) == (3, "fail", "loud")
    assert "Culprit loud" in result.out
    assert "policy.keep_float32=" in result.out
    (run,) = roles(project.runs(), "audit")
    assert (run.info.status, run.data.tags["verdict"], run.data.tags["culprit"]) == ("FINISHED", "fail", "loud")


def test_float32_is_one_run_and_awkward_layer_names_reach_mlflow(command, project):
    names = ["a[0]", "a(0)", "🙂", "🙃", "<b>[red]", "x" * 300 + "1", "x" * 300 + "2"]
    project.add(f"def odd():\n    return network(*(keras.layers.Dense(4, name=name) for name in {names}))\n")
    result = command(*CUSTOM, "model.source=net:odd", "policy=float32", "train.execution=eager")
    assert result.status == 0, result.err
    (run,), (report,) = project.runs(), project.read("report.json")
    assert report["run_id"] == report["baseline_run_id"] == run.info.run_id
    assert len([key for key in run.data.metrics if key.startswith("grad_norm/")]) == 2 * (len(names) + 2)
    assert set(names) <= {layer["where"] for layer in project.read("dtypes.json")[0]}
    assert "<b>[red]" not in project.files("report.html")[0].read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("keys", [("x", "y"), ("X_train", "y_train"), ("features", "labels")])
def test_ordinary_arrays_run(command, keys):
    x = np.random.default_rng(0).integers(-3, 4, (200, 5))
    labels = (x[:, 0] > 0).astype(int)
    arrays = (x, labels) if keys[0] == "x" else (x.astype(np.float64), np.eye(2)[labels])
    np.savez("mes données.npz", **dict(zip(keys, arrays, strict=True)))
    assert command("model=mlp", "dataset=arrays", "dataset.path=mes données.npz", *SHORT).status == 0


@pytest.mark.exhaustive
def test_the_same_seed_gives_the_same_losses_in_another_process(command, project):
    assert [project.run(*SMALL).status, command(*SMALL).status, command(*SMALL, "seed=1").status] == [0, 0, 0]
    first, again, other = (report["metrics"]["candidate"]["final_loss"] for report in project.read("report.json"))
    assert first == again != other


@pytest.mark.slow
def test_jax_runs_without_tensorflow(project):
    pytest.importorskip("jax")
    uninstalled = "import runpy, sys; sys.modules['tensorflow'] = None; runpy.run_module('mpexp', run_name='__main__')"
    result = project.run(*SMALL, "backend=jax", "train.execution=auto", python=("-c", uninstalled))
    assert result.status == 0, result.err
    assert project.read("report.json")[0]["backend"] == "jax"


@pytest.mark.slow
def test_a_scan_trains_nothing_and_says_so(command, project):
    assert command(*SMALL, "task=scan").status == 0
    (report,) = project.read("report.json")
    assert report["coverage"]["rows"] > 0
    assert [one["where"] for one in report["coverage"]["unexamined"]] == ["training"]
    assert set(report["metrics"]["baseline"]) == {"predict_seconds", "weight_bytes"}


@pytest.mark.exhaustive
def test_a_sweep_on_jax_compares_its_seeds(project):
    pytest.importorskip("jax")
    result = project.run("-m", *SMALL, "backend=jax", "policy=float32,mixed_float16", "seed=0,1")
    assert result.status == 0, result.out + result.err
    reports = project.read("report.json")
    assert {report["backend"] for report in reports} == {"jax"}
    assert len({report["metrics"]["baseline"]["final_loss"] for report in reports}) == 2
    assert project.read("summary.json")[0]["policies"]["mixed_float16"] == {"verdict": "pass"}


@pytest.mark.exhaustive
def test_the_main_job_passes_on_jax(project):
    pytest.importorskip("jax")
    result = project.run("backend=jax", "policy=mixed_bfloat16")
    assert result.status == 0, result.out + result.err
    assert project.read("report.json")[0]["metrics"]["candidate"]["val_accuracy"] > 0.9


@pytest.mark.exhaustive
def test_a_terminal_gets_a_progress_bar(project):
    screen, device = pty.openpty()
    process = project.start(
        *SMALL, "policy=float32", stdout=device, stderr=device, env={"TERM": "xterm", "COLUMNS": "100"}
    )
    os.close(device)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as stream, pytest.raises(OSError, match="Input/output"):
        while True:
            shown += stream.read(4096)
    assert process.wait() == 0
    assert "━" in shown.decode()
    assert "seed=0: baseline" in shown.decode()
