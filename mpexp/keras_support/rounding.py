"""Rounds a float32 tensor in blocks that share a scale, with operations that compile on every backend.

Scales and steps are read off the bits of a float32. A logarithm would be slower, and wrong next to a power of two.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp.formats.floats import Format, format_of
from mpexp.formats.recipes import ELEMENTS, WHOLE_AXIS, Rounding

MAGNITUDE, EXPONENT, MANTISSA = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF
SMALLEST_NORMAL = MANTISSA + 1
"""The bits of 2**-126. XLA takes a smaller float32 for zero, so no scale goes under it."""
MIXERS = ((-1640531535, 15), (-2048144789, 13), (-1028477387, 16))
"""The odd multipliers and the shifts of an integer hash."""
NOISE_BITS = 16


def rounded(values: Any, rounding: Rounding, axis: int, salt: Any = 0) -> Any:
    """Gives `values` (..., rows, columns) as the format holds them, with blocks along `axis`, which is -1 or -2.

    A NaN makes its whole block NaN. Stochastic rounding draws from the values themselves and from `salt`, an int32.
    """
    *leading, rows, columns = ops.shape(values)
    height = _block_length(rounding, rows) if axis == -2 or rounding.square else 1
    width = _block_length(rounding, columns) if axis == -1 or rounding.square else 1
    whole = padded(padded(values, -2, height), -1, width)
    *_, all_rows, all_columns = shape = ops.shape(whole)
    blocks = ops.reshape(whole, (*leading, all_rows // height, height, all_columns // width, width))

    format_ = format_of(rounding.dtype)
    # As integers, magnitudes keep their order and a NaN is the largest. A maximum of floats may drop it.
    bits = _bits(blocks)
    largest = ops.max(bits & MAGNITUDE, axis=(-3, -1), keepdims=True)
    divisor, factor = _scales(largest, rounding.scale, format_)
    noise = _noise(bits, salt) if rounding.rounding == "stochastic" else None
    result = ops.reshape(to_elements(blocks / divisor, format_, noise) * factor, shape)
    return result if whole is values else result[..., :rows, :columns]


def to_elements(values: Any, format_: Format, noise: Any = None) -> Any:
    """Saturates, and rounds to nearest with ties to even. With `noise` from 0 up to 1, it rounds stochastically."""
    values = _clipped(values, -format_.largest, format_.largest)
    binade = _clipped(_floats(_bits(values) & EXPONENT), format_.smallest_normal)
    step = binade * (2 * format_.roundoff)
    steps = values / step
    return (ops.round(steps) if noise is None else ops.floor(steps + noise)) * step


def padded(values: Any, axis: int, multiple: Any) -> Any:
    """Appends zeros along the axis, up to a multiple. Gives `values` itself where none are known to be needed."""
    length = ops.shape(values)[axis]
    if isinstance(multiple, int) and (multiple == 1 or (isinstance(length, int) and length % multiple == 0)):
        return values
    widths = [[0, 0] for _ in values.shape]
    widths[axis][1] = -length % multiple
    return ops.pad(values, widths)


def digest(values: Any) -> Any:
    """Gives an int32 that changes with any of the values. Unlike a sum of floats, it does not depend on their order."""
    return ops.sum(_bits(values))


def _block_length(rounding: Rounding, length: Any) -> Any:
    """The length of an axis is a tensor where TensorFlow learns it only as the step runs."""
    if rounding.block == WHOLE_AXIS:
        return max(length, 1) if isinstance(length, int) else ops.maximum(length, 1)
    return min(int(rounding.block), max(length, 1)) if isinstance(length, int) else rounding.block


def _scales(largest: Any, rule: str, format_: Format) -> tuple[Any, Any]:
    """From the bits of each block's largest magnitude, gives what divides the block and what then multiplies it."""
    if rule in ("ceil", "floor"):
        top = int(np.float32(format_.largest).view(np.int32))
        # This carries into the exponent just where the mantissa is beyond that of the format's largest value.
        carry = MANTISSA - (top & MANTISSA) if rule == "ceil" else 0
        exponent = ((largest + carry) & EXPONENT) - ((top & EXPONENT) - int(np.float32(1).view(np.int32)))
        scale = _floats(_clipped(exponent, SMALLEST_NORMAL))
        return scale, ops.where(largest > EXPONENT, math.nan, scale)
    scale = _floats(largest) / format_.largest
    if rule in ELEMENTS:
        of_scales = format_of(ELEMENTS[rule])
        of_tensor = _floats(ops.max(largest, keepdims=True)) / (format_.largest * of_scales.largest)
        scale = to_elements(scale / _above_zero(of_tensor), of_scales) * of_tensor
    return _above_zero(scale), scale


def _above_zero(scale: Any) -> Any:
    """It may drop a NaN, which the factor that multiplies the block still has."""
    return _clipped(scale, format_of("float32").smallest_normal)


def _clipped(values: Any, least: float, most: float | None = None) -> Any:
    if keras.backend.backend() == "torch":
        # Keras would first make a tensor of each bound, which costs an eager step more than the clipping.
        return values.clamp(least, most)
    return ops.maximum(values, least) if most is None else ops.clip(values, least, most)


def _noise(bits: Any, salt: Any) -> Any:
    """Hashes each value's place. So a step needs no random state, and a resumed or replayed one draws the same."""
    shape = ops.shape(bits)
    mixed = ops.reshape(ops.arange(math.prod(shape), dtype="int32"), shape) + (ops.sum(bits) + salt)
    for multiplier, shift in MIXERS:
        mixed = mixed * multiplier
        mixed = mixed ^ ops.right_shift(mixed, shift)
    return (ops.cast(mixed & (2**NOISE_BITS - 1), "float32") + 0.5) / 2**NOISE_BITS


def _bits(values: Any) -> Any:
    return ops.view(values, "int32")


def _floats(bits: Any) -> Any:
    return ops.view(bits, "float32")
