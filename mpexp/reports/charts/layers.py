"""Charts with one entry a layer. A deep model gets an overview of all its layers, and names for the worst."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes

from mpexp.formats.floats import Format
from mpexp.reports.charts import canvas
from mpexp.reports.traces import StageFigures

MOST_NAMED = 36
WORST_NAMED = 12
LEAST_ERROR, MOST_ERROR = 0.01, 1e6
ERRORS = {
    "output_error": ("output", "o", canvas.CANDIDATE),
    "gradient_error": ("gradient", "D", canvas.SECOND),
    "state_error": ("state update", "s", canvas.THIRD),
}


@dataclass(frozen=True)
class Panel:
    """Axes with layers along one side and values along the other: in rows if named, else from left to right."""

    axes: Axes
    stages: Sequence[StageFigures]
    named: bool

    def points(self, values: np.ndarray, marker: str, colour: str, label: str, hollow: bool = False) -> None:
        if not np.isnan(values).all():
            places = np.arange(len(values))
            coordinates = (values, places) if self.named else (places + 1, values)
            size = (5.0 if self.named else 3.5 if len(values) < 120 else 2.4) * (0.75 if marker == "D" else 1)
            size = 7 if marker == "X" else size
            fill = "white" if hollow else colour
            self.axes.plot(*coordinates, marker, color=colour, label=label, ms=size, mfc=fill, mew=0.9 if hollow else 0)

    def spans(self, low: np.ndarray, high: np.ndarray, colours: list[str]) -> None:
        places = np.arange(len(low))
        if self.named:
            self.axes.hlines(places, low, high, colors=colours, linewidth=5)
            self.axes.scatter(high, places, c=colours, marker="|", s=25)
        else:
            self.axes.vlines(places + 1, low, high, colors=colours, linewidth=min(4, 330 / len(low)))

    def limit(self, value: float, label: str, colour: str = canvas.ALARM, style: str = "--") -> None:
        line = self.axes.axvline if self.named else self.axes.axhline
        line(value, color=colour, linestyle=style, linewidth=1, label=label)

    def point_out(self, places: Collection[str]) -> None:
        if self.named:
            for label, stage in zip(self.axes.get_yticklabels(), self.stages, strict=True):
                if stage.where in places:
                    label.set_color(canvas.ALARM)

    def finish(self, label: str, low: float, high: float) -> Markup:
        if self.named:
            self.axes.set(xscale="log", xlim=(low, high), xlabel=label)
        else:
            self.axes.set(yscale="log", ylim=(low, high), ylabel=label, xlabel="layer, in the order they run")
        canvas.logarithmic(self.axes.xaxis if self.named else self.axes.yaxis, math.log10(high / low))
        return canvas.svg(self.axes)


def _panels(stages: Sequence[StageFigures], badness: Callable[[StageFigures], Any]) -> list[Panel]:
    if len(stages) <= MOST_NAMED:
        return [Panel(canvas.rows([stage.where for stage in stages]), stages, named=True)]
    worst = sorted(stages, key=badness, reverse=True)[:WORST_NAMED]
    overview = Panel(canvas.plot(1.7), stages, named=False)
    return [overview, Panel(canvas.rows([stage.where for stage in worst]), worst, named=True)]


def error_charts(stages: Sequence[StageFigures], limit: float | None, flagged: Collection[str]) -> list[Markup]:
    """An error over the limit is drawn hollow unless the audit `flagged` that stage."""
    every_error = [getattr(stage, name) or 0 for stage in stages for name in ERRORS]
    finite = [error for error in every_error if math.isfinite(error)]
    top = 3 * min(max(*finite, limit or 0, 10), MOST_ERROR)
    charts = []
    for panel in _panels(stages, lambda stage: (stage.where in flagged, stage.error)):
        cleared = np.array([stage.where not in flagged for stage in panel.stages])
        for name, (label, marker, colour) in ERRORS.items():
            errors = np.array([getattr(stage, name) for stage in panel.stages], np.float64)
            errors = np.where(np.isfinite(errors), np.clip(errors, LEAST_ERROR, MOST_ERROR), np.nan)
            excused = cleared & (errors > (limit or math.inf))
            panel.points(np.where(excused, np.nan, errors), marker, colour, label)
            panel.points(np.where(excused, errors, np.nan), marker, colour, "", hollow=True)
        broken = np.array([top if math.isinf(stage.error) else np.nan for stage in panel.stages])
        panel.points(broken, "X", canvas.ALARM, "not finite")
        panel.point_out(flagged)
        if limit:
            panel.limit(limit, f"limit, {limit:g}")
        charts.append(panel.finish("error in roundoffs", LEAST_ERROR / 1.5, top * 1.6))
    return charts


def compared_errors_chart(errors: Sequence[tuple[str, str, dict[str, float]]]) -> Markup:
    """Draws the output errors of the worst layers under several policies, each with its label and its colour."""
    worst: dict[str, float] = {}
    for _, _, by_layer in errors:
        for where, error in by_layer.items():
            worst[where] = max(worst.get(where, 0), math.inf if math.isnan(error) else error)
    shown = set(sorted(worst, key=worst.__getitem__, reverse=True)[:WORST_NAMED])
    names = [where for where in worst if where in shown]
    top = 3 * min(max([10, *filter(math.isfinite, worst.values())]), MOST_ERROR)
    axes = canvas.rows(names)
    shifts = np.linspace(-0.2, 0.2, len(errors)) if len(errors) > 1 else [0]
    for (label, colour, by_layer), shift in zip(errors, shifts, strict=True):
        rows = np.array([row for row, where in enumerate(names) if where in by_layer], int)
        values = np.array([by_layer[names[row]] for row in rows])
        finite = np.isfinite(values)
        axes.plot(values[finite].clip(LEAST_ERROR, MOST_ERROR), rows[finite] + shift, "o", color=colour, label=label)
        axes.plot(np.full((~finite).sum(), top), rows[~finite] + shift, "X", color=colour, markersize=7, mew=0)
    return Panel(axes, (), named=True).finish("error of the output, in roundoffs", LEAST_ERROR / 1.5, top * 1.6)


def range_charts(stages: Sequence[StageFigures], form: Format) -> list[Markup]:
    def strain(stage: StageFigures) -> float:
        """Gives a figure that is above 1 where the stage's values leave the format's normal range."""
        return max(stage.reach / form.largest, form.smallest_normal / stage.smallest)

    def colour(stage: StageFigures) -> str:
        if stage.reach > form.largest or stage.smallest < form.smallest_subnormal:
            return canvas.ALARM
        return canvas.SECOND if stage.smallest < form.smallest_normal else canvas.CANDIDATE

    drawn = [stage for stage in stages if 0 < stage.smallest <= stage.largest < math.inf]
    if not drawn:
        return []
    low = min(form.smallest_subnormal, *(stage.smallest for stage in drawn))
    high = max(form.largest, *(stage.reach for stage in drawn))
    room = (high / low) ** 0.04
    charts = []
    for panel in _panels(drawn, strain):
        ends = np.array([(stage.smallest, stage.largest) for stage in panel.stages])
        panel.spans(ends[:, 0], ends[:, 1], list(map(colour, panel.stages)))
        inside = np.array([stage.overflowed or np.nan for stage in panel.stages])
        panel.points(inside, "X", canvas.ALARM, "inside the layer")
        panel.point_out([stage.where for stage in drawn if stage.reach > form.largest])
        panel.limit(form.smallest_subnormal, "rounds to zero", canvas.REFERENCE)
        panel.limit(form.smallest_normal, "loses digits", canvas.SECOND, ":")
        panel.limit(form.largest, f"overflows {form.name}")
        charts.append(panel.finish("size of values", low / room, high * room))
    return charts
