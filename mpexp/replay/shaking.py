"""Float32 on jittered weights and inputs: what any rounding could do to a result, whoever's it is."""

import numpy as np
from keras import tree

from mpexp.evidence import Run, State
from mpexp.numerics.formats import Format
from mpexp.training.batches import Batch
from mpexp.training.paired import jittered
from mpexp.training.runner import Runner

SHAKE = 4.0
"""Roundoffs. A value that rounding tips over a threshold is tipped by one such jitter in three."""
NUDGE = 1 / 64
"""Roundoffs. So small a jitter rarely tips anything, and gives the slope."""


class Shaker:
    def __init__(self, reference: Runner, baseline: Run, state: State, format_: Format) -> None:
        self._reference, self._baseline, self._state, self._format = reference, baseline, state, format_

    def shake_weights(self, roundoffs: float, index: int) -> None:
        """Loads them into the reference. Its random streams run on, so that each shake draws afresh."""
        state = jittered(self._baseline, roundoffs * self._format.roundoff, index, self._state)
        seeds = self._reference.seeds
        self._reference.load({name: value for name, value in state.items() if name not in seeds}, index + 1)

    def shaken(self, batch: Batch, roundoffs: float, index: int) -> Batch:
        """Values that the format holds exactly, such as flags and counts, stay as they are."""
        rng = np.random.default_rng(index)

        def shake(array: np.ndarray | None) -> np.ndarray | None:
            if array is None or array.dtype.kind != "f":
                return array
            size = roundoffs * self._format.roundoff * (self._format.round(array) != array)
            return (array * (1 + size * rng.standard_normal(array.shape))).astype(array.dtype)

        return tree.map_structure(shake, batch[0]), *batch[1:]
