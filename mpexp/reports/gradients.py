"""What is kept of both trainings' gradient norms, to draw them later."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from mpexp.evidence import Run


@dataclass(frozen=True)
class GradientFigures:
    """These figures describe the unscaled gradient norms.

    The lists hold one value for each stretch of steps of the outcome's `Curves`.
    """

    baseline: list[float]
    candidate: list[float]
    """The mean global norm over the steps where it is finite. NaN where there is no such step."""
    skipped: list[float]
    """How many of the candidate's steps the loss scaler dropped."""
    broken: list[float]
    """How many of its steps had no finite norm, and were applied all the same."""

    @staticmethod
    def from_dict(content: dict[str, Any]) -> "GradientFigures":
        return GradientFigures(*(list(map(float, content[item.name])) for item in fields(GradientFigures)))


def gradient_figures(baseline: Run, candidate: Run | None, starts: np.ndarray) -> GradientFigures:
    """`starts` are the first steps of the stretches. The candidate may have stopped early, or never started."""
    count = len(baseline.losses)

    def totals(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.pad(values[:count].astype(np.float64), (0, max(count - len(values), 0))), starts)

    def means(norms: np.ndarray) -> list[float]:
        with np.errstate(invalid="ignore"):
            return (totals(np.where(np.isfinite(norms), norms, 0)) / totals(np.isfinite(norms))).tolist()

    reference = _global_norms(baseline)
    candidate_norms = _global_norms(candidate) if candidate else np.zeros(0)
    skipped = candidate.skipped if candidate else np.zeros(0, bool)
    return GradientFigures(
        baseline=means(reference),
        candidate=means(candidate_norms),
        skipped=totals(skipped).tolist(),
        broken=totals(~np.isfinite(candidate_norms) & ~skipped).tolist(),
    )


def _global_norms(run: Run) -> np.ndarray:
    norms = run.gradient_norms.reshape(len(run.losses), len(run.weight_names))
    return np.where(run.skipped, np.nan, np.linalg.norm(norms, axis=1))
