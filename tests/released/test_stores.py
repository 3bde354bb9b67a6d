"""A whole project folder from each release: its MLflow store and artifacts. Never regenerate one.

Each holds the sweep SWEEP over seeds 0 and 1, the failed audit FAULT with its repair, and a calibration of `dense`.
"""

import json

import keras
import numpy as np
import pytest

import mpexp.models.spconv  # noqa: F401  Importing it registers the layers.
from mpexp.subject.reuse import load_run
from mpexp.sweeps.calibrations import summarise_calibrations
from mpexp.tracking import history
from tests.released.archives import unpack
from tests.released.surface import holds
from tests.small import tensorflow_only

RELEASES = ["8bf2ca6", "50e84e9"]
SWEEP = ["-m", "model=mlp", "dataset.rows=128", "train.epochs=2", "train.execution=graph"]
SWEEP += ["policy=float32,mixed_bfloat16"]
FAULT = ["model=custom", "model.source=rms_norm.py:build", "dataset.source=rms_norm.py:data"]


@pytest.fixture(params=RELEASES)
def stored(request, project):
    unpack(request.param, project.folder)
    return project


def rows(project):
    return [(one["policy"], one["seeds"]) for one in project.read("summary.json")[-1]["comparisons"]]


def test_every_stored_run_opens_whole(stored):
    store = stored.store()
    (audits, left_out), (calibrations, _) = (history.read_outcomes(store, task) for task in ("audit", "calibrate"))
    assert (len(audits), len(calibrations), left_out) == (5, 1, [])
    for outcome in (*audits, *calibrations):
        file = stored.folder / "mlruns" / outcome.report.run_id / "artifacts/outcome.json"
        written, read = json.loads(file.read_text()), json.loads(outcome.to_json())
        assert holds(read["report"], written.pop("report"))
        written["stages"] = [{**stage, "overflowed": None} for stage in written["stages"]]  # The key is newer.
        assert written.items() <= read.items()
    assert [row.verdict for row in summarise_calibrations(calibrations)] == ["pass"]
    baselines = [load_run(file) for file in stored.folder.rglob("baseline.npz")]
    assert [(run.execution, len(run.losses)) for run in baselines] == [("graph", 8)] * 2


@pytest.mark.slow
@tensorflow_only
def test_a_new_seed_joins_the_stored_ones(command, stored):
    assert command(*SWEEP, "seed=2").status == 0
    assert command(*FAULT, "seed=1").status == 3
    assert command("task=compare").status == 3
    assert sorted(rows(stored)) == [("float32", [0, 1, 2]), ("mixed_bfloat16", [0, 1, 2]), ("mixed_float16", [0, 1])]


@pytest.mark.parametrize("stored", ["50e84e9"], indirect=True)
def test_a_saved_sparse_network_predicts_what_it_did(stored):
    inputs = dict(np.load(stored.folder / "spconv.npz"))
    expected = inputs.pop("expected")
    np.testing.assert_allclose(keras.saving.load_model(stored.folder / "spconv.keras")(inputs), expected, atol=1e-5)
