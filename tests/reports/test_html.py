import math
from dataclasses import replace
from pathlib import Path

import pytest

from mpexp.report import Culprit
from mpexp.reports.summaries.drawings import MOST_DRAWN
from mpexp.reports.traces import Curves, StageFigures
from mpexp.sweeps.calibrations import summarise_calibrations
from mpexp.sweeps.summary import summarise
from tests.reports.browser import chromium
from tests.reports.outputs import calibrations_html, report_html, summary_html
from tests.reports.samples import NAMES, deep, failed_at, with_gradients
from tests.sweeps.samples import outcome

CLIPPED_TEXT = """() => [...document.querySelectorAll("svg text")].filter(text => {
    const own = text.getBoundingClientRect(), chart = text.ownerSVGElement.getBoundingClientRect();
    return own.left < chart.left - 1 || own.right > chart.right + 1 || own.height < 9;
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page 600 pixels wide, and holds it to needing nothing but itself."""
    page, requests = browser.new_page(viewport={"width": 600, "height": 900}, offline=True), []
    page.on("request", lambda request: requests.append(request.url))

    def show(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert requests == [(tmp_path / "page.html").as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= 600
        assert page.evaluate(CLIPPED_TEXT) == []
        return page

    yield show
    page.close()


def test_an_audits_page_leads_with_the_verdict_and_draws_the_evidence(show):
    page = show(report_html(failed_at(["input", "trunk/norm", "head"])))
    assert page.inner_text("body").startswith("FAIL mlp mixed_float16 seed=0\n\nApply the repair")
    assert page.locator("svg").count() == 4
    assert page.locator("h3").all_inner_texts() == [
        "Training loss",
        "Loss scale",
        "Error by layer",
        "Range of values against the format's limits",
        "Dtypes",
    ]


def test_gradients_are_drawn_with_the_steps_that_have_none(show):
    names, factors = [f"layer_{index}" for index in range(30)], [1.0] * 27 + [3, 0.01, 0]
    page = show(report_html(with_gradients(outcome(), names, factors, skips=[0, 1, 3], breaks=[39])))
    norms = page.locator("section", has_text="Gradient norm")
    assert "3 skipped by the loss scaler, 1 applied" in norms.inner_text()
    legend = {"float32", "mixed_float16", "skipped", "not finite, yet applied"}
    assert legend <= set(norms.locator("svg text").all_text_contents())
    named = page.locator("details", has_text="differ most").locator("td", has_text="layer_").all_inner_texts()
    assert (named[:3], len(named)) == (["layer_29", "layer_28", "layer_27"], 12)


def test_a_training_with_no_finite_gradient_says_so():
    page = report_html(with_gradients(outcome(), ["a"], [1.0], skips=range(40)))
    assert "40 skipped by the loss scaler" in page


def test_a_sweep_draws_the_gradients_of_the_seeds_that_have_them(show):
    outcomes = [outcome(0), *(with_gradients(outcome(seed), NAMES, [1.0] * 6 + [seed], [seed]) for seed in (1, 2))]
    page = show(summary_html(summarise(outcomes, 0.05)))
    assert "2 skipped by the loss scaler" in page.inner_text("body")
    assert page.locator("script, img").count() == 0


def test_a_seed_that_stopped_early_neither_cuts_the_others_short_nor_counts_as_broken():
    whole = outcome(1)
    short = outcome(curves=Curves(**{name: values[:5] for name, values in vars(whole.curves).items()}))
    page = summary_html(summarise([short, whole], 0.05))
    assert ">35</text>" in page and "no finite loss" not in page


def test_a_calibration_sweeps_page_has_its_tolerances_bugs_and_errors(show):
    def calibrated(operator, seed, rtol):
        figures = {"tolerance": {"rtol": rtol, "atol": 0.0}, "flake_rate_bound": 0.001, "mutants": {"sign": 1 / seed}}
        return outcome(seed, settings={"operator": operator}, calibration=figures)

    outcomes = [calibrated(name, seed, seed * 1e-3) for name in NAMES for seed in (1, 2)]
    outcomes += [calibrated("exact", 1, 0.0), outcome(verdict="error", settings={"operator": "broken"})]
    page = show(calibrations_html(summarise_calibrations(outcomes)))
    assert page.inner_text("h1") == "ERROR 8 of 9 calibrations passed"
    assert "It broke." in page.inner_text(".card")
    assert page.locator("td", has_text="0.002").count() == page.locator("td.warn", has_text="50%").count() == 7
    assert (page.locator("svg").count(), page.locator("script, img").count()) == (1, 0)
    assert "<svg" not in calibrations_html(summarise_calibrations(outcomes[-2:]))


def test_300_layers_fit_in_short_charts_that_name_the_worst(show):
    page = show(report_html(deep()))
    assert max(chart.bounding_box()["height"] for chart in page.locator("svg").all()) < 400
    assert page.locator("svg text", has_text="conv_150").count() == 2
    assert page.locator("td", has_text="conv_299").count() >= 2
    assert page.locator("details", has_text="2 more failed or warned").locator("td.fail").count() == 2


def test_an_error_over_the_limit_in_a_passed_audit_is_explained():
    stages = (StageFigures("relu", 0.5, 90.0, None, 1, 1, 0),)
    assert "hollow mark" in report_html(outcome(stages=stages))
    assert "hollow mark" not in report_html(replace(failed_at(["relu"]), stages=stages))


def test_a_culprit_is_shown_from_the_current_folder_with_its_operation_as_code(show):
    culprit = Culprit("norm", "overflow", "`square` of <b> overflows.", f"{Path.cwd() / 'net.py'}:15")
    page = show(report_html(outcome(verdict="fail", report={"culprits": (culprit,)})))
    card = page.locator(".card", has_text="Culprit").locator("p").all_inner_texts()
    assert card[:2] == ["Culprit norm (net.py:15): overflow", "square of <b> overflows."]
    assert page.get_attribute(".card a", "href").endswith("/docs/causes.md#overflow")
    assert page.inner_text("samp") == "square"


def test_names_stay_text(show):
    page = show(report_html(failed_at(NAMES)))
    assert page.locator("script, img").count() == 0
    assert page.locator("code").all_text_contents() == NAMES
    assert {"🙂 :smile:", r"$\frac{1$"} <= set(page.locator("svg text").all_text_contents())


def test_a_sweeps_page_has_bands_and_every_kind_of_verdict(show):
    outcomes = [deep(seed) for seed in range(3)]
    outcomes += [outcome(seed, policy=policy) for seed in range(3) for policy in ("float32", "mixed_bfloat16")]
    outcomes += [outcome(policy="bfloat16"), outcome(policy="float16", verdict="error", curves=None)]
    page = show(summary_html(summarise(outcomes, 0.05)))
    assert set(page.locator("td.status").all_inner_texts()) == {"PASS", "FAIL", "INCONCLUSIVE", "ERROR"}
    assert "median of 3 seeds" in page.inner_text("body")
    assert page.locator("svg [id*=PolyCollection]").count() >= 4


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0, -1.0])
def test_a_run_without_one_ordinary_number_still_gets_its_page(value):
    one = outcome(ratio=value, stages=(StageFigures("a", value, value, value, value, value, value),))
    flat = [value] * len(one.curves.steps)
    one = replace(one, curves=replace(one.curves, candidate=flat, loss_scale=flat))
    assert report_html(one).count("<svg") >= 2
    assert summary_html(summarise([one], 0.05)).count("<svg") >= 2


def test_a_wide_sweep_draws_its_worst_and_says_so():
    outcomes = [outcome(settings={"train.epochs": str(epochs)}) for epochs in range(MOST_DRAWN + 1)]
    page = summary_html(summarise([*outcomes, outcome(verdict="fail", settings={"train.epochs": "99"})], 0.05))
    assert ">train.epochs=99</text>" in page
    assert "2 more comparisons" in page


def test_a_sweeps_page_opens_with_its_recommendation_and_has_the_policies_on_the_same_axes(show):
    outcomes = [outcome(seed, policy=policy) for seed in range(3) for policy in ("mixed_float16", "mixed_bfloat16")]
    page = show(summary_html(summarise(outcomes, 0.05)))
    assert page.inner_text("body").splitlines()[0].endswith(": use mixed_bfloat16")
    curves = page.locator("section", has_text="Training loss").locator("svg")
    assert curves.count() == 1
    assert {"float32", "mixed_float16", "mixed_bfloat16"} <= set(curves.locator("text").all_text_contents())


def test_the_value_that_overflowed_inside_a_layer_is_drawn():
    in_range = StageFigures("norm", 2000.0, 1.0, None, 3.0, 0.01, 0)
    assert "inside the layer" not in report_html(outcome(stages=(in_range,)))
    assert ">inside the layer</text>" in report_html(outcome(stages=(replace(in_range, overflowed=6e5),)))
