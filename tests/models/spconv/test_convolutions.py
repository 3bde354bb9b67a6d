import keras
import numpy as np
import pytest
from keras import ops

from mpexp.data.clouds.tables import hierarchy
from mpexp.models.spconv import DownsamplingSpConv3DLayer, SubmanifoldSpConv3DLayer, UpsamplingSpConv3DLayer

SIDE, CHANNELS, FILTERS = 6, 3, 4
KINDS = ["submanifold", "wide", "down", "up"]


def case(kind, seed=0, **options):
    """A sparse layer with its tables, its dense twin, and the cells on the input and output side."""
    generator = np.random.default_rng(seed)
    occupied = generator.random((SIDE,) * 3) < generator.uniform(0.1, 0.6)
    fine = generator.permutation(np.argwhere(occupied))
    coarse = np.unique(fine // 2, axis=0)
    tables = hierarchy(fine, depths=2, window=2 if kind == "wide" else 1)
    down, up = tables.down[0], tables.up[0]
    if kind == "down":
        dense = keras.layers.Conv3D(FILTERS, 2, strides=2, use_bias=False)
        return DownsamplingSpConv3DLayer(FILTERS, **options), [down, up], dense, fine, coarse
    if kind == "up":
        dense = keras.layers.Conv3DTranspose(FILTERS, 2, strides=2, use_bias=False)
        return UpsamplingSpConv3DLayer(FILTERS, **options), [up, down], dense, coarse, fine
    dense = keras.layers.Conv3D(FILTERS, 5 if kind == "wide" else 3, padding="same", use_bias=False)
    return SubmanifoldSpConv3DLayer(FILTERS, **options), [tables.submanifold[0]], dense, fine, fine


def grounded(rows):
    return np.pad(rows, ((1, 0), (0, 0)))


def on_grid(cells, rows, side):
    grid = np.zeros((1, side, side, side, rows.shape[1]), np.float32)
    grid[(0, *cells.T)] = rows
    return grid


@pytest.mark.parametrize(("seed", "block_rows"), [(0, None), (1, 16), (2, 1024)])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_the_dense_convolution_forward_and_backward(kind, seed, block_rows, differentiate):
    sparse, tables, dense, sources, targets = case(kind, seed, block_rows=block_rows)
    generator = np.random.default_rng(seed)
    rows = generator.standard_normal((len(sources), CHANNELS), np.float32)
    # A gradient arrives at the ground row too, and must go nowhere.
    incoming = generator.standard_normal((1 + len(targets), FILTERS), np.float32)
    kernel = generator.standard_normal((tables[0].shape[1], CHANNELS, FILTERS), np.float32)
    grid = on_grid(sources, rows, SIDE // 2 if kind == "up" else SIDE)
    dense.build(grid.shape)
    layout = (0, 2, 1) if kind == "up" else (0, 1, 2)

    output, to_rows, to_kernel = differentiate(sparse, grounded(rows), tables, [kernel], incoming)
    dense_kernel = kernel.transpose(layout).reshape(dense.kernel.shape)
    dense_incoming = on_grid(targets, incoming[1:], SIDE // 2 if kind == "down" else SIDE)
    expected, to_grid, to_dense_kernel = differentiate(dense, grid, [], [dense_kernel], dense_incoming)

    np.testing.assert_allclose(output, grounded(expected[(0, *targets.T)]), atol=1e-4)
    np.testing.assert_allclose(to_rows, grounded(to_grid[(0, *sources.T)]), atol=1e-4)
    to_dense_kernel = to_dense_kernel.reshape(len(kernel), *to_dense_kernel.shape[3:]).transpose(layout)
    np.testing.assert_allclose(to_kernel, to_dense_kernel, atol=1e-4)


@pytest.mark.parametrize(("policy", "roundoff"), [("mixed_float16", 2**-11), ("mixed_bfloat16", 2**-8)])
def test_half_precision_stays_within_rounding_over_many_blocks(policy, roundoff, differentiate):
    generator = np.random.default_rng(0)
    table = hierarchy(np.argwhere(generator.random((40, 40, 8)) < 0.5), depths=1).submanifold[0]
    # Positive terms make a half-precision accumulator stall.
    features, incoming = (grounded(generator.random((len(table), 4), np.float32)) for _ in range(2))
    kernel = generator.random((27, 4, 4), np.float32)
    reference = differentiate(SubmanifoldSpConv3DLayer(4, block_rows=None), features, [table], [kernel], incoming)
    layer = SubmanifoldSpConv3DLayer(4, block_rows=64, dtype=policy)
    candidate = differentiate(layer, features, [table], [kernel], incoming)

    assert keras.backend.standardize_dtype(layer([features, table]).dtype) == policy.removeprefix("mixed_")
    for ours, exact in zip(candidate, reference, strict=True):
        assert np.linalg.norm(ours - exact) <= 2 * roundoff * np.linalg.norm(exact)


@pytest.mark.parametrize("kind", KINDS)
def test_the_ground_row_stays_zero_beside_infinities(kind):
    layer, tables, _, sources, _ = case(kind, kernel_initializer=keras.initializers.Constant(np.inf))
    output = ops.convert_to_numpy(layer([grounded(np.ones((len(sources), CHANNELS), np.float32)), *tables]))
    assert not np.isfinite(output[1:]).any()
    assert (output[0] == 0).all()


def test_a_missing_table_is_named():
    layer, tables, _, sources, _ = case("down")
    with pytest.raises(ValueError, match=r"takes \[features, down, up\]"):
        layer([np.zeros((1 + len(sources), CHANNELS), np.float32), tables[0]])
