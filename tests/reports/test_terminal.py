from dataclasses import replace

from mpexp.report import Culprit, Finding
from mpexp.reports.audit.composer import audit_document
from mpexp.reports.writers.terminal import print_document
from tests.sweeps.samples import outcome

OTHERS = tuple(Finding(f"check_{number}", "skip", "It has nothing to compare.") for number in range(20))


def printed(report, capsys, verbose=False):
    print_document(audit_document(report), verbose)
    return capsys.readouterr().out


def test_a_pass_is_a_few_lines_unless_more_are_asked_for(capsys):
    report = replace(outcome().report, findings=OTHERS)
    brief = printed(report, capsys)
    assert brief.startswith("PASS  mixed_float16") and "check_3" not in brief
    assert "check_3" in printed(report, capsys, verbose=True)


def test_one_fault_is_one_failure_and_a_warning_still_shows(capsys):
    findings = Finding("finite_loss", "fail", "It is NaN."), Finding("head_dtype", "warn", "It is narrow.")
    report = replace(outcome(verdict="fail").report, findings=findings, culprits=(Culprit("norm", "overflow", "Big."),))
    brief = printed(report, capsys)
    assert brief.index("FAIL  ") < brief.index("Start with norm") < brief.index("Culprit norm")
    assert ("also fails finite_loss" in brief, "It is NaN" in brief, "It is narrow" in brief) == (True, False, True)
    assert "It is NaN" in printed(replace(report, culprits=()), capsys)
