"""Observes the metrics of `evaluate`, with the same weights on both sides."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from mpexp.engine.accounting import is_reported
from mpexp.engine.bench import Bench, Record, in_first_that_runs
from mpexp.engine.causes.explaining import explain
from mpexp.engine.floor import SHAKE, unstable
from mpexp.engine.limits import METRIC, deserves_a_look
from mpexp.engine.observers.scores import compare_scores
from mpexp.engine.observers.shaking import Shaker, inference_state, why_no_inference
from mpexp.evidence import State
from mpexp.formats.closeness import relative_error
from mpexp.observations import Kind, Observation, Place, Quantity, Snapshot, Unexamined
from mpexp.settings import Execution

SHAKES = 16


def observe_metrics(bench: Bench) -> Iterator[Record]:
    outline = bench.subject.outline
    reason = why_no_inference(bench)
    observations: list[Observation] = []
    if not reason and outline.can_evaluate and (outline.metrics or outline.own_test_step):
        reason = "The model's evaluate could not be compared."
        with bench.examining("evaluate", "It did not run in every mode."):
            # Keras's own metrics compute in float32, so no fusion can flatter them.
            modes = bench.unfused_first() if outline.own_metrics or outline.own_test_step else [bench.run.execution]
            compare = compare_scores if bench.evidence.is_coarse else _compare
            observations = in_first_that_runs(modes, partial(compare, bench))
            reason = None
    for name in outline.metrics:
        if not is_reported(name, observations):
            yield Unexamined(f"metric/{name}", reason or "The model's evaluate does not report it.")
    yield from observations


def _compare(bench: Bench, mode: Execution) -> list[Observation]:
    snapshot, state = inference_state(bench)
    exact, found = (bench.subject.metrics_at(side, state, mode) for side in (bench.reference, bench.candidate))
    errors = np.array([relative_error(exact[name], found[name]) for name in exact])
    open_ = np.array([deserves_a_look(error, METRIC) and not bench.fault_is_plain for error in errors], bool)
    is_unstable = unstable(errors, open_, partial(_shaken_errors, bench, state, exact, mode), SHAKES)
    bench.reference.load(state)
    observations = []
    for name, error, is_open, tips in zip(exact, errors.tolist(), open_, is_unstable.tolist(), strict=True):
        observation = _observation(bench, snapshot, name, error, exact, found)
        observations.append(
            _traced(bench, name, observation) if is_open and not tips else replace(observation, unstable=tips)
        )
    return observations


def _observation(bench: Bench, snapshot: Snapshot, name: str, error: float, exact: State, found: State) -> Observation:
    return Observation(
        Place(Kind.METRIC, f"metric/{name}"),
        snapshot,
        Quantity.METRIC,
        error,
        doubt=bench.inference_doubt,
        reference=float(np.mean(exact[name])),
        candidate=float(np.mean(found[name])),
    )


def _shaken_errors(bench: Bench, state: State, exact: State, mode: Execution, index: int, _: np.ndarray) -> np.ndarray:
    """A threshold inside a metric tips under any rounding, so this shows how far a shake moves float32's."""
    shaker = Shaker(bench, state)
    shaker.load_jittered(SHAKE, index)
    batches = [shaker.jittered(batch, SHAKE, index) for batch in bench.subject.scored_batches]
    modes = list(dict.fromkeys((bench.subject.quickest(mode), mode)))
    moved = in_first_that_runs(modes, partial(bench.reference.metrics, batches))
    return np.array([relative_error(exact[name], moved[name]) for name in exact])


def _traced(bench: Bench, name: str, observation: Observation) -> Observation:
    """Gives it a mechanism if the metric's own arithmetic is to blame, and not the outputs that it gets."""
    trace = bench.subject.trace_metric(bench.candidate, name)
    with bench.examining(f"metric/{name}/operations", "They could not be traced."):
        if relative_error(*trace.in_float32()) >= observation.error / 2:
            return observation
    found = explain(trace.trace, observation.error)
    return replace(observation, mechanism=replace(found, source=found.source or trace.source))
