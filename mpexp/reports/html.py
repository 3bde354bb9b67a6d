"""One self-contained page for an audit, a training or a sweep: no script, no sibling file, no network."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from mpexp.calibration.findings import percent
from mpexp.evidence import LayerDtypes
from mpexp.numerics.formats import format_of
from mpexp.report import Report
from mpexp.reports import calibration_chart, canvas, layer_charts, training_charts, wording
from mpexp.reports.messages import printable
from mpexp.settings import Policy
from mpexp.sweeps.calibrations import CalibrationRow, table
from mpexp.sweeps.outcome import SEVERITY, Outcome, StageFigures, worst
from mpexp.sweeps.summary import CPU_TIMINGS, Summary

MOST_DRAWN = 8
"""Comparisons of a sweep that get their own charts, worst first."""


@dataclass(frozen=True)
class Drawings:
    """The evidence of one audit, or of one comparison's seeds."""

    seeds: int
    excused: bool
    """Whether some error is over the limit without being held against its layer."""
    loss: Markup | None
    scale: Markup | None
    gradients: Markup | None
    gradient_ratios: Markup | None
    skipped: int
    broken: int
    """Steps without a finite gradient, over all seeds: those that were dropped, and those that were applied."""
    errors: list[Markup]
    ranges: list[Markup]
    stages: list[StageFigures]
    dtypes: Sequence[LayerDtypes]


def report_html(outcome: Outcome) -> str:
    return _render("report.html", outcome=outcome, report=outcome.report, drawings=_draw([outcome]))


def training_html(name: str, report: Report, logs: dict[int, dict[str, float]]) -> str:
    """`logs` are by step."""
    with canvas.styled():
        charts = {key: training_charts.logged_chart(logs, key) for key in ("loss", "headroom")}
    return _render("training.html", name=name, report=report, **charts)


def framed_html(report: Report) -> str:
    """In a frame, so that the page's style stays out of a notebook's."""
    outcome = Outcome("audit", report.policy, report, {})
    page = report_html(outcome.with_evidence(report.evidence) if report.evidence else outcome)
    return Markup('<iframe sandbox srcdoc="%s" style="width: 100%%; height: 720px; border: 0"></iframe>') % page


def summary_html(summary: Summary) -> str:
    ordered = sorted(summary.comparisons, key=lambda comparison: -SEVERITY.index(comparison.verdict))
    # float32 is in every other policy's chart, so it needs its own only when alone or in trouble.
    drawn = [one for one in ordered if one.policy != "float32" or one.verdict != "pass"] or ordered
    with canvas.styled():
        ratios = training_charts.ratio_chart(summary.comparisons, summary.margin)
    sections = [(one, _draw(one.outcomes)) for one in drawn[:MOST_DRAWN]]
    return _render(
        "summary.html",
        summary=summary,
        unsettled=[one for one in ordered if one.verdict != "pass"],
        ratios=ratios,
        sections=sections,
        undrawn=len(drawn) - len(sections),
    )


def calibrations_html(rows: list[CalibrationRow]) -> str:
    with canvas.styled():
        chart = calibration_chart.tolerance_chart(rows)
    verdict = worst(row.verdict for row in rows)
    return _render("calibrations.html", rows=rows, verdict=verdict, table=table(rows), chart=chart)


def _draw(outcomes: Sequence[Outcome]) -> Drawings:
    policy = Policy(outcomes[0].report.policy)
    curves = [outcome.curves for outcome in outcomes if outcome.curves]
    gradients = [outcome.gradients for outcome in outcomes if outcome.curves and outcome.gradients]
    timed = [outcome.curves for outcome in outcomes if outcome.curves and outcome.gradients]
    stages = _worst_stages(outcomes)
    findings = [finding for outcome in outcomes for finding in outcome.report.findings]
    limit = next((finding.limit for finding in findings if finding.check == "layer_error" and finding.limit), None)
    flagged = {culprit.where for outcome in outcomes for culprit in outcome.report.culprits}
    flagged |= {one.where for one in findings if one.where and one.check == "layer_error" and one.status != "pass"}
    with canvas.styled():
        return Drawings(
            excused=any((limit or math.inf) < one.error < math.inf and one.where not in flagged for one in stages),
            seeds=len(curves),
            loss=training_charts.loss_chart(curves, policy.name) if curves else None,
            scale=training_charts.scale_chart(curves) if curves else None,
            gradients=training_charts.gradient_chart(timed, gradients, policy.name) if gradients else None,
            gradient_ratios=layer_charts.gradient_ratio_chart(gradients) if policy.name != "float32" else None,
            skipped=round(sum(sum(one.skipped) for one in gradients)),
            broken=round(sum(sum(one.broken) for one in gradients)),
            errors=layer_charts.error_charts(stages, limit, flagged) if stages else [],
            ranges=layer_charts.range_charts(stages, format_of(policy.compute_dtype)),
            stages=stages,
            dtypes=next((outcome.dtypes for outcome in outcomes if outcome.dtypes), ()),
        )


def _worst_stages(outcomes: Sequence[Outcome]) -> list[StageFigures]:
    """Each stage's worst error and widest range over the seeds."""

    def most(name: str, same: list[StageFigures]) -> Any:
        values = [value for stage in same if (value := getattr(stage, name)) is not None]
        return max(values, key=lambda value: math.inf if math.isnan(value) else value, default=None)

    by_place: dict[str, list[StageFigures]] = {}
    for outcome in outcomes:
        for stage in outcome.stages:
            by_place.setdefault(stage.where, []).append(stage)
    names = (*layer_charts.ERRORS, "largest", "underflow_share")
    return [
        StageFigures(
            where, smallest=min(stage.smallest for stage in same), **{name: most(name, same) for name in names}
        )
        for where, same in by_place.items()
    ]


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mpexp.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(wording=wording, cpu_timings=CPU_TIMINGS)
    environment.filters["number"] = wording.number
    environment.filters["percent"] = percent
    environment.filters["path"] = lambda where: Markup("/<wbr>").join(where.split("/"))
    environment.filters["operations"] = _operations
    return environment


def _operations(message: str, where: str) -> Markup:
    """Sets `square` in a code face, unless the backticks are part of the layer's own name."""
    parts = [message] if "`" in where else re.split(r"`([\w.]+)`", message)
    return Markup().join(Markup("<samp>%s</samp>") % part if index % 2 else part for index, part in enumerate(parts))


def _render(template: str, **context: Any) -> str:
    return printable(_templates().get_template(template).render(context))
