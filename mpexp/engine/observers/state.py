"""Observes the weights that change without being trained, such as averages, counters and offsets."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from mpexp.engine.bench import Bench, Record
from mpexp.engine.judge import FLOOR_FACTOR
from mpexp.engine.limits import MIN_ERROR_TO_INVESTIGATE, ROUNDING
from mpexp.evidence import Run
from mpexp.formats.closeness import norm, relative_error
from mpexp.observations import (
    NO_CAUSE,
    TRAIN_STEP,
    Kind,
    Mechanism,
    Observation,
    Place,
    Quantity,
    Snapshot,
    Unexamined,
    Weights,
)

SCALED = "It grows with the loss scale, as a sum of scaled gradients does, so float32 has nothing to compare it with."


def observe_drifts(bench: Bench, run: Run) -> Iterator[Record]:
    """Gives how each of them ends, against its change in float32. The floor is the drift of the trained weights."""
    baseline, spoilt = bench.baseline, bench.spoilt(run.final_state)
    changing = changing_states(baseline, run)
    floor = change_error(baseline, run, baseline.weight_names) if changing else None
    snapshot = Snapshot(Weights.TRAINED)
    for name in baseline.state_names:
        place = Place(Kind.STATE, name)
        if name in spoilt:
            origin, mechanism = updater_of(bench, name)
            yield Observation(place, snapshot, Quantity.DRIFT, math.inf, origin=origin, mechanism=mechanism)
        elif name in changing:
            error, change = change_error(baseline, run, [name]), norm(change_of(baseline, [name]))
            # Merely storing the right value costs a roundoff, however little it has changed.
            storing = MIN_ERROR_TO_INVESTIGATE * ROUNDING * bench.evidence.format.roundoff
            matters = error * change > storing * norm(baseline.final_state[name])
            yield Observation(place, snapshot, Quantity.DRIFT, error, floor, matters=matters)
        elif _holds_scaled_gradients(name, baseline, run):
            yield Unexamined(name, SCALED)
        else:
            yield Observation(place, snapshot, Quantity.DRIFT, 0.0, matters=False)


def observe_updates_in_layers(bench: Bench) -> Iterator[Observation]:
    """Gives each weight that a layer updates the worst error in that layer's updates."""
    for name in changing_states(bench.baseline, bench.run):
        updates = updates_of(bench, name)
        if updates:
            worst = _worst(updates)
            yield Observation(
                Place(Kind.STATE, name),
                worst.snapshot,
                Quantity.WEIGHT_UPDATE,
                worst.error,
                worst.floor,
                origin=worst.place.path,
                mechanism=worst.mechanism,
            )


def updates_of(bench: Bench, name: str) -> list[Observation]:
    """Gives the replayed updates of the innermost stage that holds this weight and updates any."""
    updates = bench.evidence.observed(Quantity.STATE)
    holders = [one for one in updates if name.startswith(f"{one.place.path}/") or one.place.kind == Kind.MODEL]
    return [one for one in holders if one.place == holders[0].place]


def updater_of(bench: Bench, name: str) -> tuple[str, Mechanism | None]:
    updates = updates_of(bench, name)
    if updates:
        return updates[0].place.path, _worst(updates).mechanism
    if bench.evidence.own_step:
        seen = (one.mechanism for one in bench.evidence.observed(Quantity.WEIGHT_UPDATE) if one.place.path == name)
        return TRAIN_STEP.path, next(filter(None, seen), None)
    return name.rpartition("/")[0], None


def _worst(updates: list[Observation]) -> Observation:
    """Gives the largest error, with the first cause that was found for any."""
    causes = (one.mechanism for one in updates if one.mechanism and one.mechanism.cause != NO_CAUSE)
    worst = max(updates, key=lambda one: one.error)
    is_explained = worst.mechanism and worst.mechanism.cause != NO_CAUSE
    return worst if is_explained else replace(worst, mechanism=next(causes, worst.mechanism))


def changing_states(reference: Run, run: Run) -> list[str]:
    """Names the weights that change in float32 without being trained, and whose change can be compared."""
    changed = [name for name in reference.state_names if reference.changed(name)]
    finite = [name for name in changed if norm(change_of(reference, [name])) < math.inf]
    return [name for name in finite if not _holds_scaled_gradients(name, reference, run)]


def change_of(run: Run, names: Iterable[str]) -> np.ndarray:
    return np.concatenate([np.ravel(run.final_state[name] - run.initial_state[name]) for name in names])


def change_error(reference: Run, run: Run, names: Iterable[str]) -> float:
    return relative_error(change_of(reference, names), change_of(run, names))


def _holds_scaled_gradients(name: str, reference: Run, run: Run) -> bool:
    if run.loss_scales.max() <= reference.loss_scales.max() or not run.changed(name):
        return False
    return FLOOR_FACTOR * norm(change_of(reference, [name])) < norm(change_of(run, [name])) < math.inf
