"""Gives float8's scales the values that training would, where a replay or a scan has no training behind it."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from mpexp.evidence import State
from mpexp.keras_support.float8 import quantized_layers
from mpexp.keras_support.tensors import flat, floats_in
from mpexp.numerics.formats import E4M3, E5M2, format_of
from mpexp.replay.capture import Capture
from mpexp.training.batches import Batch
from mpexp.training.runner import Runner

GRADIENT_ROOM = 4.0
"""The gradient is seen after the activation, which on the way back can at most double it."""


def with_scales(state: State, reference: Runner, candidate: Runner, batches: Iterable[Batch], training: bool) -> State:
    """Keras starts every scale at 1, which says nothing about a run after its first two steps.

    Scales that are in `state`, that the builder brought or that are frozen stay as they are.
    """
    layers = {
        path: layer
        for path, layer in quantized_layers(candidate.model).items()
        if layer.inputs_scale.trainable
        and f"{path}/inputs_scale" not in state
        and not candidate.first_scales[f"{path}/inputs_amax_history"].any()
    }
    if not layers:
        return state
    reference.load(state)
    largest: dict[tuple[str, str], float] = defaultdict(float)
    for capture in (Capture(reference, batch, training) for batch in batches):
        sampled = {call.key for call in capture.sample()} if training else ()
        for (path, _), call in capture.calls.items():
            if path in layers:
                gradients = (call.key in sampled and capture.cotangents(call)) or []
                for tensor, values in ("inputs", floats_in((call.args, call.kwargs))), ("outputs_grad", gradients):
                    largest[path, tensor] = max(largest[path, tensor], _largest(flat(values)))
    scales = {}
    for path in layers:
        for tensor, size, limit in (
            ("inputs", largest[path, "inputs"], E4M3),
            ("kernel", _largest(flat([reference.layers[path].kernel])), E4M3),
            ("outputs_grad", GRADIENT_ROOM * largest[path, "outputs_grad"], E5M2),
        ):
            history = candidate.first_scales[f"{path}/{tensor}_amax_history"]
            scales[f"{path}/{tensor}_scale"] = np.array(size / format_of(limit).largest or 1.0, np.float32)
            scales[f"{path}/{tensor}_amax_history"] = np.full_like(history, size)
    return state | scales


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))
