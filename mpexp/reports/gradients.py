"""What is kept of both trainings' gradient norms, to draw them later."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpexp.evidence import Run

MOST_LAYERS = 12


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
    ratios: dict[str, float]
    """The candidate's mean norm over float32's, on the steps that both have, of the layers that differ most."""

    @staticmethod
    def from_dict(content: dict[str, Any]) -> "GradientFigures":
        lists = (list(map(float, content[name])) for name in ("baseline", "candidate", "skipped", "broken"))
        baseline, candidate, skipped, broken = lists
        ratios = {where: float(ratio) for where, ratio in content["ratios"].items()}
        return GradientFigures(baseline, candidate, skipped, broken, ratios)


def distance(ratio: float) -> float:
    """Gives how far a ratio lies from 1 on a logarithmic scale, in either direction."""
    return abs(math.log(ratio)) if ratio else math.inf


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
    shared = np.flatnonzero(np.isfinite(candidate_norms[:count]) & np.isfinite(reference[: len(candidate_norms)]))
    return GradientFigures(
        baseline=means(reference),
        candidate=means(candidate_norms),
        skipped=totals(skipped).tolist(),
        broken=totals(~np.isfinite(candidate_norms) & ~skipped).tolist(),
        ratios=_ratios(baseline, candidate, shared) if candidate and candidate is not baseline and len(shared) else {},
    )


def _global_norms(run: Run) -> np.ndarray:
    norms = run.gradient_norms.reshape(len(run.losses), len(run.weight_names))
    return np.where(run.skipped, np.nan, np.linalg.norm(norms, axis=1))


def _ratios(baseline: Run, candidate: Run, steps: np.ndarray) -> dict[str, float]:
    reference, candidate_norms = _layer_norms(baseline, steps), _layer_norms(candidate, steps)
    ratios = {
        where: candidate_norms[where] / norm if norm else math.inf
        for where, norm in reference.items()
        if where in candidate_norms and (norm or candidate_norms[where])
    }
    return dict(sorted(ratios.items(), key=lambda item: -distance(item[1]))[:MOST_LAYERS])


def _layer_norms(run: Run, steps: np.ndarray) -> dict[str, float]:
    """Gives each layer's mean gradient norm over `steps`.

    Weights are pooled by layer, because one weight's gradient may be nothing but rounding, as that of a bias before a
    norm is.
    """
    weights = defaultdict(list)
    for index, name in enumerate(run.weight_names):
        weights[name.rpartition("/")[0]].append(index)
    norms = run.gradient_norms[steps]
    return {where: float(np.linalg.norm(norms[:, columns], axis=1).mean()) for where, columns in weights.items()}
