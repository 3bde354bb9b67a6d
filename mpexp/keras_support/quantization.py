"""Keras's float8 training: which layers take it, and the scales that they keep."""

from collections.abc import Mapping
from typing import TypeVar

import keras

from mpexp.errors import ModelError
from mpexp.formats.precisions import FLOAT8
from mpexp.keras_support import internals
from mpexp.keras_support.paths import layer_paths

MODE = FLOAT8.name
"""The one mode of `quantize` that can be trained."""
TENSORS = ("inputs", "kernel", "outputs_grad")
"""Each has a scale, which follows the largest magnitude in its history."""
SCALE_NAMES = tuple(f"{tensor}_{part}" for tensor in TENSORS for part in ("scale", "amax_history"))
_KINDS = (keras.layers.Dense, keras.layers.EinsumDense)

Value = TypeVar("Value")


def is_quantized(layer: keras.Layer) -> bool:
    return isinstance(layer, _KINDS) and layer.quantization_mode == MODE


def takes_quantization(layer: keras.Layer) -> bool:
    """Tells whether the layer can be quantized. A subclass cannot, since Keras would go round its `call`."""
    return type(layer) in _KINDS and not layer.lora_enabled and layer.dtype_policy.name == "mixed_bfloat16"


def quantized_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    return {path: layer for path, layer in layer_paths(model).items() if is_quantized(layer)}


def scale_paths(model: keras.Layer) -> dict[str, keras.Variable]:
    layers = quantized_layers(model).items()
    return {f"{path}/{name}": getattr(layer, name) for path, layer in layers for name in SCALE_NAMES}


def without_scales(by_path: Mapping[str, Value]) -> dict[str, Value]:
    """Leaves out the scales of quantized layers.

    Only a layer with all of `SCALE_NAMES` is quantized. Another's `kernel_scale` is an ordinary weight.
    """
    layers = {path.rpartition("/")[0] for path in by_path}
    groups = ({f"{layer}/{name}" for name in SCALE_NAMES} for layer in layers)
    scales = {path for group in groups if group <= by_path.keys() for path in group}
    return {path: value for path, value in by_path.items() if path not in scales}


def policy_over(name: str) -> str:
    """Gives the name of the Keras policy that quantizes a layer of this one."""
    return f"{MODE}_from_{name}"


def dequantize(layer: keras.Layer) -> None:
    """Float8 leaves the kernel as it is, so nothing is lost."""
    internals.resolve_policy_map(layer)
    internals.forget_quantization(layer, [getattr(layer, name) for name in SCALE_NAMES])
    layer.dtype_policy = layer.dtype_policy.name.removeprefix(policy_over(""))


def compute_name(layer: keras.Layer) -> str:
    return MODE if is_quantized(layer) else layer.compute_dtype


def require_quantized(model: keras.Model) -> None:
    if not quantized_layers(model):
        raise ModelError(
            "The model has no layer that float8 reaches. Keras quantizes only Dense and EinsumDense (so also "
            "attention), and neither a subclass, nor one with LoRA or a dtype= of its own. Use policy=mixed_bfloat16."
        )
