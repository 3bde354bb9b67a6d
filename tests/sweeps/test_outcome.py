import json
import math
from dataclasses import replace

import numpy as np
import pytest

from mpexp.evidence import CURVE_POINTS, Evidence, LayerDtypes
from mpexp.report import Culprit, Repair
from mpexp.reports.traces import StageFigures
from mpexp.settings import Policy
from mpexp.sweeps.outcome import Outcome
from tests.checks import evidence
from tests.sweeps.samples import outcome


def run(losses):
    steps = np.arange(len(losses))
    scaling = {"loss_scales": np.where(steps == 7, 2, 8), "skipped": steps % 100 == 0}
    return evidence.run(losses=np.asarray(losses), gradient_norms=np.ones((len(losses), 2)), **scaling)


def curves(baseline, candidate):
    return outcome().with_evidence(Evidence(Policy(), run(baseline), candidate and run(candidate))).curves


def test_an_outcome_survives_json():
    original = outcome(
        report={"culprits": (Culprit("a", "overflow", "Big.", "net.py:3"),), "repair": Repair(("a",), True, 0.5)},
        stages=(StageFigures("a 🙂", math.inf, None, 0.5, 7e4, 1e-9, 0.1),),
        dtypes=(LayerDtypes("a", "Dense", "float16", None, None),),
    )
    assert Outcome.from_json(original.to_json()) == original


def test_a_non_finite_loss_stays_non_finite_in_strict_json():
    text = outcome(ratio=math.inf).to_json()
    json.loads(text, parse_constant=pytest.fail)
    assert math.isnan(Outcome.from_json(text).report.metrics["candidate"]["val_rescored_loss"])


def test_another_schema_version_is_refused():
    with pytest.raises(ValueError, match="schema_version is 99"):
        Outcome.from_json(json.dumps({**json.loads(outcome().to_json()), "schema_version": 99}))


def test_long_curves_shrink_without_hiding_a_single_bad_step():
    losses = [1.0] * 10_000
    result = curves(losses, [*losses[:5000], math.nan, *losses[5001:]])
    assert len(result.steps) <= CURVE_POINTS
    assert np.isnan(result.candidate).sum() == 1
    assert (min(result.loss_scale), result.skipped[-1]) == (2, 100)


@pytest.mark.parametrize(("candidate", "missing"), [([3.0], 2), (None, 3)])
def test_a_candidate_that_stopped_early_is_padded(candidate, missing):
    assert np.isnan(curves([3.0, 2.0, 1.0], candidate).candidate).sum() == missing


def test_a_stages_error_is_its_worst_and_nan_is_worst_of_all():
    stage = StageFigures("a", 1.0, 5.0, None, 1, 1, 0)
    assert (stage.error, replace(stage, state_error=math.nan).error) == (5, math.inf)
