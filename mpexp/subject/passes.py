"""One batch through both models, and the ways in which each of its calls can be run again."""

import math
from collections.abc import Iterator
from functools import cached_property, partial

import keras
import numpy as np

from mpexp.engine.stages import Way
from mpexp.engine.subject import Batch
from mpexp.evidence import State
from mpexp.keras_support import internals
from mpexp.keras_support.paths import input_names
from mpexp.keras_support.tensors import to_array
from mpexp.observations import Unexamined
from mpexp.subject.capture import LOSS, Call, Capture
from mpexp.subject.pair import CallPair
from mpexp.subject.runner import Runner


class CapturePair:
    """The engine's `PairedPass`."""

    def __init__(self, reference: Runner, candidate: Runner, state: State, batch: Batch, training: bool) -> None:
        reference.load(state)
        self._reference = Capture(reference, batch, training)
        self._capture_candidate = partial(_captured, candidate, state, batch, training)
        self.rows, self.reference_loss = self._reference.rows, self._reference.loss
        self._cast_inputs: dict[int, np.ndarray] = {}
        self._inputs = batch[0]

    @property
    def candidate_loss(self) -> float:
        return self._candidate.loss

    def stages(self) -> Iterator[tuple[str, list[Way]]]:
        for call in self._reference.sample():
            is_stand_in = call.key[0] == LOSS and not self._reference.runner.feed.trains
            if call.key not in self._candidate.calls or is_stand_in:
                continue
            whole = self._pair(call)
            for tensor, source, rounded in zip(whole.inputs, call.sources, whole.rounded, strict=True):
                if rounded and source == "input" and math.prod(tensor.shape):
                    self._cast_inputs[id(tensor)] = to_array(tensor)
            if call.key[0] == LOSS or not _only_wires_layers(whole.layer):
                yield whole.place.path, self._ways(whole)

    def last_call(self, where: str) -> CallPair | None:
        calls = [
            call for key, call in self._reference.calls.items() if key[0] == where and key in self._candidate.calls
        ]
        return self._pair(calls[-1]) if calls else None

    def cast_inputs(self) -> list[tuple[str, np.ndarray]]:
        """An input is known by its values, since Keras may have converted or reshaped it."""
        named = input_names(self._reference.runner.model, self._inputs)

        def name_of(values: np.ndarray) -> str:
            same = (name for name, given in named if np.array_equal(np.ravel(given).astype(np.float32), values.ravel()))
            return next(same, "")

        return [(name_of(values), values) for values in self._cast_inputs.values()]

    def unexamined(self) -> list[Unexamined]:
        failure = self._reference.no_gradients
        return [Unexamined("gradients", f"The layers were replayed without them. {failure}")] if failure else []

    @cached_property
    def _candidate(self) -> Capture:
        return self._capture_candidate()

    def _pair(self, call: Call, in_place: bool = False) -> CallPair:
        return CallPair(self._reference, self._candidate, call, in_place)

    def _ways(self, whole: CallPair) -> list[Way]:
        """A block runs between its layers if it can, then alone, then in its place in a forward pass."""
        call = whole.call

        def alone(only_clears: bool) -> CallPair:
            whole.only_clears = only_clears
            return _reproducing(whole) if only_clears else whole

        ways: list[Way] = []
        if call.children:
            ways.append(lambda: _reproducing(self._pair(self._reference.between(call))))
        # A user's layer may read what another left for it, so alone it can only be cleared.
        ways.append(partial(alone, only_clears=whole.definition is not None))
        return [*ways, partial(self._pair, call, in_place=True), partial(alone, only_clears=False)]


def _captured(runner: Runner, state: State, batch: Batch, training: bool) -> Capture:
    runner.load(state)
    return Capture(runner, batch, training)


def _reproducing(pair: CallPair) -> CallPair:
    if not pair.reproduces:
        raise LookupError("Float32 gives another result alone than in the model.")
    return pair


def _only_wires_layers(layer: keras.Layer) -> bool:
    graph = internals.graph_of(layer)
    return graph is not None and all(isinstance(operation, keras.Layer) for operation in graph.operations)
