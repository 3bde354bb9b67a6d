import numpy as np
import pytest

from mpexp.checks import LossCurve
from mpexp.engine.observers.losses import Trials, compare_losses, needs_repeats
from tests.checks.evidence import LOSSES, evidence, metrics, run


def trials(baseline, candidate):
    return Trials(tuple(map(metrics, baseline)), tuple(map(metrics, candidate)))


def judged(trials, baseline):
    return LossCurve()(evidence(*compare_losses(trials, baseline), baseline=baseline))[0].status


def status(baseline, candidate, losses=LOSSES):
    return judged(trials(baseline, candidate), run(metrics=metrics(baseline[0]), losses=losses))


def is_undecided(baseline, candidate):
    so_far = trials(baseline, candidate)
    return needs_repeats(so_far, compare_losses(so_far, run()), 0.25)


@pytest.mark.parametrize(
    ("baseline", "candidate", "expected"),
    [
        ([0.6], [0.68], "pass"),
        ([0.6], [np.nan], "fail"),
        ([0.6, 0.61, 0.59, 0.6], [0.9, 0.9, 0.88, 0.91], "fail"),
        ([0.6, 0.61, 0.59, 0.6], [0.9, 0.6, 0.62, 0.61], "pass"),
        ([0.6, 0.61, 0.59, 0.6], [0.9, 0.6, np.inf, 0.61], "fail"),
        ([0.6, 1.2, 0.5, 0.6], [0.9, 0.9, 0.55, 1.0], "warn"),
        ([1e-5], [4e-5], "pass"),
    ],
)
def test_harm_is_told_from_noise(baseline, candidate, expected):
    assert status(baseline, candidate) == expected


def test_a_loss_that_crosses_zero_is_judged_by_its_fall():
    falling = np.linspace(2, -0.1, len(LOSSES))
    assert status([0.001], [0.02], falling) == "pass"
    assert status([-0.1], [0.5], falling) == "fail"


@pytest.mark.parametrize("loss", ["inference_loss", "rescored_loss"])
def test_a_model_that_only_seems_to_train_well_fails(loss):
    assert judged(Trials((metrics(),), (metrics(**{loss: 3.0}),)), run()) == "fail"


def test_inference_is_not_judged_while_float32s_own_is_unusable():
    exact, found = (metrics(inference_loss=loss) for loss in (40.0, 400.0))
    assert judged(Trials((exact,), (found,)), run(metrics=exact)) == "pass"


def test_noise_as_large_as_the_margin_seldom_fails():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(300):
        baseline, candidate = (list(0.3 * np.exp(rng.normal(0, 0.25, 1))) for _ in range(2))
        while is_undecided(baseline, candidate):
            for side in (baseline, candidate):
                side.extend(0.3 * np.exp(rng.normal(0, 0.25, 3)))
        alarms += status(baseline, candidate) == "fail"
    assert alarms / 300 < 0.05
