"""The picture of one calibration, and that of a sweep of them."""

import io
import math

import numpy as np
from markupsafe import Markup

from mpexp.calibration.result import Calibration
from mpexp.reports import canvas
from mpexp.sweeps.calibrations import CalibrationRow

LEAST, MOST = 1e-3, 1e7
"""An exact result and a non-finite one are drawn at these ends."""


def _series(result: Calibration) -> list[tuple[str, np.ndarray, str]]:
    """A name, each trial's difference over its allowance, and a colour."""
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
    """The layer should lie left of the line, and every planted bug right of it. None if the layer never ran."""
    if not (series := _series(result)):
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


def tolerance_chart(rows: list[CalibrationRow]) -> Markup | None:
    """Each seed's tolerance. None if there is none above zero."""
    rows = [row for row in rows if row.tolerance and any(row.tolerance.values())]
    if not rows:
        return None
    axes = canvas.rows([row.name for row in rows])
    seeds = [(index, (one.calibration or {})["tolerance"]) for index, row in enumerate(rows) for one in row.outcomes]
    for name, marker, colour, shift in (("rtol", "o", canvas.CANDIDATE, -0.13), ("atol", "s", canvas.SECOND, 0.13)):
        if points := [(tolerance[name], index + shift) for index, tolerance in seeds if tolerance[name] > 0]:
            axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=4.5, label=name)
    values = [value for _, tolerance in seeds for value in tolerance.values() if value > 0]
    low, high = min(values) / 3, max(values) * 3
    axes.set(xscale="log", xlim=(low, high), xlabel="tolerance of the output")
    canvas.logarithmic(axes.xaxis, math.log10(high / low))
    return canvas.svg(axes)
