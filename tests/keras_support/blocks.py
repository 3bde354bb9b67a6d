"""Awkward inputs for the rounding, and gfloat's answer to them."""

import math

import gfloat
import numpy as np
from gfloat import formats
from keras import ops

from mpexp.keras_support.rounding import rounded

ORACLES = {
    "e4m3": formats.format_info_ocp_e4m3,
    "e5m2": formats.format_info_ocp_e5m2,
    "e3m2": formats.format_info_ocp_e3m2,
    "e2m3": formats.format_info_ocp_e2m3,
    "e2m1": formats.format_info_ocp_e2m1,
}


def ours(values, rounding, axis=-1):
    return ops.convert_to_numpy(rounded(ops.convert_to_tensor(values), rounding, axis))


def awkward(columns=96):
    """Gives rows of many sizes, then zeros, outliers, ties, and the values around the top of a binade."""
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(8, columns)) * 10.0 ** rng.integers(-12, 12, (8, 1))
    sparse = rng.normal(size=columns) * (rng.random(columns) < 0.1)
    outliers = rng.normal(size=(2, columns)) * np.where(rng.random((2, columns)) < 0.05, 1e5, 1)
    ties = rng.integers(-64, 65, (4, columns)) / 16
    tops = [np.linspace(0.88, 0.99, columns), np.full(columns, 448.0), np.full(columns, -6.0), np.full(columns, 4.0)]
    return np.vstack([plain, np.zeros(columns), sparse, outliers, ties, *tops]).astype(np.float32)


def by_gfloat(values, rounding, axis=-1):
    """Rounds by a rule of powers of two. gfloat has the OCP rule itself, and takes the other as a function."""
    element, moved = ORACLES[rounding.elements], np.moveaxis(values.astype(np.float64), axis, -1)
    size = moved.shape[-1] if rounding.block == "axis" else rounding.block
    block_format = gfloat.BlockFormatInfo("block", element, size, formats.format_info_ocp_e8m0)

    def rounded_up(_, block):
        return 2.0 ** math.ceil(math.log2(np.abs(block).max() / element.max)) if block.any() else 1.0

    rule = gfloat.compute_scale_amax if rounding.scale == "floor" else rounded_up
    whole = np.pad(moved, ((0, 0), (0, -moved.shape[-1] % size)))
    blocks = [gfloat.quantize_block(block_format, block, rule) for block in whole.reshape(-1, size)]
    return np.moveaxis(np.reshape(blocks, whole.shape)[:, : moved.shape[-1]], -1, axis).astype(np.float32)
