import json
import math
import time

import pytest

from mpexp.sweeps.summary import CPU_TIMINGS, summarise
from tests.sweeps.samples import outcome


def only(outcomes):
    (comparison,) = summarise(outcomes, 0.05).comparisons
    return comparison


def labels(outcomes):
    return [comparison.overrides for comparison in summarise(outcomes, 0.05).comparisons]


def seeds(*ratios, **options):
    return [outcome(seed, ratio, **options) for seed, ratio in enumerate(ratios)]


@pytest.mark.parametrize(
    ("ratios", "verdict", "status", "strict_status"),
    [
        ((1.0, 1.01, 0.99), "pass", 0, 0),
        ((1.0, 1.1, 0.98), "inconclusive", 0, 3),
        ((1.0,), "inconclusive", 0, 3),
        ((1.2, 1.21, 1.22), "fail", 3, 3),
        ((1.0, 1.0, math.nan), "fail", 3, 3),
    ],
)
def test_verdict_and_exit_status(ratios, verdict, status, strict_status):
    summary = summarise(seeds(*ratios), 0.05)
    assert (summary.verdict, summary.exit_status(False), summary.exit_status(True)) == (verdict, status, strict_status)


def test_the_margin_decides():
    assert summarise(seeds(1.2, 1.21, 1.22), 0.3).verdict == "pass"


def test_one_failed_audit_fails_a_policy_whose_losses_agree():
    comparison = only([*seeds(1, 1, 1), outcome(3, verdict="fail")])
    assert (comparison.verdict, comparison.failed_checks) == ("fail", {"layer_error": [3]})


def test_an_error_outranks_a_failure():
    summary = summarise([outcome(0, verdict="fail"), outcome(0, policy="bfloat16", verdict="error")], 0.05)
    assert summary.exit_status(False) == 1
    assert summary.policies == {"mixed_float16": "fail", "bfloat16": "error"}


def test_a_job_that_never_learnt_its_conditions_still_counts_against_its_policy():
    assert only([*seeds(1, 1, 1), outcome(3, verdict="error", conditions={})]).verdict == "error"


def test_passing_audits_without_a_loss_are_no_pass():
    assert only([outcome(seed, report={"metrics": {}}) for seed in range(3)]).verdict == "inconclusive"


def test_the_training_loss_serves_without_validation_data():
    metrics = {"baseline": {"rescored_loss": 1.0}, "candidate": {"rescored_loss": 2.0}}
    comparison = only([outcome(seed, report={"metrics": metrics}) for seed in range(2)])
    assert (comparison.loss_metric, comparison.loss_ratio) == ("rescored_loss", pytest.approx(2))


def test_repeating_a_seed_adds_no_evidence():
    comparison = only([outcome(0), outcome(0), outcome(0)])
    assert (comparison.seeds, comparison.verdict) == ((0,), "inconclusive")


@pytest.mark.parametrize(("earlier", "verdict"), [("error", "pass"), ("fail", "fail")])
def test_a_rerun_replaces_an_error_but_not_a_failure(earlier, verdict):
    assert only([outcome(0, verdict=earlier, finished=0), *seeds(1, 1, 1)]).verdict == verdict


def test_each_combination_is_judged_alone_and_a_policy_gets_its_worst():
    summary = summarise([*seeds(1, 1), *seeds(2, 2, settings={"train.epochs": "2"})], 0.05)
    assert {one.overrides: one.verdict for one in summary.comparisons} == {
        ("train.epochs=8",): "pass",
        ("train.epochs=2",): "fail",
    }
    assert summary.policies == {"mixed_float16": "fail"}


def test_a_choice_is_named_without_the_values_that_follow_from_it():
    cnn = {"model": "cnn", "dataset": "images", "model.filters": "[16]"}
    outcomes = [outcome(settings={"dataset": "vectors"}), outcome(settings=cnn)]
    assert labels(outcomes) == [("model=cnn",), ("model=mlp",)]


@pytest.mark.parametrize(("key", "value"), [("files", "1"), ("device", "gpu")])
def test_other_files_or_another_kind_of_device_are_not_pooled(key, value):
    other = outcome(1, conditions={"device": "cpu", "files": "0", key: value})
    found = labels([outcome(0), other])
    assert len(found) == 2
    date = time.strftime(" (%Y-%m-%d %H:%M)", time.localtime(other.finished)) if key == "files" else ""
    assert (f"{key}={value}{date}",) in found


def test_validation_time_and_memory():
    outcomes = seeds(1, 1)
    for one in outcomes:
        one.report.metrics["baseline"]["peak_memory_bytes"] = 200.0
        one.report.metrics["candidate"]["peak_memory_bytes"] = 120.0
    comparison = only(outcomes)
    assert comparison.validation_change["val_accuracy"] == pytest.approx(-0.02)
    assert comparison.step_time_ratio == pytest.approx(1.5)
    assert comparison.peak_memory_bytes == {"baseline": 200, "candidate": 120}


def test_only_cpu_timings_come_with_a_caution():
    assert CPU_TIMINGS in summarise(seeds(1, 1), 0.05).notes
    assert not summarise(seeds(1, 1, conditions={"device": "gpu"}), 0.05).notes


def test_the_file_is_strict_json():
    content = json.loads(json.dumps(summarise(seeds(1, math.inf), 0.05).to_dict(), allow_nan=False))
    expected = {"policy": "mixed_float16", "overrides": [], "verdict": "fail", "seeds": [0, 1], "loss_ratio": None}
    assert expected.items() <= content["comparisons"][0].items()
    assert content["policies"] == {"mixed_float16": {"verdict": "fail"}}
