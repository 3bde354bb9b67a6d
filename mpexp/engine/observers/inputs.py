"""Observes the cast of the model's inputs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mpexp.engine import measures
from mpexp.engine.bench import Record
from mpexp.engine.limits import ROUNDING, deserves_a_look
from mpexp.engine.observers.stage import StageMeasurer
from mpexp.observations import INPUT, Doubt, Observation, Quantity, Replay


def observe_input(measurer: StageMeasurer, stages: Sequence[Record]) -> Iterator[Observation]:
    """A column's error is weighed against its variation, since that is what the model learns from."""
    named, format_, snapshot = measurer.paired.cast_inputs(), measurer.format, measurer.scene.snapshot
    if not named:
        return
    arrays = given = [array for _, array in named]
    # Infinity serves as well as a huge value for a mask, or for an outlier that is clipped at once.
    only_masks = max(array.max() for array in given) < format_.largest
    if math.isfinite(measurer.candidate_loss) and (only_masks or _readers_are_unharmed(stages, format_.roundoff)):
        arrays = [np.clip(array, -format_.largest, format_.largest) for array in given]
    error = measures.worst_error(arrays, [format_.round(array) for array in arrays], [0.0] * len(arrays))
    spreads = [measures.spread_error(array, format_) for array in arrays]
    worst = max(range(len(arrays)), key=lambda index: spreads[index][1])
    column, spread = spreads[worst]
    name = f"the input `{named[worst][0]}`" if named[worst][0] else "the input"
    detail = f"The cast harms column {column} of {name} most."
    replay = Replay(
        INPUT.path,
        error / format_.roundoff,
        None,
        None,
        *measures.value_range(given, format_),
        role=INPUT.kind,
        snapshot=snapshot,
        worst_channel=column,
        worst_channel_error=spread / format_.roundoff,
    )
    # A cast has no arithmetic of its own, so all its error is floor.
    yield Observation(INPUT, snapshot, Quantity.OUTPUT, error, floor=error, detail=detail, replay=replay)
    doubt = Doubt.ONE_MEASURE
    yield Observation(INPUT, snapshot, Quantity.COLUMN, spread, floor=spread, doubt=doubt, detail=detail, replay=replay)


def _readers_are_unharmed(stages: Sequence[Record], roundoff: float) -> bool:
    outputs = [one for one in stages if isinstance(one, Observation) and one.quantity == Quantity.OUTPUT]
    readers = [one for one in outputs if one.replay and INPUT.path in one.replay.sources]
    return bool(readers) and not any(one.matters and deserves_a_look(one.error, ROUNDING * roundoff) for one in readers)
