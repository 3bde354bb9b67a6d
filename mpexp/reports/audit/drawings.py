"""A page ends with the charts of an audit or a training, each with its heading and its caption."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mpexp.evidence import LayerDtypes
from mpexp.formats.floats import format_of
from mpexp.reports.charts import canvas, layers, training
from mpexp.reports.document import Block, Column, Figure, Fold, Heading, Panels, Paragraph, Row, Table
from mpexp.reports.traces import StageFigures, Traces
from mpexp.reports.wording import number
from mpexp.settings import Policy

if TYPE_CHECKING:
    from mpexp.report import Report

MOST_DTYPES_IN_VIEW = 15
STAGE_TITLES = ("output error", "gradient error", "state error", "smallest", "largest", "rounded to zero")
HOLLOW_MARKS = (
    "A hollow mark is over the limit, but the audit does not hold it against that layer: float32 moves as far when "
    "only its inputs are rounded, or the error belongs to a sublayer or to this device's kernels, or it is too small "
    "to matter."
)

Panel = list[Block]


def audit_drawings(reports: Sequence[Report], traces: Sequence[Traces]) -> list[Block]:
    """Draws the charts of an audit. Both lists hold one audit, or the seeds of one comparison."""
    policy, repair = Policy(reports[0].policy), reports[0].repair
    stages = _worst_stages(traces)
    has_seeds = sum(one.curves is not None for one in traces) > 1
    with canvas.styled():
        panels = [
            *_losses(traces, policy.name, repair.losses if repair and len(reports) == 1 else ()),
            *_gradients(traces, policy.name, has_seeds),
            *_errors(stages, reports, has_seeds),
            *_ranges(stages, policy),
        ]
    dtypes = next((one.dtypes for one in traces if one.dtypes), ())
    return [Panels(panels), *_stage_table(stages), *_dtypes_table(dtypes, has_seeds)]


def training_drawings(logs: dict[int, dict[str, float]]) -> list[Block]:
    captions = {
        "headroom": "How many times the largest half-precision value could still double. At 0 it overflows.",
        "loss": "The running mean of each epoch, as Keras logs it.",
    }
    with canvas.styled():
        charts = {name: training.logged_chart(logs, name) for name in captions}
    return [Panels([_panel(name.capitalize(), [captions[name]], [chart]) for name, chart in charts.items() if chart])]


def _panel(title: str, sentences: Sequence[str], charts: Sequence[str]) -> Panel:
    caption = [Paragraph(" ".join(sentences), quiet=True)] if sentences else []
    return [Heading(title), *caption, *map(Figure, charts)]


def _losses(traces: Sequence[Traces], policy: str, repaired: Sequence[float]) -> list[Panel]:
    curves = [one.curves for one in traces if one.curves]
    if not curves:
        return []
    bands = [f"Lines are the median of {len(curves)} seeds, and bands their whole range."] if len(curves) > 1 else []
    loss = _panel("Loss against float32", bands, [training.loss_chart(curves, policy, repaired)])
    title, scale = "Loss scale and skipped steps", training.scale_chart(curves)
    if scale is None:
        return [loss, _panel(title, ["No loss scaling took place, and no step was skipped."], [])]
    caption = [
        "A step whose scaled gradients overflow is skipped, and a dynamic scale halves.",
        "A few early skips are healthy.",
    ]
    return [loss, _panel(title, caption, [scale])]


def _gradients(traces: Sequence[Traces], policy: str, has_seeds: bool) -> list[Panel]:
    curves = [one.curves for one in traces if one.curves and one.gradients]
    gradients = [one.gradients for one in traces if one.curves and one.gradients]
    if not gradients:
        return []
    skipped = round(sum(sum(one.skipped) for one in gradients))
    applied = round(sum(sum(one.broken) for one in gradients))
    caption = ["The norm of all the gradients together, after the loss scale is divided out."]
    if skipped or applied:
        seeds = ", on any seed" if has_seeds else ""
        caption.append(f"Steps without a finite norm are left out of the line and marked along the top{seeds}:")
        caption.append(f"{skipped} skipped by the loss scaler, {applied} applied.")
    norms = _panel("Gradient norm against float32", caption, [training.gradient_chart(curves, gradients, policy)])
    ratios = layers.gradient_ratio_chart(gradients) if policy != "float32" else None
    if ratios is None:
        return [norms]
    seeds = ", and on each layer's worst seed" if has_seeds else ""
    caption = [
        f"Over the steps on which both trainings have finite gradients{seeds}.",
        "Sound trainings drift apart too, and a layer inherits the error of those after it, so this names no culprit.",
    ]
    return [norms, _panel("Layers whose gradients differ most", caption, [ratios])]


def _errors(stages: Sequence[StageFigures], reports: Sequence[Report], has_seeds: bool) -> list[Panel]:
    if not stages:
        return []
    findings = [one for report in reports for one in report.findings if one.check == "layer_error"]
    limit = next((one.limit for one in findings if one.limit), None)
    flagged = {culprit.where for report in reports for culprit in report.culprits}
    flagged |= {one.where for one in findings if one.where and one.status != "pass"}
    charts = layers.error_charts(stages, limit, flagged)
    caption = [
        "Each layer is run alone on what the float32 model saw, so this is the error it makes, not the error it "
        "inherits. Plain rounding costs about one roundoff."
    ]
    if has_seeds:
        caption.append("The worst over the seeds is shown.")
    if len(charts) > 1:
        caption.append(f"First come all {len(stages)} stages, then the worst by name.")
    panel = _panel("Error by layer", caption, charts)
    if any((limit or math.inf) < one.error < math.inf and one.where not in flagged for one in stages):
        panel.append(Paragraph(HOLLOW_MARKS, quiet=True))
    return [panel]


def _ranges(stages: Sequence[StageFigures], policy: Policy) -> list[Panel]:
    charts = layers.range_charts(stages, format_of(policy.compute_dtype))
    if not charts:
        return []
    caption = [
        "Each bar runs from the first percentile of a layer's non-zero float32 outputs to the largest.",
        "Values inside a layer can go further.",
    ]
    if len(charts) > 1:
        caption.append("First come all the layers, then those nearest a limit by name.")
    return [_panel("Range of values against the format's limits", caption, charts)]


def _stage_table(stages: Sequence[StageFigures]) -> list[Block]:
    if not stages:
        return []
    rows = []
    for stage in stages:
        values = stage.output_error, stage.gradient_error, stage.state_error, stage.smallest, stage.largest
        rows.append(Row([stage.where, *map(number, values), f"{number(stage.underflow_share * 100)}%"]))
    columns = [Column("layer", "name"), *(Column(title, "number") for title in STAGE_TITLES)]
    return [Fold(f"Errors and ranges of all {len(stages)} stages", [Table(columns, rows, dense=True)])]


def _dtypes_table(dtypes: Sequence[LayerDtypes], has_seeds: bool) -> list[Block]:
    if not dtypes:
        return []
    innermost = Counter(layer.compute for layer in dtypes if layer.leaf)
    counts = ", ".join(f"{count} in {dtype}" for dtype, count in sorted(innermost.items()))
    summary = f"{innermost.total()} layers: {counts}"
    if innermost.total() < len(dtypes):
        summary += ", and the blocks around them"
    columns = [Column("layer", "name"), Column("kind", "name"), Column("compute"), Column("weights"), Column("output")]
    rows = [Row([one.where, one.kind, one.compute, one.variable or "", one.output or "never called"]) for one in dtypes]
    is_open = len(dtypes) <= MOST_DTYPES_IN_VIEW and not has_seeds
    return [Heading("Dtypes"), Fold(summary, [Table(columns, rows, dense=True)], is_open)]


def _worst_stages(traces: Sequence[Traces]) -> list[StageFigures]:
    """Each stage gets its worst error and its widest range over the seeds."""

    def most(name: str, same: list[StageFigures]) -> Any:
        values = [getattr(stage, name) for stage in same]
        known = [value for value in values if value is not None]
        return max(known, key=lambda value: math.inf if math.isnan(value) else value, default=None)

    by_place: dict[str, list[StageFigures]] = {}
    for one in traces:
        for stage in one.stages:
            by_place.setdefault(stage.where, []).append(stage)
    names = (*layers.ERRORS, "largest", "underflow_share")
    return [
        StageFigures(
            where, smallest=min(stage.smallest for stage in same), **{name: most(name, same) for name in names}
        )
        for where, same in by_place.items()
    ]
