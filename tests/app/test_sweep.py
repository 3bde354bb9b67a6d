"""Sweeps under the basic launcher, and `task=compare`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mpexp.app.config import composer
from mpexp.app.config.fingerprint import files_digest
from mpexp.app.launch.command import plan_sweep
from mpexp.tracking import history
from mpexp.tracking.store import open_store
from tests.app.project import CUSTOM, GRID, SMALL, roles
from tests.sweeps.samples import outcome
from tests.tracking.stores import empty_store


def plan(*overrides):
    hydra = composer.Composer(composer.parse_arguments([]))
    return plan_sweep(hydra, hydra.compose(list(overrides), sweep=True))


@pytest.mark.slow
def test_three_by_three_is_nine_children_and_compare_agrees(command, project):
    result = command(*GRID, *SMALL, "train.execution=auto")
    assert result.status == 0, result.err
    (parent,), children = roles(project.runs(), "sweep"), roles(project.runs(), "audit", "baseline")
    assert Counter(run.data.params["policy"] for run in children) == dict.fromkeys(GRID[1][7:].split(","), 3)
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    assert {run.info.status for run in project.runs()} == {"FINISHED"}
    assert len({frozenset(run.data.metrics) for run in children}) == 1
    assert "mixed_bfloat16 seed=2 mlp" in [run.info.run_name for run in children]
    float32 = {run.data.params["seed"]: run.info.run_id for run in children if run.data.params["policy"] == "float32"}
    assert all(run.data.tags["baseline_run_id"] == float32[run.data.params["seed"]] for run in children)

    (summary,) = project.read("summary.json")
    assert project.files("summary.json")[0].with_name("multirun.yaml").exists()
    assert [(one["seeds"], one["verdict"]) for one in summary["comparisons"]] == [([0, 1, 2], "pass")] * 3
    logged = {artifact.path for artifact in project.store().client.list_artifacts(parent.info.run_id)}
    assert logged == {"summary.json", "summary.html", "summary.md", "junit.xml", "sweep.json"}

    assert command("task=compare").status == 0
    assert project.read("summary.json")[1]["comparisons"] == summary["comparisons"]


@pytest.mark.slow
def test_an_unlisted_baseline_is_trained_once_and_seeds_can_be_added(command, project):
    assert command("-m", "policy=mixed_float16,mixed_bfloat16", *SMALL).status == 0
    assert len(roles(project.runs(), "baseline")) == 1
    assert command("task=compare", "strict=true").status == 3
    assert command(*SMALL, "seed=1").status == 0
    command("task=compare")
    assert [one["seeds"] for one in project.read("summary.json")[-1]["comparisons"]] == [[0, 1], [0]]


@pytest.mark.slow
def test_a_failure_and_a_crash_do_not_stop_the_others(command, project):
    project.add("def broken():\n    raise RuntimeError('no luck')\n")
    assert command("-m", *CUSTOM, "model.source=net.py:broken,net.py:faulty,net.py:build").status == 1
    verdicts = {one["overrides"][0]: one["verdict"] for one in project.read("summary.json")[0]["comparisons"]}
    assert verdicts == {
        "model.source=net.py:broken": "error",
        "model.source=net.py:faulty": "fail",
        "model.source=net.py:build": "inconclusive",
    }
    assert len(project.files("report.html")) == 1
    assert command("-m", *CUSTOM, "model.source=net.py:faulty", "policy=mixed_float16,mixed_bfloat16").status == 3


@pytest.mark.slow
def test_a_baseline_is_shared_across_policy_options_but_never_across_settings(command, project):
    command("-m", *SMALL, "policy.loss_scale=auto,128", "optimizer.learning_rate=0.001,0.002")
    baselines = {run.info.run_id: run for run in roles(project.runs(), "baseline")}
    candidates = roles(project.runs(), "audit")
    assert (len(baselines), len(candidates)) == (2, 4)
    for run in candidates:
        baseline = baselines[run.data.tags["baseline_run_id"]]
        assert baseline.data.params["optimizer.learning_rate"] == run.data.params["optimizer.learning_rate"]


def test_two_float32_jobs_of_one_baseline_train_once_and_log_the_same(command, project):
    assert command("-m", *SMALL, "policy=float32", "checks=smoke,standard").status == 0
    first, second = roles(project.runs(), "audit")
    assert second.data.tags["baseline_run_id"] == first.info.run_id
    assert second.data.metrics == pytest.approx(first.data.metrics)


@pytest.mark.slow
def test_data_that_changes_during_a_sweep_gets_a_new_baseline(command, project):
    x = np.random.default_rng(0).normal(size=(128, 4))
    np.savez("data.npz", x=x, y=x[:, :1])
    project.add(
        "def meddling():\n"
        "    x = np.random.default_rng(1).normal(size=(128, 4))\n"
        "    np.savez('data.npz', x=x, y=x[:, :1])\n"
        "    return build()\n"
    )
    arguments = ["model=custom", "model.source=net.py:meddling", "dataset=arrays", "dataset.path=data.npz"]
    command("-m", "policy=float32,mixed_bfloat16", *arguments)
    (baseline,) = roles(project.runs(), "baseline")
    assert project.read("report.json")[1]["baseline_run_id"] == baseline.info.run_id


@pytest.mark.slow
@pytest.mark.parametrize("policies", ["float32,float16,bfloat16", "float16,bfloat16,float32", "float16,bfloat16"])
def test_the_first_wave_is_one_job_a_baseline(policies):
    planned = plan("model=mlp", "seed=0,1", f"policy={policies}")
    trainer = "float32" if "float32" in policies else "float16"
    assert [job.name for job in planned.first] == [f"mlp {trainer} seed=0", f"mlp {trainer} seed=1"]
    assert len(planned.jobs) == 2 * len(policies.split(","))


def test_the_fingerprint_follows_the_data_and_not_its_date(command, project):
    def fingerprint(content):
        (project.folder / "data.npz").write_bytes(content)
        return files_digest(plan("model=mlp", "dataset=arrays", "dataset.path=data.npz").jobs[0].request)

    assert fingerprint(b"one") != fingerprint(b"other") != fingerprint(b"one") == fingerprint(b"one")


def store_audits(count):
    store, file = open_store(None, "mpexp"), Path(history.OUTCOME_FILE)
    for seed in range(count):
        run = store.client.create_run(store.experiment_id, tags={history.ROLE: "audit"}).info.run_id
        file.write_text(outcome(seed).to_json())
        store.client.log_artifact(run, str(file))
        store.client.set_terminated(run)


def test_a_moved_project_keeps_its_runs_and_says_so(command, project, monkeypatch):
    old, new = project.folder / "old", project.folder / "déplacé"
    empty_store(old)
    monkeypatch.chdir(old)
    store_audits(3)
    project.folder = old.rename(new)
    result = command("task=compare")
    assert (result.status, f"has moved from {old}" in result.err, old.exists()) == (0, True, False)
    assert project.read("summary.json")[0]["comparisons"][0]["seeds"] == [0, 1, 2]


@pytest.mark.exhaustive
def test_compare_reads_over_a_thousand_runs(command, project):
    store_audits(1005)
    assert command("task=compare").status == 0
    assert project.read("summary.json")[0]["comparisons"][0]["seeds"] == list(range(1005))


@pytest.mark.exhaustive
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak from /proc")
def test_memory_is_flat_over_thirty_jobs(project):
    # Not getrusage, whose peak a process inherits from its parent, and pytest's own is the larger.
    (project.folder / "watch.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Peak(Callback):\n"
        "    def on_job_end(self, **_):\n"
        "        print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=open('peaks', 'a'))\n"
    )
    watch = "+hydra.callbacks.peak._target_=watch.Peak"
    assert project.run("-m", *CUSTOM, "seed=range(30)", watch).status == 0
    peaks = list(map(json.loads, (project.folder / "peaks").read_text().split()))
    assert len(peaks) == 30
    assert peaks[29] < 1.1 * peaks[9], peaks


def test_an_interpolation_on_the_command_line_follows_each_jobs_own_value(command, project):
    assert command("-m", *SMALL, "policy=float32", "seed=3,4", "dataset.seed=${seed}").status == 0
    assert [run.data.params["dataset.seed"] for run in roles(project.runs(), "audit")] == ["3", "4"]
    assert [one["seeds"] for one in project.read("summary.json")[0]["comparisons"]] == [[3, 4]]
