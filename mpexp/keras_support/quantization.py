"""Which layers are quantized, in any of the three ways, and the scales that float8 keeps."""

from collections.abc import Mapping
from typing import TypeVar

import keras

from mpexp.errors import ModelError
from mpexp.formats.precisions import FLOAT8, Quantization
from mpexp.keras_support import internals
from mpexp.keras_support.emulation import emulate, emulated_in, stop_emulating
from mpexp.keras_support.integers import has_integers
from mpexp.keras_support.paths import layer_paths

MODE = FLOAT8.name
"""The one mode of `quantize` that can be trained."""
TENSORS = ("inputs", "kernel", "outputs_grad")
"""Each has a scale, which follows the largest magnitude in its history."""
SCALE_NAMES = tuple(f"{tensor}_{part}" for tensor in TENSORS for part in ("scale", "amax_history"))
_KINDS = (keras.layers.Dense, keras.layers.EinsumDense)

Value = TypeVar("Value")


def has_scales(layer: keras.Layer) -> bool:
    return isinstance(layer, _KINDS) and layer.quantization_mode == MODE


def is_quantized(layer: keras.Layer) -> bool:
    return has_scales(layer) or has_integers(layer) or emulated_in(layer) is not None


def takes_quantization(layer: keras.Layer) -> bool:
    """Tells whether the layer can take float8 or a recipe. A subclass cannot, since both go round its `call`."""
    return type(layer) in _KINDS and not layer.lora_enabled and layer.dtype_policy.name == "mixed_bfloat16"


def quantized_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    return {path: layer for path, layer in layer_paths(model).items() if is_quantized(layer)}


def layers_with_scales(model: keras.Layer) -> dict[str, keras.Layer]:
    return {path: layer for path, layer in layer_paths(model).items() if has_scales(layer)}


def scale_paths(model: keras.Layer) -> dict[str, keras.Variable]:
    layers = layers_with_scales(model).items()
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


def trained_under(layer: keras.Layer) -> Quantization | None:
    """Gives the layer's quantization, if that is one that can be trained, and so undone."""
    return FLOAT8 if has_scales(layer) else emulated_in(layer)


def quantize(layer: keras.Layer, quantization: Quantization) -> None:
    if quantization.recipe:
        emulate(layer, quantization)
    else:
        layer.quantize(quantization.name)


def dequantize(layer: keras.Layer) -> None:
    """Float8 and a recipe leave the kernel as it is, so nothing is lost."""
    if emulated_in(layer):
        stop_emulating(layer)
        return
    internals.resolve_policy_map(layer)
    internals.forget_quantization(layer, [getattr(layer, name) for name in SCALE_NAMES])
    layer.dtype_policy = layer.dtype_policy.name.removeprefix(policy_over(""))


def compute_name(layer: keras.Layer) -> str:
    if has_integers(layer):
        return layer.quantization_mode
    quantization = trained_under(layer)
    return quantization.name if quantization else layer.compute_dtype


def require_quantized(model: keras.Model, quantization: Quantization) -> None:
    if quantized_layers(model):
        return
    if quantization.is_for_serving:
        why = "Keras quantizes only Dense, EinsumDense (so also attention) and Embedding: no convolution or subclass."
    else:
        why = (
            "It covers only Dense and EinsumDense (so also attention), and neither a subclass, nor one with LoRA or a "
            "dtype= of its own."
        )
    raise ModelError(f"The model has no layer that {quantization.name} reaches. {why} Use policy=mixed_bfloat16.")
