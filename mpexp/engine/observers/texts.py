"""Observes a method that writes text, such as `generate`."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq

from mpexp.engine.bench import Bench, Record, candidate_runs
from mpexp.engine.judge import FLOOR_FACTOR
from mpexp.engine.limits import PREDICTION, deserves_a_look
from mpexp.engine.observers.shaking import Shaker, inference_state
from mpexp.observations import Kind, Observation, Place, Quantity, Unexamined

Texts = list[list[str]]
"""The words that the method added to each row."""


def observe_texts(bench: Bench) -> Iterator[Record]:
    """One tie that tips changes all the words after it. So the error is the chance that the next word differs."""
    method, mode = bench.subject.outline.text_method, bench.baseline.execution
    if method is None:
        return
    snapshot, state = inference_state(bench)
    bench.reference.load(state)
    exact = bench.reference.texts(mode)
    with candidate_runs(f"in {method}"):
        bench.candidate.load(state)
        found = bench.candidate.texts(mode)
    error, floor = _chance_of_parting(exact, found), None
    if deserves_a_look(error, PREDICTION):
        Shaker(bench, state).load_jittered(1, 0)
        floor = _chance_of_parting(exact, bench.reference.texts(mode))
    if floor is not None and FLOOR_FACTOR * floor >= 1:
        yield Unexamined(method, "Float32's own texts change as much under any rounding. Choose a greedy sampler.")
        return
    same = sum(first == second for first, second in zip(exact, found, strict=True))
    detail = f"{same:,} of {len(exact):,} texts from {method} are float32's, word for word."
    yield Observation(Place(Kind.PREDICT, method), snapshot, Quantity.TEXT, error, floor, detail=detail)


def _chance_of_parting(exact: Texts, found: Texts) -> float:
    pairs = list(zip(exact, found, strict=True))
    parted = sum(first != second for first, second in pairs)
    agreed = sum(sum(takewhile(bool, map(eq, first, second))) for first, second in pairs)
    return parted / (parted + agreed) if parted else 0.0
