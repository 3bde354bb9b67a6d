import math
from dataclasses import replace
from pathlib import Path

import pytest

from mpexp.report import Culprit
from mpexp.reports.html import MOST_DRAWN, report_html, summary_html
from mpexp.sweeps.outcome import StageFigures
from mpexp.sweeps.summary import summarise
from tests.reports.browser import chromium
from tests.reports.samples import NAMES, deep, failed_at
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
        "Loss against float32",
        "Loss scale and skipped steps",
        "Error by layer",
        "Range of values against the format's limits",
        "Dtypes",
    ]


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
    assert page.locator(".card p").all_inner_texts()[1:] == ["square of <b> overflows.", "net.py:15"]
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
    assert page.count("<h2") == MOST_DRAWN
    assert "fail</span> mixed_float16 train.epochs=99</h2>" in page
    assert "2 more comparisons" in page
