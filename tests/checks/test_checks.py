from dataclasses import replace

import numpy as np
import pytest

from mpexp import checks
from mpexp.errors import MpexpError
from mpexp.evidence import Gap, LayerDtypes, MetricGap, ScalerTrial, Work
from tests.checks.evidence import LOSSES, STEPS, evidence, metrics, predicted, replay, run, scaled, short_run

NAN = np.full(STEPS, np.nan)
WORSE = {"metrics": metrics(1.5)}
HALF_WEIGHTS = {"hidden/kernel": "bfloat16", "head/kernel": "float32"}
DEAD = np.tile([0.0, 1.0], (STEPS, 1))
KERNEL = replay("pool", kernel_error=255.0)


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
        ("layer_error", "fail", "norm", evidence(replay(), replay("norm", output_error=np.inf))),
        ("finite_loss", "fail", None, evidence(candidate=run(losses=np.r_[LOSSES[:-1], np.inf]))),
        ("finite_loss", "fail", None, evidence(candidate=run(metrics=metrics(inference_loss=np.nan)))),
        ("loss_curve", "fail", None, evidence(candidate=run(**WORSE))),
        ("skipped_steps", "fail", "optimizer", evidence(candidate=scaled(range(0, STEPS, 2)))),
        ("skipped_steps", "warn", "optimizer", evidence(candidate=scaled(range(17)))),
        ("skipped_steps", "pass", "optimizer", evidence(candidate=scaled(range(4)))),
        ("gradient_scale", "fail", "optimizer", evidence(candidate=scaled(gradient_norms=DEAD / 2**15))),
        ("gradient_scale", "fail", "optimizer", evidence(candidate=scaled(gradient_norms=DEAD * 2**15))),
        ("gradient_underflow", "fail", "hidden", evidence(replay(lost_gradient=0.9), candidate=run())),
        ("gradient_underflow", "fail", "hidden", evidence(replay(lost_gradient=0.2), candidate=run(**WORSE))),
        ("gradient_underflow", "warn", "hidden", evidence(replay(lost_gradient=0.2))),
        ("stalled_updates", "fail", "hidden", evidence(candidate=run(**WORSE), weight_dtypes=HALF_WEIGHTS)),
        ("stalled_updates", "warn", "hidden", evidence(weight_dtypes=HALF_WEIGHTS)),
        ("execution_modes", "fail", None, evidence(modes={"xla": 0.6, "graph": "TypeError", "eager": 0.6})),
        ("execution_modes", "fail", None, evidence(modes={"xla": 0.6, "graph": 0.6, "eager": np.nan})),
        ("execution_modes", "warn", None, evidence(modes={"xla": 0.6, "graph": 0.6, "eager": 0.63})),
        ("device_kernels", "warn", "pool", evidence(KERNEL, candidate=run(execution="graph"))),
        ("device_kernels", "pass", "pool", evidence(KERNEL)),
        ("policy_reach", "warn", "head", evidence(work=Work(100, 49, {"head": 51}))),
        ("predictions", "fail", None, evidence(predictions=predicted(typical=Gap(0.2, 0.01)))),
        ("predictions", "pass", None, evidence(predictions=predicted(typical=Gap(0.2, 0.1)))),
        ("predictions", "warn", None, evidence(predictions=predicted(typical=Gap(0.7, 0.5)))),
        ("predictions", "pass", None, evidence(predictions=predicted(typical=Gap(0.7), informative=False))),
        ("predictions", "fail", None, evidence(predictions=predicted(worst_error=0.6, worst_row=(3, 1)))),
        ("predictions", "warn", None, evidence(predictions=predicted(worst_error=0.3, worst_row=(3, 1)))),
        ("metrics", "fail", "metric/auc", evidence(metrics=(MetricGap("auc", 0.9, 0.8, Gap(0.11, 0.01)),))),
        ("metrics", "pass", "metric/auc", evidence(metrics=(MetricGap("auc", 0.9, 0.8, Gap(0.11, 0.1)),))),
        ("step_scaling", "fail", "train_step", evidence(scaler_trial=ScalerTrial(Gap(0.05), Gap(0.0), True))),
        ("step_scaling", "pass", "train_step", evidence(scaler_trial=ScalerTrial(Gap(0.3, 0.3), Gap(0.0), True))),
        ("step_scaling", "fail", "train_step", evidence(scaler_trial=ScalerTrial(Gap(0.0), Gap(1.0, 0.5), True))),
        ("step_error", "fail", "train_step", evidence(short_runs=short_run(loss=Gap(0.05)))),
        ("step_error", "warn", "train_step", evidence(short_runs=short_run(gradient=Gap(0.2)))),
        ("step_error", "fail", "train_step", evidence(short_runs=short_run(update=Gap(0.9, 0.1)))),
        ("baseline_learns", "warn", None, evidence(baseline=run(losses=np.ones(STEPS)))),
        ("first_epoch_float32", "fail", None, evidence(baseline=run(losses=NAN))),
        ("first_epoch_mixed_float16", "fail", None, evidence(candidate=run(losses=NAN))),
        ("first_epoch_mixed_bfloat16", "fail", None, evidence(candidate=run(losses=NAN), policy="mixed_bfloat16")),
        ("live_kernels", "fail", "hidden", evidence(candidate=run(gradient_norms=DEAD))),
        ("finite_forward", "fail", None, evidence(non_finite_outputs=0.01, predictions=())),
        ("finite_forward", "warn", None, evidence(non_finite_outputs=0.01)),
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
        ("head_dtype", evidence(heads={"head": "float16"})),
        ("live_kernels", evidence(candidate=run(gradient_norms=DEAD), baseline=run(gradient_norms=DEAD))),
        ("loss_ratio", evidence(candidate=run(losses=6 * LOSSES))),
    ],
)
def test_smoke_enforces_what_standard_only_warns_of(check, planted):
    assert findings(planted)[check].status == "warn"
    assert findings(planted, checks.SMOKE)[check].status == "fail"


def test_the_mode_that_differs_is_named():
    found = findings(evidence(modes={"xla": 1.9, "graph": 0.6, "eager": 0.6}))["execution_modes"]
    assert "In xla mode" in found.message


def test_after_a_crash_nothing_that_needs_the_candidate_passes():
    crashed = replace(evidence(dtypes=(), heads={}, modes={}, trials=(), measurements=()), candidate=None)
    crashed = replace(crashed, predictions=(), metrics=(), short_runs=(), scaler_trial=None, work=None)
    passed = {name for name, f in findings(replace(crashed, non_finite_outputs=None)).items() if f.status != "skip"}
    assert passed == {"baseline_learns", "first_epoch_float32"}


def test_the_yaml_files_hold_the_defaults_of_the_classes():
    assert [type(check)() for check in checks.STANDARD] == list(checks.STANDARD)


@pytest.mark.parametrize("margin", [-1, float("nan"), "wide"])
def test_a_bad_limit_is_refused(margin):
    with pytest.raises(MpexpError, match=r"checks\.loss_curve\.margin"):
        checks.LossCurve(margin)


@pytest.mark.parametrize(
    ("in_the_row", "status"), [({}, "warn"), ({"output_error": 40.0}, "fail"), ({"probe": "elsewhere"}, "fail")]
)
def test_a_sensitive_row_is_excused_only_if_its_replay_is_within_rounding(in_the_row, status):
    found = predicted(worst_error=0.6, worst_row=(3, 1), steep=True)
    seen = evidence(replay(**{"probe": "in row 1 of batch 3", **in_the_row}), predictions=found)
    assert checks.Predictions()(seen)[0].status == status
