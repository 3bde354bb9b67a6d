"""Draws the harm of a coarse format against the share of the model that stays in it."""

import math
from collections.abc import Sequence

from markupsafe import Markup
from matplotlib.ticker import PercentFormatter

from mpexp.reports.charts import canvas

LEAST_HARM = 0.05
"""A harm under this is drawn here, since the axis is logarithmic."""

Point = tuple[float, float, bool]
"""The share, the harm in margins, and whether the point holds."""


def trade_chart(points: Sequence[Point], offered: Point | None, share_title: str) -> Markup:
    top = 2 * max([2.0, *(harm for _, harm, _ in points if math.isfinite(harm))])

    def places(chosen: Sequence[Point]) -> tuple[list[float], list[float]]:
        return [share for share, _, _ in chosen], [min(max(harm, LEAST_HARM), top) for _, harm, _ in chosen]

    axes = canvas.plot(2.2)
    axes.plot(*places(points), color=canvas.REFERENCE)
    for holds, colour, label in (True, canvas.THIRD, "holds"), (False, canvas.ALARM, "fails"):
        chosen = [point for point in points if point[2] == holds]
        if chosen:
            axes.plot(*places(chosen), "o", color=colour, label=label)
    if offered:
        axes.plot(*places([offered]), "o", color=canvas.CANDIDATE, mfc="none", ms=13, label="the repair")
    axes.axhline(1, color=canvas.ALARM, linestyle="--", linewidth=1, label="the margin")
    axes.set(yscale="log", ylim=(LEAST_HARM / 1.3, top * 1.3), xlim=(-0.03, 1.03))
    axes.set(xlabel=f"share of the {share_title}", ylabel="harm, in margins")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    canvas.logarithmic(axes.yaxis, math.log10(top / LEAST_HARM))
    return canvas.svg(axes)
