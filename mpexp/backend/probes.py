"""Chooses the half-precision tensors of a training step whose largest magnitudes are followed."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import keras

from mpexp.formats.floats import HALF
from mpexp.keras_support.internals import intercepting_calls, sublayers
from mpexp.keras_support.paths import layer_paths
from mpexp.keras_support.tensors import dtype_of, floats_in

MAGNITUDES = "mpexp_magnitudes"
OUTPUT, CAST, MATRIX, SOFTMAX = "output", "cast", "matrix product", "softmax"
KINDS = {
    "square": ("square", "squareddifference", "var", "norm"),
    "power": ("pow", "integerpow"),
    "exponential": ("exp", "exp2", "expm1"),
    "product": ("mul", "prod", "reduceprod"),
    MATRIX: ("matmul", "batchmatmul", "batchmatmulv3", "einsum", "dotgeneral", "conv2d", "convgeneraldilated"),
    SOFTMAX: ("softmax", "logsoftmax"),
    "sum": ("sum", "reducesum", "cumsum"),
    "quotient": ("div", "realdiv", "divnonan", "reciprocal"),
    CAST: ("cast", "convertelementtype"),
}
"""The primitives whose result can be far larger than what a layer returns, or that hide such a one, by their kind."""
GROWING = {primitive: kind for kind, primitives in KINDS.items() for primitive in primitives}
NOT_GROWING = re.compile(r"keras\..*\.(pooling\.|reshaping\.|activations\.(relu|softmax)$)")
"""The modules of the layers that return nothing larger than what they are given, or than 1."""


class Probe(NamedTuple):
    where: str
    kind: str
    """`output`, or one of `KINDS` for a value inside the layer."""
    dtype: str
    index_in_layer: int


class Sighting(NamedTuple):
    layer: keras.Layer
    kind: str
    tensor: Any


class Probes:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.slots: dict[Probe, int] = {}
        """Each one's place among the magnitudes. Tracing a step adds to them."""
        self._paths: dict[int, str] = {}
        self._called: dict[int, keras.Layer] = {}
        self._thread = threading.local()
        self._hooks, self._users = ExitStack(), 0

    @contextmanager
    def following(self, call: Callable[[keras.Layer, Callable[[], Any]], Any]) -> Iterator[None]:
        """Sends this thread's layer calls through `call`. The replicas of a strategy enter and leave in any order."""

        def intercept(layer: keras.Layer, run: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
            follower = getattr(self._thread, "call", None)
            return follower(layer, lambda: run(*args, **kwargs)) if follower else run(*args, **kwargs)

        if not self._users:
            self._hooks.enter_context(intercepting_calls(intercept))
        self._users, self._thread.call = self._users + 1, call
        try:
            yield
        finally:
            self._users, self._thread.call = self._users - 1, None
            if not self._users:
                self._hooks.close()

    def arrange(self, sightings: Sequence[Sighting], dtype: Callable[[Any], str] = dtype_of) -> list[Any | None]:
        """Gives the tensor for each slot, if this step has one. A tensor belongs to the first layer that returns it."""
        paths = self._paths_of([seen.layer for seen in sightings])
        chosen: dict[int, Sighting] = {}
        for seen in _telling(sightings):
            earlier = chosen.get(id(seen.tensor))
            if id(seen.layer) in paths and (earlier is None or earlier.kind != OUTPUT):
                chosen[id(seen.tensor)] = seen
        counts: Counter[tuple[int, str]] = Counter()
        tensors = {}
        for layer, kind, tensor in chosen.values():
            probe = Probe(paths[id(layer)], kind, dtype(tensor), counts[id(layer), kind])
            counts[id(layer), kind] += 1
            tensors[self.slots.setdefault(probe, len(self.slots))] = tensor
        return [tensors.get(slot) for slot in range(len(self.slots))]

    def _paths_of(self, layers: list[keras.Layer]) -> dict[int, str]:
        """Gives the model's paths by `id`. An eager step asks every time, so only a new layer has them sought again."""
        if any(id(layer) not in self._called for layer in layers):
            self._called = {id(layer): layer for layer in layers}  # Holding a layer keeps its id taken.
            named = {self._model.name: self._model, **layer_paths(self._model)}
            self._paths = {id(layer): path for path, layer in named.items()}
        return self._paths


def _telling(sightings: Sequence[Sighting]) -> Iterator[Sighting]:
    """Leaves out the sightings whose magnitude another one shows, since each costs a pass over its tensor."""
    kinds: dict[int, list[str]] = {}
    for seen in sightings:
        of_the_layer = kinds.setdefault(id(seen.layer), [])
        if seen.kind != CAST:
            of_the_layer.append(seen.kind)
    previous = None
    for seen in sightings:
        layer = seen.layer
        is_plain_product = seen.kind == MATRIX and kinds[id(layer)] == [MATRIX, OUTPUT] and not sublayers(layer)
        drops_shares = isinstance(layer, keras.layers.Dropout) and isinstance(previous, keras.layers.Softmax)
        cannot_grow = bool(NOT_GROWING.match(type(layer).__module__)) or drops_shares
        if seen.kind != SOFTMAX and not is_plain_product and not (seen.kind == OUTPUT and cannot_grow):
            yield seen
        previous = layer if seen.kind == OUTPUT else previous


def half_tensors(outputs: Any) -> list[Any]:
    return [tensor for tensor in floats_in(outputs) if dtype_of(tensor) in HALF]


def growing_kind(layer: keras.Layer, primitive: str, shapes: Sequence[Sequence[int | None]]) -> str | None:
    """Says what to call a primitive of the layer whose result needs a probe of its own. `shapes` are its operands'."""
    kind = GROWING.get(primitive)
    constant = [all(size == 1 for size in shape) for shape in shapes]
    # A constant factor is a rescaling, or the huge number of a mask.
    if (primitive == "mul" and any(constant)) or (kind == "quotient" and constant[1:] == [True]) or all(constant):
        return None
    return None if kind != CAST and _only_activates(layer) else kind


def _only_activates(layer: keras.Layer) -> bool:
    """Keras's activations pass a large value on, or squash it so that an infinity does no harm. A softmax does not."""
    activation = getattr(layer, "activation", None) if type(layer).__module__.startswith("keras.") else None
    return activation not in (None, keras.activations.softmax, keras.activations.log_softmax)
