from dataclasses import replace

import numpy as np
import pytest

from mpexp import checks
from mpexp.errors import MpexpError
from mpexp.evidence import Crash, Evidence, LayerDtypes, Work
from mpexp.observations import Doubt, Quantity, Snapshot, Weights
from mpexp.settings import Policy
from tests.checks.evidence import LOSSES, STEPS, evidence, metrics, modes, run, scaled, seen

NAN = np.full(STEPS, np.nan)
WORSE = seen(Quantity.FINAL_LOSS, 1.5, reference=0.6, candidate=1.5)
DEAD = np.tile([0.0, 1.0], (STEPS, 1))
KERNEL = seen(Quantity.KERNEL, 0.12, "pool")
ROW = Snapshot(Weights.TRAINED, training=False, batch=3, row=1)
STALL = seen(Quantity.WEIGHT_UPDATE, 0.9, origin="hidden")


def findings(found, suite=checks.STANDARD):
    return {finding.check: finding for check in suite for finding in check(found)}


@pytest.mark.parametrize("suite", [checks.STANDARD, checks.SMOKE])
def test_healthy_evidence_passes_every_check(suite):
    others = {name: f.status for name, f in findings(evidence(), suite).items() if f.status != "pass"}
    assert others == {"first_epoch_mixed_bfloat16": "skip"}


def test_there_are_seven_smoke_checks():
    assert len(findings(evidence(), checks.SMOKE)) == 7


@pytest.mark.parametrize(
    ("check", "status", "where", "planted"),
    [
        ("dtypes", "fail", None, evidence(dtypes=(LayerDtypes("a", "Dense", "float32", "float32", "float32"),))),
        ("dtypes", "fail", None, evidence(dtypes=(LayerDtypes("unused", "Dense", "float16", None, None),))),
        ("layer_error", "fail", "norm", evidence(seen(Quantity.OUTPUT, np.inf, "norm"))),
        ("finite_loss", "fail", None, evidence(candidate=run(losses=np.r_[LOSSES[:-1], np.inf]))),
        ("finite_loss", "fail", None, evidence(candidate=run(metrics=metrics(inference_loss=np.nan)))),
        ("finite_loss", "fail", None, evidence(seen(Quantity.FINITE_WEIGHT, np.inf))),
        ("loss_curve", "fail", None, evidence(WORSE)),
        ("loss_curve", "warn", None, evidence(replace(WORSE, doubt=Doubt.NOISY_RUNS))),
        ("skipped_steps", "fail", "optimizer", evidence(candidate=scaled(range(0, STEPS, 2)))),
        ("skipped_steps", "warn", "optimizer", evidence(candidate=scaled(range(17)))),
        ("skipped_steps", "pass", "optimizer", evidence(candidate=scaled(range(4)))),
        ("gradient_scale", "fail", "optimizer", evidence(seen(Quantity.GRADIENT_SIZE, 2.0**15))),
        ("gradient_underflow", "fail", "hidden", evidence(seen(Quantity.LOST_GRADIENT, 0.9), candidate=run())),
        ("gradient_underflow", "fail", "hidden", evidence(seen(Quantity.LOST_GRADIENT, 0.2), WORSE)),
        ("gradient_underflow", "warn", "hidden", evidence(seen(Quantity.LOST_GRADIENT, 0.2))),
        ("stalled_updates", "fail", "hidden", evidence(seen(Quantity.LOST_UPDATE, 1.0), WORSE)),
        ("stalled_updates", "warn", "hidden", evidence(seen(Quantity.LOST_UPDATE, 1.0))),
        ("execution_modes", "fail", None, evidence(*modes(xla=0.6, graph="TypeError", eager=0.6))),
        ("execution_modes", "fail", None, evidence(*modes(xla=0.6, graph=0.6, eager=np.inf))),
        ("execution_modes", "warn", None, evidence(*modes(xla=0.6, graph=0.6, eager=0.63))),
        ("device_kernels", "warn", "pool", evidence(KERNEL, baseline=run(execution="graph"))),
        ("device_kernels", "pass", "pool", evidence(KERNEL)),
        ("policy_reach", "warn", "head", evidence(work=Work(100, 49, {"head": 51}))),
        ("predictions", "fail", None, evidence(seen(Quantity.PREDICTION, 0.2, floor=0.01))),
        ("predictions", "pass", None, evidence(seen(Quantity.PREDICTION, 0.2, floor=0.1))),
        ("predictions", "warn", None, evidence(seen(Quantity.PREDICTION, 0.7, floor=0.5))),
        ("predictions", "pass", None, evidence(seen(Quantity.PREDICTION, 0.7, matters=False))),
        ("predictions", "fail", None, evidence(seen(Quantity.ROW, 0.6, snapshot=ROW))),
        ("predictions", "warn", None, evidence(seen(Quantity.ROW, 0.3, snapshot=ROW))),
        ("predictions", "warn", None, evidence(seen(Quantity.ROW, 0.6, snapshot=ROW, doubt=Doubt.SENSITIVE_ROW))),
        ("metrics", "fail", "metric/auc", evidence(seen(Quantity.METRIC, 0.11))),
        ("metrics", "pass", "metric/auc", evidence(seen(Quantity.METRIC, 0.11, unstable=True))),
        ("step_scaling", "fail", "train_step", evidence(seen(Quantity.SCALING, 0.05, floor=0.0))),
        ("step_scaling", "pass", "train_step", evidence(seen(Quantity.SCALING, 0.3, floor=0.3))),
        ("step_scaling", "fail", "train_step", evidence(seen(Quantity.SKIP, 1.0))),
        ("step_error", "fail", "train_step", evidence(seen(Quantity.STEP_LOSS, 0.05))),
        ("step_error", "warn", "train_step", evidence(seen(Quantity.STEP_LOSS, 0.05, doubt=Doubt.VALUE_ALONE))),
        ("step_error", "warn", "train_step", evidence(seen(Quantity.UPDATE, 0.2))),
        ("step_error", "fail", "train_step", evidence(seen(Quantity.UPDATE, 0.9, floor=0.1))),
        ("step_error", "warn", "optimizer", evidence(seen(Quantity.UPDATE_SIZE, 3.0), own_step=False)),
        ("state_drift", "warn", "hidden", evidence(STALL)),
        ("state_drift", "fail", "hidden", evidence(STALL, seen(Quantity.DRIFT, 0.9, floor=0.01))),
        ("state_drift", "warn", "hidden", evidence(STALL, seen(Quantity.DRIFT, 0.9, floor=0.5))),
        ("state_drift", "fail", "hidden", evidence(STALL, seen(Quantity.DRIFT, 0.9, floor=0.5), WORSE)),
        ("state_drift", "pass", None, evidence(seen(Quantity.DRIFT, 0.9, floor=0.01))),
        ("state_drift", "fail", "train_step", evidence(seen(Quantity.DRIFT, np.inf, origin="train_step"))),
        ("head_dtype", "pass", "head", evidence(heads={"head": "float16"})),
        ("baseline_learns", "warn", None, evidence(baseline=run(losses=np.ones(STEPS)))),
        ("first_epoch_float32", "fail", None, evidence(baseline=run(losses=NAN))),
        ("first_epoch_mixed_float16", "fail", None, evidence(candidate=run(losses=NAN))),
        ("first_epoch_mixed_bfloat16", "fail", None, evidence(candidate=run(losses=NAN), policy="mixed_bfloat16")),
        ("live_kernels", "fail", "hidden", evidence(candidate=run(gradient_norms=DEAD))),
        ("finite_forward", "fail", None, evidence(non_finite_outputs=0.01, spoils_first_outputs=True)),
        ("loss_ratio", "fail", None, evidence(candidate=run(losses=NAN))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_fault_is_found(check, status, where, planted):
    finding = findings(planted)[check]
    assert (finding.status, finding.where) == (status, where)


@pytest.mark.parametrize(
    ("check", "planted"),
    [
        ("head_dtype", evidence(heads={"head": "float16"}, probabilities=("head",))),
        ("finite_forward", evidence(non_finite_outputs=0.01)),
        ("live_kernels", evidence(candidate=run(gradient_norms=DEAD), baseline=run(gradient_norms=DEAD))),
        ("loss_ratio", evidence(candidate=run(losses=6 * LOSSES))),
    ],
)
def test_smoke_enforces_what_standard_only_warns_of(check, planted):
    assert findings(planted)[check].status == "warn"
    assert findings(planted, checks.SMOKE)[check].status == "fail"


def test_the_mode_that_differs_is_named():
    found = findings(evidence(*modes(xla=1.9, graph=0.6, eager=0.6)))["execution_modes"]
    assert "In xla mode" in found.message


def test_after_a_crash_nothing_that_needs_the_candidate_passes():
    crashed = Evidence(Policy(), run(), None, crash=Crash("hidden", "while building", "TypeError"))
    passed = {name for name, finding in findings(crashed).items() if finding.status != "skip"}
    assert passed == {"baseline_learns", "first_epoch_float32"}


def test_the_yaml_files_hold_the_defaults_of_the_classes():
    assert [type(check)() for check in checks.STANDARD] == list(checks.STANDARD)


@pytest.mark.parametrize("margin", [-1, float("nan"), "wide"])
def test_a_bad_limit_is_refused(margin):
    with pytest.raises(MpexpError, match=r"checks\.loss_curve\.margin"):
        checks.LossCurve(margin)


def test_a_gradient_that_is_lost_everywhere_is_placed_where_the_backward_pass_first_loses_it():
    shares = {"first": 1.0, "second": 0.99, "head": 0.01}
    lost = [seen(Quantity.LOST_GRADIENT, share, where) for where, share in shares.items()]
    assert findings(evidence(*lost))["gradient_underflow"].where == "second"
