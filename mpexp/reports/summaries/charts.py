"""These charts show one calibration, the tolerances of a sweep of them, and the loss ratios of a sweep of audits."""

import io
import math
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import NullLocator

from mpexp.calibration.result import Calibration
from mpexp.reports.charts import canvas
from mpexp.sweeps.calibrations import CalibrationRow
from mpexp.sweeps.comparison import Comparison

VERDICT_COLOURS = {"pass": "#15803d", "inconclusive": canvas.SECOND, "fail": canvas.ALARM, "error": canvas.ALARM}
LEAST, MOST = 1e-3, 1e7
"""An exact result and a non-finite one are drawn at these ends."""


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
        figure, stream = axes.figure, io.BytesIO()
        figure.legend(loc="upper right", ncols=3, borderpad=0, handlelength=1, columnspacing=1.2)
        figure.text(0.01, 0.99, f"{result.operator}, {result.policy}", va="top", weight="bold")
        figure.savefig(stream, format="png", dpi=130)  # type: ignore[union-attr]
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
