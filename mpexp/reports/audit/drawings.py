"""A page ends with the charts of an audit or a training, each with its heading and its caption."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mpexp.evidence import LayerDtypes
from mpexp.formats.floats import format_of
from mpexp.formats.precisions import PRECISIONS
from mpexp.reports.audit.trade import METHOD, share_title
from mpexp.reports.charts import canvas, layers, training
from mpexp.reports.charts.trade import trade_chart
from mpexp.reports.charts.training import Series
from mpexp.reports.colours import policy_colour
from mpexp.reports.document import Block, Column, Figure, Fold, Heading, Panels, Paragraph, Row, Table
from mpexp.reports.gradients import distance
from mpexp.reports.traces import StageFigures, Traces
from mpexp.reports.wording import marked, number

if TYPE_CHECKING:
    from mpexp.report import Report

MOST_DTYPES_IN_VIEW = 15
MOST_METRICS = 6
STAGE_TITLES = ("output error", "gradient error", "state error", "smallest", "largest", "rounded to zero")
HOLLOW_MARKS = (
    "A hollow mark is over the limit, but the audit does not hold it against that layer: float32 moves as far when "
    "only its inputs are rounded, or the error belongs to a sublayer or to this device's kernels, or it is too small "
    "to matter."
)

Panel = list[Block]


def audit_drawings(report: Report, traces: Traces) -> list[Block]:
    series = [Series("float32", policy_colour("float32"), [traces], "baseline")]
    if report.policy != "float32":
        series.append(Series(marked(report.policy, report.emulated), policy_colour(report.policy), [traces]))
    with canvas.styled():
        panels = [
            *_trade(report),
            *curve_panels(series, report.repair.losses if report.repair else ()),
            *_errors(traces.stages, report),
            *_ranges(traces.stages, report),
        ]
    return [Panels(panels), *tables([traces])]


def training_drawings(logs: dict[int, dict[str, float]]) -> list[Block]:
    """Draws the loss, each metric that has a validation, and the headroom. `logs` are by step."""
    validated = dict.fromkeys(name[4:] for one in logs.values() for name in one if name.startswith("val_"))
    captions = {
        **{name: [] for name in ["loss", *validated][:MOST_METRICS]},
        "loss": ["The training loss is the running mean of each epoch, as Keras logs it."],
        "headroom": ["The number of doublings left before a layer overflows."],
    }
    with canvas.styled():
        charts = {name: training.logged_chart(logs, name) for name in captions}
    return [Panels([panel(name.capitalize(), captions[name], [chart]) for name, chart in charts.items() if chart])]


def panel(title: str, sentences: Sequence[str], charts: Sequence[str]) -> Panel:
    caption = [Paragraph(" ".join(sentences), quiet=True)] if sentences else []
    return [Heading(title), *caption, *map(Figure, charts)]


def curve_panels(series: Sequence[Series], repaired: Sequence[float] = ()) -> list[Panel]:
    """Draws the losses and the gradient norms of the trainings, and their loss scales if those moved."""
    series = [one for one in series if one.curves]
    if not series:
        return []
    seeds = max(len(one.curves) for one in series)
    bands = [f"Lines are the median of {seeds} seeds, and bands their whole range."] if seeds > 1 else []
    panels = [panel("Training loss", bands, [training.loss_chart(series, repaired)]), *_gradients(series)]
    scale = training.scale_chart(series)
    if scale:
        caption = ["A step whose scaled gradients overflow is skipped, and the scale halves. A few skips are healthy."]
        panels.append(panel("Loss scale", caption, [scale]))
    return panels


def _trade(report: Report) -> list[Panel]:
    repair = report.repair
    if not (repair and repair.curve):
        return []
    points = [(one.share, one.harm, one.holds) for one in repair.curve]
    offered = next((point for point in points if point[2]), None) if repair.verified else None
    return [panel("The trade", [METHOD], [trade_chart(points, offered, share_title(report))])]


def _gradients(series: Sequence[Series]) -> list[Panel]:
    if not any(seed.gradients for one in series for seed in one.seeds):
        return []
    figures = [seed.gradients for one in series if one.side == "candidate" for seed in one.seeds if seed.gradients]
    skipped = round(sum(sum(one.skipped) for one in figures))
    applied = round(sum(sum(one.broken) for one in figures))
    caption = ["The norm of all the gradients together, after the loss scale is divided out."]
    if skipped or applied:
        caption.append("Steps without a finite norm are marked along the top:")
        caption.append(f"{skipped} skipped by the loss scaler, {applied} applied.")
    return [panel("Gradient norm", caption, [training.gradient_chart(series)])]


def _errors(stages: Sequence[StageFigures], report: Report) -> list[Panel]:
    if not stages:
        return []
    findings = [one for one in report.findings if one.check == "layer_error"]
    limit = next((one.limit for one in findings if one.limit), None)
    flagged = {culprit.where for culprit in report.culprits}
    flagged |= {one.where for one in findings if one.where and one.status != "pass"}
    charts = layers.error_charts(stages, limit, flagged)
    caption = [
        "Each layer is run alone on what the float32 model saw, so this is the error it makes, not the error it "
        "inherits. Plain rounding costs about one roundoff."
    ]
    if report.is_coarse:
        caption.append(f"A layer in {report.policy} is counted in the roundoffs of that format.")
    if len(charts) > 1:
        caption.append(f"First come all {len(stages)} stages, then the worst by name.")
    blocks = panel("Error by layer", caption, charts)
    if any((limit or math.inf) < one.error < math.inf and one.where not in flagged for one in stages):
        blocks.append(Paragraph(HOLLOW_MARKS, quiet=True))
    return [blocks]


def _ranges(stages: Sequence[StageFigures], report: Report) -> list[Panel]:
    dtype = "bfloat16" if report.emulated else PRECISIONS[report.policy].compute
    charts = [] if dtype == "float32" else layers.range_charts(stages, format_of(dtype))
    if not charts:
        return []
    caption = ["Each bar runs from the first percentile of a layer's non-zero float32 outputs to the largest."]
    if any(stage.overflowed for stage in stages):
        caption.append("A cross is the value that overflowed inside the layer.")
    else:
        caption.append("Values inside a layer can go further.")
    if len(charts) > 1:
        caption.append("First come all the layers, then those nearest a limit by name.")
    return [panel("Range of values against the format's limits", caption, charts)]


def tables(seeds: Sequence[Traces]) -> list[Block]:
    """Lists each stage's worst errors over the seeds, and each layer's dtypes."""
    dtypes = next((one.dtypes for one in seeds if one.dtypes), ())
    return [*_stage_table(worst_stages(seeds)), *_gradients_table(seeds), *_dtypes_table(dtypes)]


def _gradients_table(seeds: Sequence[Traces]) -> list[Block]:
    ratios = [item for one in seeds if one.gradients for item in one.gradients.ratios.items()]
    furthest: dict[str, float] = {}
    for where, ratio in sorted(ratios, key=lambda item: -distance(item[1])):
        furthest.setdefault(where, ratio)
    rows = [Row([where, number(ratio)]) for where, ratio in furthest.items()]
    table = Table([Column("layer", "name"), Column("gradient norm over float32's", "number")], rows, dense=True)
    return [Fold("The layers whose gradients differ most", [table])] if rows else []


def _stage_table(stages: Sequence[StageFigures]) -> list[Block]:
    if not stages:
        return []
    rows = []
    for stage in stages:
        values = stage.output_error, stage.gradient_error, stage.state_error, stage.smallest, stage.largest
        rows.append(Row([stage.where, *map(number, values), f"{number(stage.underflow_share * 100)}%"]))
    columns = [Column("layer", "name"), *(Column(title, "number") for title in STAGE_TITLES)]
    return [Fold(f"Errors and ranges of all {len(stages)} stages", [Table(columns, rows, dense=True)])]


def _dtypes_table(dtypes: Sequence[LayerDtypes]) -> list[Block]:
    if not dtypes:
        return []
    innermost = Counter(layer.compute for layer in dtypes if layer.leaf)
    counts = ", ".join(f"{count} in {dtype}" for dtype, count in sorted(innermost.items()))
    summary = f"{innermost.total()} layers: {counts}"
    if innermost.total() < len(dtypes):
        summary += ", and the blocks around them"
    columns = [Column("layer", "name"), Column("kind", "name"), Column("compute"), Column("weights"), Column("output")]
    rows = [Row([one.where, one.kind, one.compute, one.variable or "", one.output or "never called"]) for one in dtypes]
    is_open = len(dtypes) <= MOST_DTYPES_IN_VIEW
    return [Heading("Dtypes"), Fold(summary, [Table(columns, rows, dense=True)], is_open)]


def worst_stages(traces: Sequence[Traces]) -> list[StageFigures]:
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
