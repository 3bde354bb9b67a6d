"""The project folder of commit b71da11 opens whole, and everything in it resumes. Never regenerate it.

| Folder | Command, after OWN |
|---|---|
| audit | |
| audits | AUDITS |
| trainings | TRAININGS, with NOTE=from-the-environment |
| stopped | STOPPED, which got SIGTERM in the last step of its second epoch |
| failed | SPIKED +model.args.front=share, which has a NaN at step 9 |
| overflowed | SPIKED +model.args.front=norm, which overflows silently at step 9 |

`training-2/` holds version 2 of the checkpoint of `stopped`, and the result of `failed` once it was repaired.
"""

import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from mpexp.app.tasks.training.record import Record
from mpexp.tracking import history
from mpexp.training.checkpoints import Checkpoint
from mpexp.watching.incident import Incident
from tests.app.project import roles
from tests.released.archives import unpack
from tests.released.surface import holds
from tests.small import tensorflow_only

OWN = ["model=custom", "model.source=net.py:build", "dataset.source=net.py:data", "train.epochs=3"]
OWN += ["train.execution=graph"]
AUDITS = ["-m", *OWN, "policy=float32,mixed_bfloat16", "hydra.sweep.dir=audits"]
TRAININGS = ["-m", "task=train", *OWN, "+model.args.note=${oc.env:NOTE}", "hydra.sweep.dir=trainings"]
STOPPED = ["task=train", *OWN, "train.shuffle=false", "callbacks=early_stopping", "+callbacks.stop._target_=net.Stop"]
STOPPED += ["+callbacks.csv._target_=keras.callbacks.CSVLogger", "+callbacks.csv.filename=stopped/log.csv"]
SPIKED = ["task=train", *OWN, "dataset.source=net.py:spiked"]
VERSION_2 = Path(__file__).with_name("training-2")

pytestmark = [pytest.mark.slow, tensorflow_only]


@pytest.fixture
def stored(project):
    unpack("b71da11", project.folder)
    yield project
    sys.modules.pop("net", None)


def result_in(folder):
    return json.loads((folder / "training.json").read_text())


def test_everything_opens_whole(stored):
    store = stored.store()
    (audits, _), (trainings, left_out) = (history.read_outcomes(store, task) for task in ("audit", "train"))
    assert (len(audits), len(trainings), len(left_out)) == (5, 4, 1)
    for outcome in (*audits, *trainings):
        file = stored.folder / "mlruns" / outcome.report.run_id / "artifacts/outcome.json"
        assert holds(json.loads(outcome.to_json()), json.loads(file.read_text()))
    for name in ("trainings/0", "trainings/1", "failed", "overflowed"):
        read = json.loads(json.dumps(Record.read(stored.folder / name).to_dict()).replace("NaN", "null"))
        assert holds(read, result_in(stored.folder / name))
    steps = [Checkpoint.load(stored.folder / name / "checkpoint.npz").steps for name in ("stopped", "failed")]
    assert steps == [8, 8]
    assert [Incident.load(folder).step for folder in stored.folder.glob("*/incidents/*")] == [9, 9]


def test_a_result_with_changes_opens_whole(tmp_path):
    shutil.copy(VERSION_2 / "training.json", tmp_path)
    read = json.loads(json.dumps(Record.read(tmp_path).to_dict()))
    assert holds(read, result_in(VERSION_2))
    assert read["changes"][0]["key"] == "policy.keep_float32"


@pytest.mark.parametrize("version", [1, 2])
def test_the_stopped_training_ends_as_an_unbroken_one(command, stored, version):
    if version == 2:
        shutil.copy(VERSION_2 / "checkpoint.npz", stored.folder / "stopped")
        (stored.folder / "stopped/log.csv").unlink()
    resumed = command(*STOPPED, "hydra.run.dir=stopped", "resume=true")
    assert (resumed.status, "after batch 4 of epoch 2" in resumed.out) == (0, True), resumed
    rows = (stored.folder / "stopped/log.csv").read_text().splitlines()
    assert [row.partition(",")[0] for row in rows] == ["epoch", "0", "1", "2"]
    assert command(*STOPPED, "hydra.run.dir=whole").status == 0
    parts, whole = (result_in(stored.folder / name)["epochs"] for name in ("stopped", "whole"))
    # Another CPU took the stored steps.
    assert parts == [pytest.approx(logs, rel=0.02) for logs in whole]
    models = [keras.saving.load_model(stored.folder / name / "model.keras") for name in ("stopped", "whole")]
    for one, other in zip(*(model.get_weights() for model in models), strict=True):
        np.testing.assert_allclose(one, other, atol=0.01)


def test_the_failed_training_is_diagnosed_and_goes_on_with_its_repair(command, stored):
    failed = [*SPIKED, "+model.args.front=share"]
    assert "Culprit share" in command(*failed, "task=diagnose", "incident=failed/incidents/step-9").out
    result = command(*failed, "policy.keep_float32=[share]", "hydra.run.dir=failed", "resume=true")
    assert (result.status, "resuming after epoch 2" in result.out) == (0, True), result


def test_the_overflowed_training_stays_failed_when_it_is_trained_on(command, stored):
    overflowed = [*SPIKED, "+model.args.front=norm", "hydra.run.dir=overflowed", "resume=true"]
    assert command(*overflowed).status == command(*overflowed, "train.epochs=4").status == 3


@pytest.mark.parametrize("change", ["repair=true", "~checks.loss_curve", "checks.metrics.limit=0.5", "schedule=cosine"])
def test_a_stored_sweep_is_not_resumed_with_a_change(command, stored, change):
    result = command(*AUDITS, "seed=0,1", "resume=true", change)
    assert (result.status, "and this command does not" in result.err) == (1, True), result


def test_a_new_seed_joins_each_stored_sweep(command, stored, monkeypatch):
    monkeypatch.setenv("NOTE", "from-the-environment")
    for sweep, finished in ((AUDITS, 4), (TRAININGS, 2)):
        result = command(*sweep, "seed=0,1,2", "resume=true")
        assert (result.status, f"{finished} finished before" in result.out) == (0, True), result
    for name in ("audits", "trainings"):
        comparisons = json.loads((stored.folder / name / "summary.json").read_text())["comparisons"]
        assert {tuple(one["seeds"]) for one in comparisons} == {(0, 1, 2)}
    assert len(roles(stored.runs(), "sweep")) == 2
    assert "6 finished before" in command(*AUDITS, "seed=0,1,2", "resume=true").out
    monkeypatch.setenv("NOTE", "another")
    assert "differ in model.args.note" in command(*TRAININGS, "seed=0,1,2", "resume=true").err
