"""The three sparse convolutions. They differ only in the table they read, and have no bias."""

from collections.abc import Sequence
from typing import Any

import keras

from mpexp.models.spconv.gather import BLOCK_ROWS, Tensor, convolve

Shape = tuple[int | None, ...]


class _SpConv3DLayer(keras.layers.Layer):
    """Holds a `(positions, channels, filters)` kernel, with one position for each column of the table.

    `block_rows` rows are gathered at a time. None gathers all at once, which compiles sooner and takes more memory.
    """

    tables: tuple[str, ...]

    def __init__(
        self,
        filters: int,
        kernel_initializer: Any = "glorot_uniform",
        block_rows: int | None = BLOCK_ROWS,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if filters < 1 or (block_rows is not None and block_rows < 1):
            raise ValueError(f"filters={filters!r} and block_rows={block_rows!r} must both be at least 1.")
        self.filters = filters
        self.block_rows = block_rows
        self.kernel_initializer = keras.initializers.get(kernel_initializer)

    def build(self, shapes: Sequence[Shape]) -> None:
        names = ("features", *self.tables)
        if len(shapes) != len(names) or not all(isinstance(s, tuple | list) and len(s) == 2 for s in shapes):
            raise ValueError(
                f"{self.name} takes [{', '.join(names)}], each with two axes and no batch axis, not shapes {shapes}."
            )
        features, table, *_ = shapes
        self.kernel = self.add_weight(
            name="kernel", shape=(table[1], features[1], self.filters), initializer=self.kernel_initializer
        )

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        features, table = inputs[:2]
        reverse = inputs[2] if len(inputs) > 2 else None
        return convolve(features, self.kernel, table, reverse, self.block_rows)

    def compute_output_shape(self, shapes: Sequence[Shape]) -> Shape:
        rows = shapes[1][0]
        return (None if rows is None else 1 + rows, self.filters)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "filters": self.filters,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "block_rows": self.block_rows,
        }


@keras.saving.register_keras_serializable("mpexp")
class SubmanifoldSpConv3DLayer(_SpConv3DLayer):
    """`Conv3D(padding="same")` at the active cells. Call it on `[features, submanifold]`.

    The table covers a centred window, so whenever u is v's neighbour, v is u's in the mirrored column.
    The gradient relies on that.
    """

    tables = ("submanifold",)


@keras.saving.register_keras_serializable("mpexp")
class DownsamplingSpConv3DLayer(_SpConv3DLayer):
    """`Conv3D(kernel_size=2, strides=2)` from one depth to the next. Call it on `[features, down, up]`.

    The output reads the down table, and the gradient the up table.
    """

    tables = ("down", "up")


@keras.saving.register_keras_serializable("mpexp")
class UpsamplingSpConv3DLayer(_SpConv3DLayer):
    """`Conv3DTranspose(kernel_size=2, strides=2)` back to the finer depth. Call it on `[features, up, down]`.

    The output reads the up table, and the gradient the down table.
    """

    tables = ("up", "down")
