"""The figures that someone who serves a model asks of a scan. They are reported, and no verdict rests on them."""

import time
from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from mpexp.engine.bench import Bench
from mpexp.engine.observers.shaking import inference_state
from mpexp.engine.observing import are_probabilities
from mpexp.engine.subject import Side

Figures = dict[str, float]


def serving_figures(bench: Bench) -> tuple[Figures, Figures]:
    """Gives float32's and the candidate's. Both predict as they would be served, in the usual mode."""
    state, sides = inference_state(bench)[1], (bench.reference, bench.candidate)
    seconds: list[list[float]] = [[], []]
    agreeing, decisions, changes = 0, 0, []

    def timed(side: Side, batch: tuple) -> dict[str, np.ndarray]:
        start = time.perf_counter()
        outputs = side.predict(batch, bench.baseline.execution)
        seconds[sides.index(side)].append(time.perf_counter() - start)
        return outputs

    for side in sides:
        side.load(state)
        side.predict(bench.subject.batches[0], bench.baseline.execution)  # This compiles.
        side.load(state)
    for batch in bench.subject.batches:
        reference, served = (timed(side, batch) for side in sides)
        for exact, found, is_probability in _scores(reference, served, bench.subject.outline.gives_logits):
            if bench.evidence.is_coarse and not is_probability:
                continue  # It may be an embedding, whose largest value is no prediction.
            agreeing += int((exact.argmax(axis=-1) == found.argmax(axis=-1)).sum())
            decisions += exact.size // exact.shape[-1]
            if is_probability:
                changes.append(np.abs(exact - found).max())
    baseline, candidate = (
        {"predict_seconds": float(np.median(taken)), "weight_bytes": float(side.variable_bytes)}
        for side, taken in zip(sides, seconds, strict=True)
    )
    if decisions:
        candidate["top_agreement"] = agreeing / decisions
    if changes:
        candidate["largest_probability_change"] = float(np.max(changes))
    return baseline, candidate


def _scores(
    exact: dict[str, np.ndarray], found: dict[str, np.ndarray], are_logits: bool | None
) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Gives each output that may score classes, and whether that is known well enough to give it as probabilities."""
    for name, values in exact.items():
        if (
            values.dtype.kind != "f"
            or values.ndim < 2
            or not values.size
            or values.shape != np.shape(found.get(name, ()))
        ):
            continue
        first, second = (np.asarray(side, np.float32) for side in (values, found[name]))
        is_binary, is_probability = values.shape[-1] == 1, are_probabilities(first)
        if is_binary:
            first, second = (
                np.concatenate([1 - one if is_probability else 0 * one, one], -1) for one in (first, second)
            )
        if is_probability:
            yield first, second, True
        elif are_logits:
            yield softmax(first, axis=-1), softmax(second, axis=-1), True
        elif are_logits is None and not is_binary:
            yield first, second, False
