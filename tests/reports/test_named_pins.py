"""A verdict that rests on pins names them in every output."""

import json
import shlex
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from mpexp.report import Repair, Report
from mpexp.reports.audit.brief import job_verdict
from mpexp.reports.audit.composer import training_document
from mpexp.reports.audit.repair import rerun_arguments
from mpexp.reports.writers.html import page
from mpexp.reports.writers.terminal import print_verdict
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.summary import summarise
from tests.reports import outputs
from tests.sweeps.samples import outcome

PINS = {"keep_float32": ("norm", "head"), "keep_bfloat16": ("hidden",)}
NAMED = "norm, head in float32 and hidden in bfloat16"


def pinned(seed=0):
    return outcome(seed, policy="float8", settings={"policy.keep_float32": '["norm","head"]'}, report=PINS)


def test_an_audit_names_its_pins_beside_the_verdict(capsys):
    one = pinned()
    outputs.print_report(one.report)
    line = f"PASS  float8 with {NAMED}, seed 0, CPU: 1 passed"
    assert capsys.readouterr().out.splitlines()[0] == str(one.report).splitlines()[0] == line
    assert repr(one.report) == f"PASS: float8 with {NAMED}"
    assert outputs.report_markdown(one.report).startswith(f"## PASS: float8 with {NAMED}, seed 0")
    assert f"with {NAMED}</h1>" in outputs.report_html(replace(one, curves=None))
    assert NAMED in ElementTree.fromstring(outputs.report_junit(one.report).encode()).findtext("*/*/system-out")
    assert (one.report.to_dict()["keep_float32"], one.report.to_dict()["keep_bfloat16"]) == (
        ["norm", "head"],
        ["hidden"],
    )
    assert Outcome.from_json(one.to_json()) == one


def test_a_training_and_a_sweeps_job_name_theirs(capsys):
    report = pinned().report
    assert f"job with {NAMED}</h1>" in page(training_document(report, "job", 2, {}))
    print_verdict(job_verdict("job", report))
    assert capsys.readouterr().out == f"PASS   job with {NAMED}\n"


@pytest.mark.parametrize("one", [outcome(), outcome(policy="float32", report={"keep_float32": ("norm",)})])
def test_nothing_is_said_of_pins_where_none_has_an_effect(one):
    assert repr(one.report) == f"PASS: {one.report.policy}"
    assert "pins" not in outputs.summary_markdown(summarise([one], 0.05))


def test_a_sweep_names_the_pins_that_all_its_jobs_share(capsys):
    summary = summarise([replace(pinned(seed), curves=None) for seed in range(3)], 0.05)
    (comparison,) = summary.to_dict()["comparisons"]
    assert (comparison["keep_float32"], comparison["keep_bfloat16"]) == (["norm", "head"], ["hidden"])
    outputs.print_summary(summary)
    assert f"PASS  float8 with {NAMED}" in capsys.readouterr().out.splitlines()
    assert f"| PASS | float8 | {NAMED} | 3 |" in outputs.summary_markdown(summary)
    assert f"float8 with {NAMED}</h1>" in outputs.summary_html(summary)
    (case,) = ElementTree.fromstring(outputs.summary_junit(summary, False).encode())[0]
    assert (case.get("name"), NAMED in case.findtext("system-out")) == ("float8", True)


def test_a_sweep_tells_a_policy_with_pins_from_the_same_without():
    summary = summarise([*map(pinned, range(3)), outcome(policy="float8", verdict="fail")], 0.05)
    assert f"## FAIL: float8 failed; float8 with {NAMED} passed\n" in outputs.summary_markdown(summary)


def test_a_seed_that_could_not_run_does_not_hide_the_pins():
    unrun = replace(pinned(), report=Report("error", "float8", 0, "cpu", error="It broke."))
    assert summarise([unrun, pinned(1)], 0.05).comparisons[0].keep_float32 == ("norm", "head")


@pytest.mark.parametrize(
    ("stored", "pins"), [('["a,b","c"]', ("a,b", "c")), ("[]", ()), ("<hidden 12ab>", ()), ("null", ())]
)
def test_a_report_that_was_stored_without_pins_takes_them_from_its_settings(stored, pins):
    content = json.loads(outcome(settings={"policy.keep_float32": stored}).to_json())
    del content["report"]["keep_float32"], content["report"]["keep_bfloat16"]
    report = Outcome.from_json(json.dumps(content)).report
    assert (report.keep_float32, report.keep_bfloat16) == (pins, ())


def test_a_repair_that_was_stored_without_its_change_gets_it():
    repair = Repair(("a",), True, override="policy=mixed_bfloat16 policy.keep_float32=['a']")
    content = json.loads(outcome(policy="float8", verdict="fail", report={"repair": repair}).to_json())
    del content["report"]["repair"]["change"]
    assert repr(Outcome.from_json(json.dumps(content)).report).endswith(
        "Fix: policy=mixed_bfloat16 and keep a in float32."
    )


@pytest.mark.parametrize(
    ("change", "wide", "light", "arguments"),
    [
        (None, ("own", "it's $a"), (), [r"policy.keep_float32=['own','it\'s $a']"]),
        (None, ("own",), ("b",), ["policy.keep_bfloat16=['b']"]),
        (None, ("own", "a"), ("b",), ["policy.keep_float32=['own','a']", "policy.keep_bfloat16=['b']"]),
        (None, ("own", "x policy.keep_y"), (), ["policy.keep_float32=['own','x policy.keep_y']"]),
        ("policy.loss_scale=dynamic", ("own",), (), ["policy.loss_scale=dynamic"]),
        ("policy=mixed_bfloat16", ("own", "a"), ("b",), ["policy=mixed_bfloat16", "policy.keep_float32=['own','a']"]),
        (None, ("own",), (), ["another.key=['a']"]),
    ],
)
def test_a_shell_reads_a_repair_as_the_arguments_that_were_confirmed(change, wide, light, arguments):
    repair = Repair(wide, True, override=" ".join(arguments), keep_bfloat16=light, change=change)
    report = Report("fail", "float8", 0, "cpu", repair=repair, keep_float32=("own",))
    assert shlex.split(rerun_arguments(report, repair)) == arguments


@pytest.mark.slow
@pytest.mark.parametrize(("task", "stem"), [("audit", "report"), ("train", "training")])
def test_a_command_records_the_pins_of_its_policy(task, stem, command, project):
    small = "model=mlp", "dataset.rows=128", "train.epochs=1", "train.execution=graph"
    result = command(f"task={task}", *small, "policy.keep_float32=[input]")
    assert "PASS  mixed_float16 with input in float32, seed 0" in result.out, result
    assert project.read(f"{stem}.json")[0]["keep_float32"] == ["input"]
    for name in (f"{stem}.html", "junit.xml"):
        assert "with input in float32" in project.files(name)[0].read_text(encoding="utf-8")
