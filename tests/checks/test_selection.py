"""Choosing checks, and the one loss margin."""

from dataclasses import replace
from functools import partial

import pytest

import mpexp
from mpexp import checks
from mpexp.auditing.attempts import Rules
from mpexp.checks.check import apply_checks, select
from mpexp.observations import Quantity
from mpexp.report import Finding
from tests.app.test_configuration import request
from tests.checks.evidence import evidence, modes, seen
from tests.checks.test_checks import findings
from tests.small import data, stack, statuses


@pytest.mark.parametrize(
    "names", [["standard"], ["smoke"], ["smoke", "layer_error"], ["standard", "smoke"], ["smoke", "standard"]], ids=str
)
def test_python_chooses_what_the_command_line_does(names):
    assert select(names) == request(f"checks=[{','.join(names)}]").checks


def test_a_list_of_names_audits():
    report = mpexp.audit(stack, data(), epochs=1, checks=["smoke", "layer_error"])
    assert (report.passed, len(report.findings), statuses(report)["layer_error"]) == (True, 8, "pass")


def test_a_tuned_check_takes_the_place_of_the_named_one():
    tuned = checks.LossCurve(0.1)
    assert set(select(["standard", tuned])) ^ set(checks.STANDARD) == {tuned, checks.LossCurve()}


@pytest.mark.parametrize(
    ("chosen", "words"),
    [
        (["smoke", "layer_eror"], "'layer_eror' is not valid. Choose from: .*layer_error"),
        ([checks.LayerError], r"Give an instance of it: LayerError\(\)"),
        ([3], "checks holds 3"),
        ([partial(lambda evidence: [], mots=1)], "mots=1"),
        ([lambda evidence, limit: []], "missing a required argument: 'limit'"),
    ],
)
def test_a_bad_choice_is_refused_before_anything_is_built(chosen, words):
    with pytest.raises(mpexp.MpexpError, match=words):
        mpexp.audit(partial(pytest.fail, "built"), data(), checks=chosen)


@pytest.mark.parametrize("result", [None, True, ["fail"], [Finding("mine", "failed", "Misspelt.")]], ids=repr)
def test_a_result_that_is_no_finding_cannot_pass(result):
    def mine(evidence):
        return result

    with pytest.raises(mpexp.MpexpError, match="The check mine returned"):
        apply_checks([mine], evidence())


def test_a_users_check_reads_every_observation_and_declares_nothing():
    def mine(evidence):
        return [Finding(str(quantity), "pass", "Seen.") for quantity in {one.quantity for one in evidence.observations}]

    report = mpexp.audit(stack, data(), epochs=2, checks=[mine], execution="graph")
    assert {"output", "gradient", "prediction", "metric", "final loss"} <= set(statuses(report))


@pytest.mark.parametrize("name", ["gradient_underflow", "stalled_updates", "execution_modes"])
def test_one_margin_tunes_every_check_and_each_released_key_still_works(name):
    fifth_worse = evidence(
        seen(Quantity.LOST_GRADIENT, 0.2),
        seen(Quantity.FINAL_LOSS, 0.2),
        seen(Quantity.LOST_UPDATE, 1.0),
        *modes(xla=0.6, graph=0.6, eager=0.72),
    )

    def status(*overrides):
        chosen = request(*overrides).checks
        return findings(replace(fifth_worse, loss_margin=Rules(chosen).loss_margin), chosen)[name].status

    assert status() == status("~checks.loss_curve") == "warn"
    assert status("checks.loss_curve.margin=0.1") == status(f"checks.{name}.margin=0.1") == "fail"
    assert status("checks.loss_curve.margin=0.1", f"checks.{name}.margin=0.25") == "warn"


def test_the_audit_hands_the_margin_to_its_checks():
    assert mpexp.audit(stack, data(), epochs=1, checks=[checks.LossCurve(0.4)]).evidence.loss_margin == 0.4
