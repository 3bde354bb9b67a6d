"""Charts of how trainings went: losses, gradient norms and loss scaling. Several share one pair of axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mpexp.reports.charts import canvas
from mpexp.reports.traces import Curves, Traces

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
WIDEST, NARROWEST = 3.2, 1.1
"""Each line is narrower than the one under it, so that all show where they agree."""


@dataclass(frozen=True)
class Series:
    """The seeds of one training, which are drawn as their median and their range."""

    label: str
    colour: str
    seeds: Sequence[Traces]
    side: str = "candidate"
    """Either `baseline` or `candidate`."""

    @property
    def curves(self) -> list[Curves]:
        return [seed.curves for seed in self.seeds if seed.curves]

    @property
    def steps(self) -> np.ndarray:
        """Gives the steps of the longest training. A callback may have stopped other seeds sooner."""
        return np.array(max((curve.steps for curve in self.curves), key=lambda steps: steps[-1]))

    def values(self, part: str, name: str) -> np.ndarray:
        """Gives a list of each seed's `curves` or `gradients`, at the nearest of `steps`, as (seeds, points).

        It is NaN past the seed's end, and for what is not finite.
        """
        steps, rows = self.steps, []
        for seed in self.seeds:
            if seed.curves and getattr(seed, part):
                nearest = np.abs(np.subtract.outer(steps, seed.curves.steps)).argmin(axis=1)
                values = np.array(getattr(getattr(seed, part), name))[nearest]
                rows.append(np.where(steps <= seed.curves.steps[-1], values, np.nan))
        return np.where(np.isfinite(rows), rows, np.nan).reshape(-1, len(steps))


def _band(axes: Axes, steps: np.ndarray, values: np.ndarray, colour: str, label: str, width: float = 1.4) -> None:
    if len(values) > 1:
        axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=colour, alpha=0.15, linewidth=0)
    # A value between two gaps is the end of no line, and would not show.
    known = np.pad(np.isfinite(values).any(axis=0), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    dots: dict[str, Any] = {"marker": "o", "markersize": 2 + width, "markevery": alone.tolist()} if alone.any() else {}
    axes.plot(steps, np.nanmedian(values, 0), color=colour, label=label, linewidth=width, **dots)


def _together(series: Sequence[Series], part: str, quantity: str) -> Axes:
    axes, drawn = canvas.plot(2.0), []
    for one, width in zip(series, np.linspace(NARROWEST, WIDEST, len(series))[::-1], strict=True):
        values = one.values(part, one.side)
        if np.isfinite(values).any():
            _band(axes, one.steps, values, one.colour, one.label, width)
            drawn.append(values)
    _logarithmic_if_wide(axes, *drawn)
    axes.set(xlabel="step", ylabel=quantity)
    return axes


def loss_chart(series: Sequence[Series], repaired: Sequence[float] = ()) -> Markup:
    axes, candidates = _together(series, "curves", "training loss"), _candidates(series)
    if len(repaired) == len(series[0].steps):
        axes.plot(series[0].steps, repaired, color=canvas.THIRD, label="repaired", linewidth=1.1, linestyle=(0, (3, 1)))
    for one in candidates:
        gaps = [step for curve in one.curves for step in np.array(curve.steps)[~np.isfinite(curve.candidate)]]
        if gaps:
            whose, colour = (f"{one.label}: ", one.colour) if len(candidates) > 1 else ("", canvas.ALARM)
            axes.axvline(
                min(gaps), color=colour, linestyle="--", label=f"{whose}no finite loss at step {min(gaps):.0f}"
            )
    return canvas.svg(axes)


def _candidates(series: Sequence[Series]) -> list[Series]:
    return [one for one in series if one.side == "candidate"]


def gradient_chart(series: Sequence[Series]) -> Markup:
    """A step without a finite norm has no height, so it is marked along the top."""
    axes, candidates = _together(series, "gradients", "global gradient norm"), _candidates(series)
    for name, label, marker, colour in (
        ("skipped", "skipped", "v", canvas.SECOND),
        ("broken", "not finite, yet applied", "X", canvas.ALARM),
    ):
        for one in candidates:
            marked = one.steps[(one.values("gradients", name) > 0).any(axis=0)]
            if marked.size:
                style: dict[str, Any] = {"markersize": 5.5, "markeredgewidth": 0, "clip_on": False, "label": label}
                style["color"] = one.colour if len(candidates) > 1 else colour
                axes.plot(marked, np.ones(len(marked)), marker, transform=axes.get_xaxis_transform(), **style)
    axes.margins(y=0.1)
    return canvas.svg(axes)


def scale_chart(series: Sequence[Series]) -> Markup | None:
    """Draws the loss scales that moved, or gives None if none did."""
    axes, drawn = canvas.plot(1.3), []
    for one in _candidates(series):
        # Drawn as powers of two. A scale that has collapsed to zero sits at float32's smallest.
        powers = np.log2(np.maximum(one.values("curves", "loss_scale"), 2.0**-149))
        known = powers[np.isfinite(powers)]
        if known.size and np.ptp(known):
            _band(axes, one.steps, powers, one.colour, one.label)
            drawn += [known.min(), known.max()]
    if not drawn:
        return None
    axes.set(xlabel="step", ylabel="loss scale", ylim=(min(drawn) - 1.2, max(drawn) + 1.2))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda power, _: "2" + f"{power:.0f}".translate(SUPERSCRIPTS)))
    return canvas.svg(axes)


def logged_chart(logs: dict[int, dict[str, float]], name: str) -> Markup | None:
    """Draws what one training logged under `name`, beside its validation. Gives None if there is nothing."""
    axes, drawn = canvas.plot(2.0), []
    for key, label, colour in ((name, "training", canvas.CANDIDATE), (f"val_{name}", "validation", canvas.SECOND)):
        steps = sorted(step for step in logs if key in logs[step])
        if steps:
            values = np.array([[logs[step][key] for step in steps]])
            drawn.append(np.where(np.isfinite(values), values, np.nan))
            _band(axes, np.array(steps), drawn[-1], colour, label)
    if not drawn:
        return None
    if name == "headroom":
        axes.axhline(0, color=canvas.ALARM, linestyle="--", label="overflow")
    else:
        _logarithmic_if_wide(axes, *drawn)
    axes.set(xlabel="step", ylabel="doublings" if name == "headroom" else canvas.label(name))
    return canvas.svg(axes)


def _logarithmic_if_wide(axes: Axes, *values: np.ndarray) -> None:
    finite = np.concatenate([np.zeros(0), *(one[np.isfinite(one)] for one in values)])
    if finite.size and finite.min() > 0 and finite.max() > 10 * finite.min():
        axes.set_yscale("log")
        canvas.logarithmic(axes.yaxis, math.log10(finite.max() / finite.min()))
