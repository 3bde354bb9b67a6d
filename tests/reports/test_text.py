"""Users' text stays text in the terminal, Markdown and XML."""

from dataclasses import replace
from html import escape
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from mpexp.sweeps.summary import summarise
from tests.reports.outputs import (
    print_report,
    print_summary,
    report_junit,
    report_markdown,
    summary_junit,
    summary_markdown,
)
from tests.reports.samples import NAMES, failed_at
from tests.sweeps.samples import outcome

STEERING = "a\x1b[2Jb\x00\ud800"


def rendered(markdown):
    return MarkdownIt("commonmark").enable("table").render(markdown)


@pytest.mark.parametrize("name", NAMES)
def test_the_terminal_shows_a_name_as_it_is(name, capsys):
    print_report(failed_at([name]).report)
    assert f"Culprit {name} (" in capsys.readouterr().out


def test_control_characters_do_not_reach_the_terminal(capsys):
    print_report(failed_at([STEERING]).report)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert r"a\x1b[2Jb\x00\ud800" in printed


def test_the_terminal_gives_value_limit_and_place(capsys):
    print_report(failed_at(["trunk/norm"]).report)
    assert ["FAIL", "layer_error", "99", "16", "trunk/norm"] in map(str.split, capsys.readouterr().out.splitlines())


def test_a_sweep_in_the_terminal_says_how_many_seeds_would_settle_it(capsys):
    summary = summarise([outcome(seed, ratio) for seed, ratio in enumerate((1.0, 1.08, 0.98))], 0.05)
    print_summary(summary)
    assert f"About {summary.comparisons[0].seeds_needed} seeds" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", NAMES)
def test_markdown_renders_a_name_as_it_is(name):
    page = rendered(report_markdown(failed_at([name]).report))
    assert f"<td>{escape(name, quote=False)}</td>" in page
    assert "<script" not in page
    assert page.count("<pre>") == 1


@pytest.mark.parametrize("name", NAMES)
def test_a_sweeps_markdown_renders_an_override_as_it_is(name):
    summary = summarise([outcome(settings={"dataset.path": path}) for path in (name, "other")], 0.05)
    assert f"<td>mixed_float16 dataset.path={escape(name, quote=False)}</td>" in rendered(summary_markdown(summary))


def test_junit_parses_whatever_the_names():
    suite = ElementTree.fromstring(report_junit(failed_at([*NAMES, STEERING]).report).encode())[0]
    assert [case.get("name") for case in suite][1:-1] == [f"layer_error at {name}" for name in NAMES]
    assert int(suite.get("failures")) == len(suite.findall("*/failure")) == len(NAMES) + 2


def test_junit_cases_carry_their_model_and_time():
    one = outcome(seconds=1.5)
    suite = ElementTree.fromstring(report_junit(one.report, name=one.name, seconds=one.seconds).encode())[0]
    assert {case.get("classname") for case in suite} == {"mpexp.mlp.mixed_float16.seed=0"}
    assert [element.get("time") for element in (suite, *suite)] == ["1.500", "1.500", "0.000"]
    # One that an earlier release stored has no time.
    other = replace(outcome(settings={"model": "custom"}), name="my net.py:build mixed_float16 seed=0")
    summary = summarise([one, outcome(1, seconds=2.0), other], 0.05)
    times = {
        case.get("classname"): case.get("time") for case in ElementTree.fromstring(summary_junit(summary, False))[0]
    }
    assert times == {"mpexp.sweep.mlp": "3.500", "mpexp.sweep.my net.py:build": None}


def test_junit_shows_an_audit_that_could_not_run_as_an_error():
    suite = ElementTree.fromstring(report_junit(outcome(verdict="error").report).encode())[0]
    assert "It broke." in suite.find("*/error").text


@pytest.mark.parametrize(("strict", "element"), [(False, "skipped"), (True, "failure")])
def test_junit_never_shows_inconclusive_as_passed(strict, element):
    suite = ElementTree.fromstring(summary_junit(summarise([outcome()], 0.05), strict).encode())[0]
    assert [child.tag for child in suite[0]] == [element]
