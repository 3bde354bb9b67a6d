"""Which configuration of a sweep did best, by one metric over its seeds."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpexp.errors import MpexpError
from mpexp.sweeps.groups import Group
from mpexp.sweeps.outcome import Outcome

Directions = Mapping[str, str | None]
"""Whether each metric's `min` or `max` is best, as in `Outcome.directions`."""

USUAL_METRICS = ("val_accuracy", "val_loss", "final_loss", "loss")
TELLING_WORDS = {
    "min": re.compile(r"loss|errors?|(cross)?entropy|perplexity|divergence|hinge|r?mse|mae|mape|msle"),
    "max": re.compile(r"accuracy|acc|precision|recall|m?iou|auc|f1|r2"),
}
REVERSING_WORDS = {"neg", "negative", "minus", "inverse"}


def direction(metric: str, known: Sequence[Directions] = ()) -> str | None:
    """Tells whether a metric's best value is the `min` or the `max`, as Keras has it or else by its name.

    Gives None if nothing tells.
    """
    # Keras logs a metric after `val_` and the name of its output, which says nothing about the metric.
    names = [name for directions in known for name in directions if f"_{metric}".endswith(f"_{name}")]
    name = max(names, key=len, default=metric)
    modes = {directions.get(name) for directions in known} - {None}
    if modes:
        return modes.pop() if len(modes) == 1 else None
    words = re.split(r"[^a-z0-9]+", name.lower().replace("io_u", "iou"))
    if REVERSING_WORDS.intersection(words):
        return None
    told = (mode for word in reversed(words) for mode, pattern in TELLING_WORDS.items() if pattern.fullmatch(word))
    return next(told, None)


def require_direction(metric: str | None, mode: str, known: Sequence[Directions]) -> None:
    if metric and mode == "auto" and direction(metric, known) is None:
        raise MpexpError(_question(metric))


def _question(metric: str) -> str:
    return f"Is a high {metric} good or bad? Add rank.mode=max or rank.mode=min."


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
    """This and `run_id` are those of the best seed."""


@dataclass(frozen=True)
class Ranking:
    metric: str
    mode: str
    places: tuple[Place, ...]
    """The place of each ranked configuration, the best first."""


def metrics_of(outcome: Outcome) -> dict[str, float]:
    return outcome.report.metrics.get("candidate") or outcome.report.metrics.get("baseline", {})


def rank(groups: Sequence[Group], metric: str | None = None, mode: str = "auto") -> tuple[Ranking | None, list[str]]:
    """Ranks the groups whose seeds all have a finite value of the metric, and notes what a reader must be told."""
    is_chosen = metric is not None
    outcomes = [outcome for group in groups for outcome in group.outcomes]
    logged = [set(metrics_of(outcome)) for outcome in outcomes]
    if not any(logged):
        return None, []
    known, shared = [outcome.directions for outcome in outcomes], set.intersection(*logged)
    metric = metric or next((name for name in USUAL_METRICS if name in shared), None)
    if metric is None:
        return None, []
    notes = []
    if metric.rpartition("_")[2] == "loss" and _have_different_losses(outcomes):
        different = f"The configurations minimise different losses, so their {metric} cannot be compared."
        others = [name for name in sorted(shared, key=_held_out_first) if _is_a_score(name, known)]
        if is_chosen or not others:
            advice = "Give them a metric in common, as with train.metrics=[mae], and name it in rank.metric."
            return None, [f"No ranking. {different} {advice}"]
        metric, mode = others[0], "auto"
        notes.append(f"{different} They are ranked by {metric}.")
    best = direction(metric, known) if mode == "auto" else mode
    if best is None:
        return None, [f"No ranking. {_question(metric)}"]
    mode = best
    places = [_place(group, metric, mode) for group in groups]
    ranked = sorted(filter(None, places), key=lambda place: place.mean, reverse=mode == "max")
    unranked = [group.name for group, place in zip(groups, places, strict=True) if place is None]
    if unranked:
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


def _have_different_losses(outcomes: Sequence[Outcome]) -> bool:
    """Tells whether the outcomes minimised different losses.

    Where a stored outcome has no digest of its loss, the key `model.loss` is all that tells.
    """
    if all(outcome.loss for outcome in outcomes):
        return len({outcome.loss for outcome in outcomes}) > 1
    return len({outcome.settings.get("model.loss") for outcome in outcomes} - {None, "null"}) > 1


def _is_a_score(metric: str, known: Sequence[Directions]) -> bool:
    return "loss" not in metric.split("_") and direction(metric, known) is not None


def _held_out_first(metric: str) -> tuple[bool, str]:
    return not metric.startswith("val_"), metric


def _place(group: Group, metric: str, mode: str) -> Place | None:
    values = np.array([metrics_of(outcome).get(metric, math.nan) for outcome in group.outcomes], np.float64)
    if not np.isfinite(values).all():
        return None
    best = group.outcomes[values.argmax() if mode == "max" else values.argmin()]
    spread = float(values.std(ddof=1)) if len(values) > 1 else None
    low, high = float(values.min()), float(values.max())
    return Place(group.name, float(values.mean()), spread, low, high, len(values), best.report.run_id, best.model)
