"""The scales of quantized layers: what they are in a replay, and what a training would have made them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp.engine.stages import QuantizedProduct
from mpexp.evidence import Run, State
from mpexp.formats.floats import format_of
from mpexp.formats.precisions import FLOAT8
from mpexp.keras_support.quantization import layers_with_scales
from mpexp.keras_support.tensors import flat, floats_in, to_array
from mpexp.subject.capture import Capture
from mpexp.subject.runner import Runner
from mpexp.subject.stage import Stage
from mpexp.training.batches import Batch

NOT_TOLD = "because the layer is not told that it trains (give the model's call a training argument, and set it)"
GRADIENT_ROOM = 4.0
"""The gradient is seen after the activation, which on the way back can at most double it."""


def with_scales(state: State, reference: Runner, candidate: Runner, batches: Iterable[Batch], training: bool) -> State:
    """Keras starts every scale at 1, which says nothing about a run after its first two steps.

    Scales that are in `state`, that the builder brought or that are frozen stay as they are.
    """
    layers = {
        path: layer
        for path, layer in layers_with_scales(candidate.model).items()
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
            ("inputs", largest[path, "inputs"], FLOAT8.operands),
            ("kernel", _largest(flat([reference.layers[path].kernel])), FLOAT8.operands),
            ("outputs_grad", GRADIENT_ROOM * largest[path, "outputs_grad"], str(FLOAT8.gradients)),
        ):
            history = candidate.first_scales[f"{path}/{tensor}_amax_history"]
            scales[f"{path}/{tensor}_scale"] = np.array(size / format_of(limit).largest or 1.0, np.float32)
            scales[f"{path}/{tensor}_amax_history"] = np.full_like(history, size)
    return state | scales


def scale_growths(start: State, run: Run) -> dict[str, float]:
    """A kernel's scale follows the kernel's largest value, so in a sound step the two change by the same factor."""
    growths = {}
    for name in (name for name in start if name.endswith("/kernel_scale") and name not in run.weight_names):
        where = name.rpartition("/")[0]
        kernel = f"{where}/kernel"
        if kernel in run.weight_names and _largest(start[kernel]) and len(run.losses):
            expected = float(start[name]) * max(_largest(run.final_state[kernel]) / _largest(start[kernel]), 1.0)
            growths[where] = (float(run.final_state[name]) / expected) ** (1 / len(run.losses))
    return growths


def product_of(layer: keras.Layer, reference: Stage, inputs: Any, is_shared: bool) -> QuantizedProduct:
    """Describes the product of the candidate's `layer`, whose float32 twin runs in `reference`."""
    kernel = reference.layer.weights[0]

    def in_float32(given: np.ndarray, weights: np.ndarray) -> np.ndarray:
        tensors = [ops.convert_to_tensor(array.astype(np.float32)) for array in (given, weights)]
        return reference.run(tensors[:1], weights={id(kernel): tensors[1]}).outputs[0]

    operands = {"input": to_array(inputs), "kernel": to_array(kernel)}
    scales = {"input": float(to_array(layer.inputs_scale)), "kernel": float(to_array(layer.kernel_scale))}
    return QuantizedProduct(operands, scales, _origin_of_scales(layer, is_shared), in_float32)


def _origin_of_scales(layer: keras.Layer, is_shared: bool) -> str:
    if not to_array(layer.inputs_scale):  # It got zeros for the "gradient" that it lacks.
        return NOT_TOLD
    if not layer.inputs_scale.trainable:
        return "and a frozen layer's scale never leaves its start"
    if not to_array(layer.inputs_amax_history).any():
        return f"by a scale that never moved, {NOT_TOLD}"
    if is_shared:
        return "and Keras adds up the scales of a shared layer's calls, so that they grow at each step"
    return "by the largest value of earlier steps"


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))
