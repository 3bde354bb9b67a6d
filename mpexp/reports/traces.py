"""Traces are the part of the evidence that is drawn. They are small enough to store with every job."""

import math
from dataclasses import MISSING, dataclass, fields
from typing import Any

import numpy as np

from mpexp.evidence import Evidence, LayerDtypes, stretch_starts
from mpexp.reports.gradients import GradientFigures, gradient_figures


@dataclass(frozen=True)
class Curves:
    """The curves of both trainings are cut at the `stretch_starts`.

    They hold NaN where the candidate has no value.
    """

    steps: list[float]
    baseline: list[float]
    candidate: list[float]
    """This and `baseline` hold the mean loss of each stretch."""
    loss_scale: list[float]
    """The lowest in each stretch."""
    skipped: list[float]
    """The running total."""


@dataclass(frozen=True)
class StageFigures:
    """The part of a `Replay` that is drawn."""

    where: str
    output_error: float
    gradient_error: float | None
    state_error: float | None
    largest: float
    smallest: float
    underflow_share: float
    overflowed: float | None = None
    """The largest value that float32 has where an operation of the stage overflows."""

    @property
    def reach(self) -> float:
        """Gives the largest magnitude that is known of the stage, inside it or in its output."""
        return max(self.largest, self.overflowed or 0)

    @property
    def error(self) -> float:
        """Gives the worst of the three errors. NaN counts as infinite."""
        errors = (self.output_error, self.gradient_error, self.state_error)
        return max((math.inf if math.isnan(error) else error for error in errors if error is not None), default=0.0)


@dataclass(frozen=True)
class Traces:
    curves: Curves | None = None
    gradients: GradientFigures | None = None
    stages: tuple[StageFigures, ...] = ()
    dtypes: tuple[LayerDtypes, ...] = ()


def traces_of(evidence: Evidence) -> Traces:
    names = [item.name for item in fields(StageFigures) if item.default is MISSING]
    overflowed: dict[str, float] = {}
    for one in evidence.observations:
        if one.replay and one.mechanism and one.mechanism.overflowed:
            overflowed[one.replay.where] = max(overflowed.get(one.replay.where, 0), one.mechanism.overflowed)
    stages = tuple(
        StageFigures(**{name: getattr(replay, name) for name in names}, overflowed=overflowed.get(replay.where))
        for replay in evidence.replays
    )
    count = len(evidence.baseline.losses)
    gradients = gradient_figures(evidence.baseline, evidence.candidate, stretch_starts(count)) if count else None
    return Traces(_curves(evidence), gradients, stages, evidence.dtypes)


def training_curves(losses: dict[int, float]) -> Curves | None:
    """Gives the curves of a training without a baseline, from its logged losses by step."""
    if not losses:
        return None
    logged = sorted(losses)
    steps = sorted({*(logged[start] for start in stretch_starts(len(logged))), logged[-1]})
    unknown = [math.nan] * len(steps)
    return Curves(list(map(float, steps)), unknown, [losses[step] for step in steps], unknown, unknown)


def _curves(evidence: Evidence) -> Curves | None:
    count, candidate = len(evidence.baseline.losses), evidence.candidate
    if not count:
        return None
    starts = stretch_starts(count)
    sizes = np.diff(starts, append=count)

    def padded(values: Any) -> np.ndarray:
        values = np.asarray(values, np.float64)[:count]
        return np.concatenate([values, np.full(count - len(values), np.nan)])

    def mean(values: Any) -> list[float]:
        with np.errstate(invalid="ignore", over="ignore"):
            return (np.add.reduceat(padded(values), starts) / sizes).tolist()

    return Curves(
        steps=mean(np.arange(count)),
        baseline=mean(evidence.baseline.losses),
        candidate=mean(candidate.losses if candidate else []),
        loss_scale=np.fmin.reduceat(padded(candidate.loss_scales if candidate else []), starts).tolist(),
        skipped=np.fmax.reduceat(padded(np.cumsum(candidate.skipped) if candidate else []), starts).tolist(),
    )
