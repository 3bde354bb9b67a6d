"""The formula of all three convolutions, `out[v] = sum over p of features[table[v, p]] @ kernel[p]`, in blocks."""

from collections.abc import Callable
from typing import Any

from keras import ops

Tensor = Any

BLOCK_ROWS = 1024
"""Rows gathered at a time. Their neighbourhoods stay in cache, and the whole gather is never in memory."""


def with_ground_row(rows: Tensor) -> Tensor:
    """Pads `(rows, channels)` to `(1 + rows, channels)`. The zeros are new, so no Inf or NaN can reach them."""
    return ops.pad(rows, ((1, 0), (0, 0)))


def convolve(features: Tensor, kernel: Tensor, table: Tensor, reverse: Tensor | None, block_rows: int | None) -> Tensor:
    """Maps `(1 + inputs, channels)` to `(1 + outputs, filters)` with a `(positions, channels, filters)` kernel.

    `table` is `(outputs, positions)`. `reverse` is `(inputs, positions)` and holds the same links seen from their
    other end: `table[v - 1, p] == u` exactly when `reverse[u - 1, p] == v`. It is None for a centred window,
    where it would be `table` with its columns reversed.
    """
    positions, channels, filters = kernel.shape

    def mirrored(weights: Tensor) -> Tensor:
        # Reversing the kernel's positions equals reversing the table's columns, and moves far less memory.
        return ops.flip(weights, axis=0) if reverse is None else weights

    @ops.custom_gradient
    def product(features: Tensor, matrix: Tensor) -> tuple[Tensor, Any]:
        def gradients(*arguments: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor]:
            incoming = with_ground_row(arguments[0] if upstream is None else upstream)
            links = table if reverse is None else reverse
            weights = mirrored(ops.reshape(matrix, (positions, channels, filters)))
            to_features, to_weights = _backward(features, weights, links, incoming, block_rows)
            return to_features, ops.reshape(mirrored(to_weights), matrix.shape)

        (rows,) = _blockwise(lambda links: (ops.matmul(_gather(features, links), matrix),), (table,), block_rows)
        return rows, gradients

    # A custom gradient takes tensors, not variables, so the kernel is read out here.
    return with_ground_row(product(features, ops.reshape(kernel, (positions * channels, filters))))


def _backward(
    features: Tensor, kernel: Tensor, reverse: Tensor, incoming: Tensor, block_rows: int | None
) -> tuple[Tensor, Tensor]:
    """Computes both gradients from one gather of the incoming gradient.

    Autodiff would scatter-add instead, which is slow and accumulates in half precision.
    """
    positions, channels, filters = kernel.shape
    matrix = ops.reshape(ops.transpose(kernel, (0, 2, 1)), (positions * filters, channels))

    def step(links: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        gathered = _gather(incoming, links)
        return ops.matmul(gathered, matrix), ops.matmul(ops.transpose(rows), gathered)

    to_rows, to_kernel = _blockwise(step, (reverse, features[1:]), block_rows)
    return with_ground_row(to_rows), ops.transpose(ops.reshape(to_kernel, (channels, positions, filters)), (1, 0, 2))


def _gather(features: Tensor, links: Tensor) -> Tensor:
    """Puts each row's neighbours side by side: `(rows, positions * channels)`."""
    return ops.reshape(ops.take(features, links, axis=0), (-1, links.shape[1] * features.shape[1]))


def _blockwise(
    step: Callable[..., tuple[Tensor, ...]], inputs: tuple[Tensor, ...], block_rows: int | None
) -> tuple[Tensor, ...]:
    """Runs `step(*inputs)`, a block of rows at a time.

    Its first result has a row for each row, and the others are sums.
    """
    known_rows = inputs[0].shape[0]
    if block_rows is None or (isinstance(known_rows, int) and known_rows <= block_rows):
        return step(*inputs)
    count = ops.shape(inputs[0])[0]
    padding = ((0, -count % block_rows), (0, 0))
    blocks = tuple(ops.reshape(ops.pad(rows, padding), (-1, block_rows, rows.shape[1])) for rows in inputs)
    rows, *shares = ops.map(lambda block: step(*block), blocks)
    # Summed in half precision, the blocks' shares would lose accuracy as the cloud grows.
    sums = [ops.cast(ops.sum(ops.cast(share, "float32"), axis=0), share.dtype) for share in shares]
    return ops.reshape(rows, (-1, rows.shape[2]))[:count], *sums
