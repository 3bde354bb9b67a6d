"""Runs a layer in a coarse format on other operands than its own, for the experiments that find a cause."""

from functools import cache
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from mpexp.engine.stages import CoarseProduct, Operands
from mpexp.formats.closeness import relative_error
from mpexp.formats.precisions import PRECISIONS, Quantization
from mpexp.keras_support.emulation import emulated_in
from mpexp.keras_support.quantization import quantize
from mpexp.keras_support.tensors import dtype_of, is_float, to_array
from mpexp.subject.stage import Stage

ORDINARY_SIZE = 256
"""An ordinary layer has this many rows, inputs and outputs."""


def coarse_product_of(reference: Stage, candidate: Stage, inputs: list[Any], given: list[Any]) -> CoarseProduct:
    """`inputs` are the float arguments of float32's call, and `given` are the same as the candidate gets them."""
    layer = candidate.layer
    quantization = emulated_in(layer) or PRECISIONS[layer.quantization_mode].quantization
    assert quantization

    def operands() -> Operands:
        kernel = {"kernel": np.asarray(reference.layer.weights[0].numpy(), np.float32)}
        return {"input": to_array(inputs[0]).astype(np.float32), **kernel} if inputs else kernel

    def run(stage: Stage, usual: list[Any], changed: Operands) -> np.ndarray:
        arguments = [ops.cast(_tensor(changed["input"]), dtype_of(usual[0]))] if "input" in changed else usual
        if "kernel" not in changed:
            return stage.run(arguments).outputs[0]
        if stage is candidate and quantization.is_for_serving:
            return _of_a_twin(reference, layer, changed["kernel"], arguments)
        return stage.run(arguments, weights={id(stage.layer.weights[0]): _tensor(changed["kernel"])}).outputs[0]

    return CoarseProduct(
        operands,
        lambda changed: run(reference, inputs, changed),
        lambda changed: run(candidate, given, changed),
        usual_error(quantization),
    )


@cache
def usual_error(quantization: Quantization) -> float:
    """Measures the relative error of a layer whose inputs and weights are normally distributed."""
    inputs, kernel = np.random.default_rng(0).standard_normal((2, ORDINARY_SIZE, ORDINARY_SIZE), np.float32)
    layer = keras.layers.Dense(ORDINARY_SIZE, use_bias=False, kernel_initializer="zeros", dtype="float32", name="usual")
    layer.build(inputs.shape)
    layer.set_weights([kernel])
    quantize(layer, quantization)
    return relative_error(inputs @ kernel, to_array(layer(inputs)))


def _of_a_twin(reference: Stage, quantized: keras.Layer, kernel: np.ndarray, arguments: list[Any]) -> np.ndarray:
    """A layer with integer weights takes no other kernel, so a new one is quantized as it was."""
    original, call = reference.layer, reference.call
    twin = type(original).from_config(original.get_config())
    twin.build_from_config(original.get_build_config() or {"input_shape": None})
    twin.set_weights([kernel, *original.get_weights()[1:]])
    config = getattr(quantized, "quantization_config", None)
    twin.quantize(quantized.quantization_mode, **({"config": config} if config else {}))
    replacements = iter(arguments)
    leaves = [next(replacements) if is_float(leaf) else leaf for leaf in call.leaves]
    args, kwargs = tree.pack_sequence_as((call.args, call.kwargs), leaves)
    return to_array(twin(*args, **kwargs))


def _tensor(array: np.ndarray) -> Any:
    return ops.convert_to_tensor(array.astype(np.float32))
