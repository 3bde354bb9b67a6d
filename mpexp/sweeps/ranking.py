"""Which configuration of a sweep did best, by one metric over its seeds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpexp.sweeps.groups import Group
from mpexp.sweeps.outcome import Outcome

USUAL_METRICS = ("val_accuracy", "val_loss", "final_loss", "loss")
DIRECTIONS = {
    "min": re.compile(r"loss|error|entropy|perplexity|divergence|hinge|(^|_)(r?mse|mae|mape|msle)$"),
    "max": re.compile(r"accuracy|precision|recall|iou|io_u|(^|_)(acc|auc|f1|r2)(_|$)"),
}


def direction(metric: str) -> str | None:
    """Whether the best value is the `min` or the `max`, if the name tells."""
    return next((mode for mode, names in DIRECTIONS.items() if names.search(metric.lower())), None)


@dataclass(frozen=True)
class Place:
    name: str
    mean: float
    spread: float | None
    """The standard deviation over the seeds. None for one seed."""
    lowest: float
    highest: float
    seeds: int
    run_id: str | None
    model: str | None
    """Both of the best seed."""


@dataclass(frozen=True)
class Ranking:
    metric: str
    mode: str
    places: tuple[Place, ...]
    """Best first."""


def metrics_of(outcome: Outcome) -> dict[str, float]:
    return outcome.report.metrics.get("candidate") or outcome.report.metrics.get("baseline", {})


def rank(groups: Sequence[Group], metric: str | None = None, mode: str = "auto") -> tuple[Ranking | None, list[str]]:
    """The groups whose seeds all have a finite value of the metric, and what a reader must be told."""
    logged = [set(metrics_of(outcome)) for group in groups for outcome in group.outcomes]
    metric = metric or next((name for name in USUAL_METRICS if logged and all(name in one for one in logged)), None)
    if metric is None or not any(logged):
        return None, []
    mode = (direction(metric) or "min") if mode == "auto" else mode
    places = [_place(group, metric, mode) for group in groups]
    ranked = sorted(filter(None, places), key=lambda place: place.mean, reverse=mode == "max")
    notes = []
    if unranked := [group.name for group, place in zip(groups, places, strict=True) if place is None]:
        choices = ", ".join(sorted(set.union(*logged)))
        notes.append(f"Not ranked, for want of a finite {metric}: {'; '.join(unranked)}. The runs have: {choices}.")
    data = {
        frozenset(item for item in one.outcomes[0].settings.items() if item[0].startswith("dataset")) for one in groups
    }
    if len({frozenset(item for item in one if item[0] != "dataset.batch_size") for one in data}) > 1:
        notes.append(
            "The ranked configurations have different dataset settings, so their scores may be of different rows."
        )
    return Ranking(metric, mode, tuple(ranked)) if ranked else None, notes


def _place(group: Group, metric: str, mode: str) -> Place | None:
    values = np.array([metrics_of(outcome).get(metric, math.nan) for outcome in group.outcomes], np.float64)
    if not np.isfinite(values).all():
        return None
    best = group.outcomes[values.argmax() if mode == "max" else values.argmin()]
    spread = float(values.std(ddof=1)) if len(values) > 1 else None
    low, high = float(values.min()), float(values.max())
    return Place(group.name, float(values.mean()), spread, low, high, len(values), best.report.run_id, best.model)
