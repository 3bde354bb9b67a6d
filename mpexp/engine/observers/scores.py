"""Observes the loss and the metrics in a coarse format, at the same weights on both sides. Only a worse one counts."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from mpexp.engine.bench import Bench, Record
from mpexp.engine.decisions import LEAST_PROBABILITY
from mpexp.engine.limits import METRIC, deserves_a_look
from mpexp.engine.observers.outputs import with_swapped_labels
from mpexp.engine.observers.shaking import inference_state
from mpexp.engine.subject import Batch, Side
from mpexp.formats.closeness import norm, relative_error
from mpexp.formats.floats import format_of
from mpexp.observations import LOSS, Doubt, Kind, Observation, Place, Quantity, Unexamined
from mpexp.settings import Execution

MOST_GROUPS = 16
"""The batches are scored in up to this many groups, to tell a worse score from noise."""
SIGNIFICANCE = 0.05
NO_LABELS = "The data has no labels, or the model has no compiled loss. So the verdict rests on the predictions alone."

Scores = dict[str, np.ndarray]


def observe_scanned_scores(bench: Bench) -> Iterator[Record]:
    if not bench.evidence.is_coarse:
        return
    subject = bench.subject
    if not subject.outline.scores_outputs or any(len(batch) < 2 or batch[1] is None for batch in subject.batches):
        yield Unexamined(LOSS.path, NO_LABELS)
        return
    with bench.examining(LOSS.path, "The model's evaluate did not run."):
        yield from compare_scores(bench, bench.baseline.execution)


def compare_scores(bench: Bench, mode: Execution) -> list[Observation]:
    """An audit's loss is left to the comparison of its two trainings."""
    (snapshot, state), batches = inference_state(bench), bench.subject.scored_batches
    sides, directions = (bench.reference, bench.candidate), bench.subject.metric_directions() | {"loss": "min"}

    def scores(side: Side, given: list[Batch]) -> Scores:
        side.load(state)
        return side.scores(given, mode)

    @cache
    def by_group() -> list[list[Scores]]:
        groups = [batches[start::MOST_GROUPS] for start in range(min(len(batches), MOST_GROUPS))]
        return [[scores(side, group) for side in sides] for group in groups]

    by_chance = cache(lambda: scores(bench.reference, with_swapped_labels(batches)))
    exact, found = (scores(side, batches) for side in sides)

    def error_in(name: str) -> float:
        best = _best_of(name, directions)
        if _is_cross_entropy(name, bench) and np.isfinite(found[name]).all():
            # A confident model's loss is near zero, and multiplies under a change that alters no prediction.
            return math.expm1(float(np.clip(np.mean(found[name] - exact[name]), 0, -math.log(LEAST_PROBABILITY))))
        error = _worsening(exact[name], found[name], best)
        if not deserves_a_look(error, METRIC) or error == math.inf:
            return error
        # Any other score is kept away from zero as a trained loss is, by a roundoff of what chance would give.
        return _worsening(exact[name], found[name], best, format_of("bfloat16").roundoff * norm(by_chance()[name]))

    def observation_of(name: str) -> Observation:
        error, doubt = error_in(name), bench.inference_doubt
        if deserves_a_look(error, METRIC) and error < math.inf and not doubt:
            changes = [float(np.mean(after[name] - before[name])) for before, after in by_group()]
            doubt = None if _is_more_than_noise(changes) else Doubt.FEW_ROWS
        return Observation(
            LOSS if name == "loss" else Place(Kind.METRIC, f"metric/{name}"),
            snapshot,
            Quantity.SCANNED_LOSS if name == "loss" else Quantity.METRIC,
            error,
            doubt=doubt,
            reference=float(np.mean(exact[name])),
            candidate=float(np.mean(found[name])),
            detail="perplexity" if _is_cross_entropy(name, bench) else "",
        )

    return [observation_of(name) for name in exact if name != "loss" or bench.evidence.is_scan]


def _is_cross_entropy(name: str, bench: Bench) -> bool:
    return bench.subject.outline.has_cross_entropy if name == "loss" else name.endswith("crossentropy")


def _best_of(name: str, directions: dict[str, str | None]) -> str | None:
    """With several outputs, Keras puts the output's name before the metric's."""
    known = [own for own in directions if f"_{name}".endswith(f"_{own}")]
    return directions[max(known, key=len)] if known else None


def _worsening(exact: np.ndarray, found: np.ndarray, best: str | None, margin: float = 0.0) -> float:
    """Gives a share of float32's value and the margin. Where it is not known which end is best, any change counts."""
    if best and np.isfinite(found).all():
        found = np.minimum(exact, found) if best == "max" else np.maximum(exact, found)
    return relative_error(exact, found, norm(exact) + margin)


def _is_more_than_noise(changes: list[float]) -> bool:
    """Near ties flip both ways, so their changes have a mean of zero. This is a one-sided t-test."""
    from scipy.stats import t

    if len(changes) < 2:
        return False
    error_of_the_mean = np.std(changes, ddof=1) / math.sqrt(len(changes))
    return not abs(np.mean(changes)) <= t.isf(SIGNIFICANCE, len(changes) - 1) * error_of_the_mean
