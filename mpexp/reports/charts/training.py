"""Charts of how training went: losses, gradient norms and loss scaling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mpexp.reports.charts import canvas
from mpexp.reports.gradients import GradientFigures
from mpexp.reports.traces import Curves

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _steps(curves: Sequence[Curves]) -> np.ndarray:
    """Gives the steps of the longest training. A callback may have stopped other seeds sooner."""
    return np.array(max((curve.steps for curve in curves), key=lambda steps: steps[-1]))


def _over_seeds(curves: Sequence[Curves], name: str, figures: Sequence[GradientFigures] = ()) -> np.ndarray:
    """Gives each seed's value nearest to each of `_steps`, as (seeds, points).

    It is NaN past the seed's end, and for what is not finite.
    """
    steps, rows = _steps(curves), []
    for curve, source in zip(curves, figures or curves, strict=True):
        nearest = np.abs(np.subtract.outer(steps, curve.steps)).argmin(axis=1)
        rows.append(np.where(steps <= curve.steps[-1], np.array(getattr(source, name))[nearest], np.nan))
    return np.where(np.isfinite(rows), rows, np.nan)


def _band(axes: Axes, steps: np.ndarray, values: np.ndarray, colour: str, label: str, width: float = 1.4) -> None:
    if len(values) > 1:
        axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=colour, alpha=0.2, linewidth=0)
    # A value between two gaps is the end of no line, and would not show.
    known = np.pad(np.isfinite(values).any(axis=0), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    dots: dict[str, Any] = {"marker": "o", "markersize": 2 + width, "markevery": alone.tolist()} if alone.any() else {}
    axes.plot(steps, np.nanmedian(values, 0), color=colour, label=label, linewidth=width, **dots)


def loss_chart(curves: Sequence[Curves], policy: str, repaired: Sequence[float] = ()) -> Markup:
    steps, baseline, candidate = _steps(curves), _over_seeds(curves, "baseline"), _over_seeds(curves, "candidate")
    axes = canvas.plot(2.0)
    # Wider, so that float32 still shows under a candidate that matches it.
    _band(axes, steps, baseline, canvas.REFERENCE, "float32", 2.4)
    if policy != "float32" and np.isfinite(candidate).any():
        _band(axes, steps, candidate, canvas.CANDIDATE, policy, 1.1)
    if len(repaired) == len(steps):
        axes.plot(steps, repaired, color=canvas.THIRD, label="repaired", linewidth=1.1, linestyle=(0, (3, 1)))
    gaps = [step for curve in curves for step in np.array(curve.steps)[~np.isfinite(curve.candidate)]]
    if gaps:
        first = min(gaps)
        axes.axvline(first, color=canvas.ALARM, linestyle="--", label=f"no finite loss at step {first:.0f}")
    _logarithmic_if_wide(axes, baseline, candidate)
    axes.set(xlabel="step", ylabel="training loss")
    return canvas.svg(axes)


def logged_chart(logs: dict[int, dict[str, float]], name: str) -> Markup | None:
    """Draws one training's `loss` or `headroom`. Gives None if it was not logged."""
    steps = sorted(step for step in logs if name in logs[step])
    if not steps:
        return None
    values, axes = np.array([[logs[step][name] for step in steps]]), canvas.plot(2.0)
    _band(axes, np.array(steps), np.where(np.isfinite(values), values, np.nan), canvas.CANDIDATE, name)
    if name == "headroom":
        axes.axhline(0, color=canvas.ALARM, linestyle="--", label="overflow")
    else:
        _logarithmic_if_wide(axes, values)
    axes.set(xlabel="step", ylabel="bits" if name == "headroom" else "training loss")
    return canvas.svg(axes)


def _logarithmic_if_wide(axes: Axes, *values: np.ndarray) -> None:
    finite = np.concatenate(values)
    finite = finite[np.isfinite(finite)]
    if finite.size and finite.min() > 0 and finite.max() > 10 * finite.min():
        axes.set_yscale("log")
        canvas.logarithmic(axes.yaxis, math.log10(finite.max() / finite.min()))


def gradient_chart(curves: Sequence[Curves], gradients: Sequence[GradientFigures], policy: str) -> Markup:
    """A step without a finite norm has no height, so it is marked along the top. Both lists are of the same seeds."""
    steps = _steps(curves)
    baseline, candidate = (_over_seeds(curves, name, gradients) for name in ("baseline", "candidate"))
    axes = canvas.plot(2.0)
    _band(axes, steps, baseline, canvas.REFERENCE, "float32", 2.4)
    if policy != "float32" and np.isfinite(candidate).any():
        _band(axes, steps, candidate, canvas.CANDIDATE, policy, 1.1)
    for name, label, marker, colour in (
        ("skipped", "skipped", "v", canvas.SECOND),
        ("broken", "not finite, yet applied", "X", canvas.ALARM),
    ):
        seeds = zip(curves, gradients, strict=True)
        marked = sorted({curve.steps[at] for curve, figures in seeds for at in np.flatnonzero(getattr(figures, name))})
        if marked:
            style: dict[str, Any] = {
                "color": colour,
                "label": label,
                "markersize": 5.5,
                "markeredgewidth": 0,
                "clip_on": False,
            }
            axes.plot(marked, np.ones(len(marked)), marker, transform=axes.get_xaxis_transform(), **style)
    axes.margins(y=0.1)
    _logarithmic_if_wide(axes, baseline, candidate)
    axes.set(xlabel="step", ylabel="global gradient norm")
    return canvas.svg(axes)


def scale_chart(curves: Sequence[Curves]) -> Markup | None:
    """Draws the loss scale and the skipped steps, or gives None where no loss scaling took place."""
    steps, scales, skipped = _steps(curves), _over_seeds(curves, "loss_scale"), _over_seeds(curves, "skipped")
    if (np.nan_to_num(scales, nan=1) == 1).all():
        return None
    # Drawn as powers of two. A scale that has collapsed to zero sits at float32's smallest.
    powers = np.log2(np.maximum(scales, 2.0**-149))
    axes = canvas.plot(1.3, right=0.7)
    _band(axes, steps, powers, canvas.CANDIDATE, "loss scale")
    axes.set(xlabel="step", ylabel="loss scale", ylim=(np.nanmin(powers) - 1.2, np.nanmax(powers) + 1.2))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda power, _: "2" + f"{power:.0f}".translate(SUPERSCRIPTS)))
    twin = axes.twinx()
    assert isinstance(twin, Axes)
    _band(twin, steps, skipped, canvas.SECOND, "skipped steps, running total")
    most = max(np.nanmax(skipped), 3)
    twin.set(ylabel="skipped", ylim=(-0.08 * most, 1.15 * most))
    twin.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    twin.grid(visible=False)
    twin.spines["right"].set_visible(True)
    return canvas.svg(axes, twin)
