"""Each output of a result, as the tasks make it."""

from mpexp.reports.audit.brief import report_suite
from mpexp.reports.audit.composer import audit_document
from mpexp.reports.summaries.calibrations import calibrations_document
from mpexp.reports.summaries.cases import summary_suite
from mpexp.reports.summaries.sweep import summary_document
from mpexp.reports.writers.html import page
from mpexp.reports.writers.junit import junit
from mpexp.reports.writers.markdown import markdown
from mpexp.reports.writers.terminal import print_document


def print_report(report):
    print_document(audit_document(report), verbose=True)


def report_markdown(report):
    return markdown(audit_document(report))


def report_html(outcome):
    return page(audit_document(outcome.report, outcome.name, outcome.traces))


def report_junit(report, **job):
    return junit(report_suite(report, **job))


def print_summary(summary):
    print_document(summary_document(summary))


def summary_markdown(summary):
    return markdown(summary_document(summary))


def summary_html(summary):
    return page(summary_document(summary))


def summary_junit(summary, strict):
    return junit(summary_suite(summary, strict))


def calibrations_html(rows):
    return page(calibrations_document(rows))
