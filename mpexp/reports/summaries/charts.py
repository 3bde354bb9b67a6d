"""These charts show one calibration, the tolerances of a sweep of them, and how any other sweep ended."""

import io
import math
import re
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import NullLocator

from mpexp.calibration.result import Calibration
from mpexp.reports.charts import canvas
from mpexp.reports.colours import policy_colour
from mpexp.sweeps.calibrations import CalibrationRow
from mpexp.sweeps.comparison import Comparison
from mpexp.sweeps.ranking import Ranking

VERDICT_COLOURS = {"pass": "#15803d", "inconclusive": canvas.SECOND, "fail": canvas.ALARM, "error": canvas.ALARM}
LEAST, MOST = 1e-3, 1e7
"""An exact result and a non-finite one are drawn at these ends."""
MOST_RANKED, MOST_TICKS = 24, 8
NUMERIC_SETTING = re.compile(r"([^= ]+)=(-?\d+\.?\d*(?:e[-+]?\d+)?)")


def _series(result: Calibration) -> list[tuple[str, np.ndarray, str]]:
    """Gives for each row of the chart a name, each trial's difference over its allowance, and a colour."""
    series = []
    for prefix, validation in (("", result.validation), ("yours: ", result.given and result.given.validation)):
        if validation:
            series += [(prefix + name, values, canvas.CANDIDATE) for name, values in validation.excess.items()]
            series += [(prefix + name, values, canvas.SECOND) for name, values in validation.mutant_excess.items()]
    for name, one in result.quantities.items():
        if not one.tolerance:
            series.append((f"{name}, worst trial", np.array([one.error / one.limit]), canvas.ALARM))
    return series


def calibration_png(result: Calibration) -> bytes | None:
    """Draws a calibration.

    The layer should lie left of the line, and every planted bug right of it. Gives None if the layer never ran.
    """
    series = _series(result)
    if not series:
        return None
    legend = {canvas.CANDIDATE: "the layer", canvas.SECOND: "planted bugs", canvas.ALARM: "no tolerance"}
    with canvas.styled():
        axes = canvas.rows([name for name, _, _ in series])
        for row, (_, values, colour) in enumerate(series):
            low, middle, high = np.quantile(np.clip(values, LEAST, MOST), (0, 0.5, 1))
            axes.plot([low, high], [row, row], color=colour, linewidth=3, solid_capstyle="butt", alpha=0.45)
            axes.plot(middle, row, "o", color=colour, markersize=4, label=legend.pop(colour, None))
        axes.axvline(1, color=canvas.ALARM, linewidth=1, linestyle="--")
        axes.set_xscale("log")
        left, right = axes.get_xlim()
        canvas.logarithmic(axes.xaxis, math.log10(right / left))
        axes.set_xlabel("difference / allowance: range and median over trials")
        figure, stream = canvas.add_legend(axes), io.BytesIO()
        figure.text(0.01, 0.99, f"{result.operator}, {result.policy}", va="top", weight="bold")
        figure.savefig(stream, format="png", dpi=130)
    return stream.getvalue()


def tolerance_chart(rows: Sequence[CalibrationRow]) -> Markup | None:
    """Draws each seed's tolerance. Gives None if there is none above zero."""
    rows = [row for row in rows if row.tolerance and any(row.tolerance.values())]
    if not rows:
        return None
    axes = canvas.rows([row.name for row in rows])
    seeds = [(index, (one.calibration or {})["tolerance"]) for index, row in enumerate(rows) for one in row.outcomes]
    for name, marker, colour, shift in (("rtol", "o", canvas.CANDIDATE, -0.13), ("atol", "s", canvas.SECOND, 0.13)):
        points = [(tolerance[name], index + shift) for index, tolerance in seeds if tolerance[name] > 0]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=4.5, label=name)
    values = [value for _, tolerance in seeds for value in tolerance.values() if value > 0]
    low, high = min(values) / 3, max(values) * 3
    axes.set(xscale="log", xlim=(low, high), xlabel="tolerance of the output")
    canvas.logarithmic(axes.xaxis, math.log10(high / low))
    return canvas.svg(axes)


def ratio_chart(comparisons: Sequence[Comparison], margin: float) -> Markup | None:
    """Draws each comparison's loss over float32's, or gives None where none has a finite ratio."""
    ratios = [(one, one.loss_ratio or math.nan) for one in comparisons if one.policy != "float32"]
    ratios = [(one, ratio) for one, ratio in ratios if math.isfinite(ratio)]
    if not ratios:
        return None
    axes = canvas.rows([one.name for one, _ in ratios])
    ends = [1 - margin / 2, 1 + margin * 1.3]
    for row, (comparison, ratio) in enumerate(ratios):
        low, high = np.clip(comparison.interval or (ratio, ratio), 1e-9, 1e9)
        axes.plot([low, high], [row, row], color=VERDICT_COLOURS[comparison.verdict], linewidth=2.2)
        axes.plot([ratio], [row], "o", color=VERDICT_COLOURS[comparison.verdict], markersize=5.5)
        ends += [low, high]
    axes.axvline(1, color=canvas.REFERENCE, label="float32")
    axes.axvline(1 + margin, color=canvas.ALARM, linestyle="--", label=f"margin, {1 + margin:g}")
    if min(ends) > 0 and max(ends) > 8 * min(ends):
        axes.set_xscale("log")
        canvas.logarithmic(axes.xaxis, math.log10(max(ends) / min(ends)))
    else:
        axes.set_xlim(min(ends) - 0.05 * np.ptp(ends), max(ends) + 0.05 * np.ptp(ends))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("final loss over float32's")
    return canvas.svg(axes)


def ranking_chart(ranking: Ranking, comparisons: Sequence[Comparison]) -> Markup:
    """Draws the ranked metric against the key that was swept, or row by row unless that is one key of numbers."""
    by_name = {one.name: one for one in comparisons}
    ranked = [(by_name[place.name], place) for place in ranking.places]
    settings = [NUMERIC_SETTING.fullmatch(" ".join(one.overrides)) for one, _ in ranked]
    keys = {setting and setting[1] for setting in settings}
    if None in keys or len(keys) > 1:
        axes = canvas.rows([place.name for _, place in ranked[:MOST_RANKED]])
        for row, (one, place) in enumerate(ranked[:MOST_RANKED]):
            axes.plot([place.lowest, place.highest], [row, row], color=policy_colour(one.policy), linewidth=2.2)
            axes.plot([place.mean], [row], "o", color=policy_colour(one.policy), markersize=5.5)
        axes.set_xlabel(canvas.label(ranking.metric))
        return canvas.svg(axes)
    axes, swept = canvas.plot(2.0), np.array([float(setting[2]) for setting in settings if setting])
    for policy in dict.fromkeys(one.policy for one in comparisons):
        own = [index for index in swept.argsort() if ranked[index][0].policy == policy]
        places, colour = [ranked[index][1] for index in own], policy_colour(policy)
        if places:
            axes.plot(swept[own], [place.mean for place in places], "o-", color=colour, markersize=5, label=policy)
            axes.vlines(swept[own], [one.lowest for one in places], [one.highest for one in places], color=colour)
    if swept.min() > 0 and swept.max() >= 8 * swept.min():
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    if len(set(swept)) <= MOST_TICKS:
        axes.set_xticks(np.unique(swept), [f"{value:g}" for value in np.unique(swept)])
    axes.set(xlabel=canvas.label(str(keys.pop())), ylabel=canvas.label(ranking.metric))
    return canvas.svg(axes)
