import json
import math

import numpy as np
import pytest

from mpexp.evidence import Evidence
from mpexp.reports.gradients import gradient_figures
from mpexp.settings import Policy
from mpexp.sweeps.outcome import Outcome
from tests.checks.evidence import run
from tests.sweeps.samples import outcome

WEIGHTS = ("trunk/a/kernel", "trunk/a/bias", "head/kernel")


def trained(norms, skips=()):
    steps = np.arange(len(norms))
    scaling = {"loss_scales": np.ones(len(steps)), "skipped": np.isin(steps, skips)}
    return run(losses=steps * 1.0, weight_names=WEIGHTS, gradient_norms=np.array(norms, float), **scaling)


def test_steps_without_a_finite_norm_are_counted_and_enter_no_mean_on_either_side_of_a_ratio():
    baseline = trained([[300, 400, 1200], [3, 4, 12], [3, 4, 12], [3, 4, 12], [3, 4, 12]])
    candidate = trained([[math.inf, 1, 1], [12, 16, 15], [math.nan, 1, 1]], skips=[0])
    figures = gradient_figures(baseline, candidate, np.array([0, 2, 4]))
    np.testing.assert_equal((figures.baseline, figures.candidate), ([656.5, 13, 13], [25, math.nan, math.nan]))
    assert (figures.skipped, figures.broken) == ([1, 0, 0], [0, 1, 0])
    assert list(figures.ratios.items()) == [("trunk/a", 4), ("head", 1.25)]


def test_a_candidate_that_crashed_leaves_float32s_norms():
    figures = gradient_figures(trained([[3, 4, 12]]), None, np.array([0]))
    assert (figures.baseline, figures.broken, figures.ratios) == ([13], [0], {})
    assert np.isnan(figures.candidate).all()


def test_a_gradient_on_one_side_only_survives_strict_json():
    original = outcome().with_evidence(Evidence(Policy(), trained([[0, 0, 1]]), trained([[1, 0, 0]])))
    json.loads(original.to_json(), parse_constant=pytest.fail)
    assert Outcome.from_json(original.to_json()) == original
    assert original.gradients.ratios == {"trunk/a": math.inf, "head": 0}
