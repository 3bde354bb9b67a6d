"""The encoder and decoder stages of a sparse U-Net."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mpexp.keras_support.internals import sublayers
from mpexp.models.spconv.convolutions import (
    DownsamplingSpConv3DLayer,
    Shape,
    SubmanifoldSpConv3DLayer,
    UpsamplingSpConv3DLayer,
)
from mpexp.models.spconv.dense import DenseWithGroundRow
from mpexp.models.spconv.gather import BLOCK_ROWS, Tensor
from mpexp.models.spconv.normalization import MaskedBatchNormalization


class _Stage(keras.layers.Layer):
    """The block that both stages run at their input's depth: normalise, ReLU, dense, convolutions, dense."""

    def __init__(
        self,
        filters: int,
        output_filters: int,
        convolutions: int = 1,
        residual: bool = True,
        momentum: float = 0.99,
        block_rows: int | None = BLOCK_ROWS,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.output_filters = output_filters
        self.convolutions = convolutions
        self.residual = residual
        self.momentum = momentum
        self.block_rows = block_rows
        policy = self.dtype_policy
        self.norm = MaskedBatchNormalization(momentum, dtype=policy, name="norm")
        self.dense_in = DenseWithGroundRow(filters, dtype=policy, name="dense_in")
        self.submanifolds = [
            SubmanifoldSpConv3DLayer(filters, block_rows=block_rows, dtype=policy, name=f"submanifold_{index}")
            for index in range(convolutions)
        ]
        self.dense_out = DenseWithGroundRow(filters, dtype=policy, name="dense_out")

    def _build_block(self, features: Shape, submanifold: Shape, mask: Shape) -> Shape:
        inner = (features[0], self.filters)
        self.norm.build([features, mask])
        self.dense_in.build(features)
        for convolution in self.submanifolds:
            convolution.build([inner, submanifold])
        self.dense_out.build(inner)
        return inner

    def _block(self, features: Tensor, submanifold: Tensor, mask: Tensor, training: bool | None) -> Tensor:
        features = self.dense_in(ops.relu(self.norm([features, mask], training=training)))
        for convolution in self.submanifolds:
            update = ops.relu(convolution([features, submanifold]))
            # Unlike `+`, `ops.add` promotes when one sublayer is pinned to float32.
            features = ops.add(features, update) if self.residual else update
        return self.dense_out(features)

    def get_config(self) -> dict[str, Any]:
        names = ("filters", "output_filters", "convolutions", "residual", "momentum", "block_rows")
        config = {**super().get_config(), **{name: getattr(self, name) for name in names}}
        # Keras stores only the stage's own policy, which would undo a pin on one of its sublayers.
        policies = {layer.name: layer.dtype_policy.name for layer in sublayers(self)}
        differing = {name: policy for name, policy in policies.items() if policy != self.dtype_policy.name}
        return {**config, "sublayer_dtypes": differing} if differing else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_Stage":
        config = dict(config)
        policies = config.pop("sublayer_dtypes", {})
        stage = super().from_config(config)
        for layer in sublayers(stage):
            if layer.name in policies:
                layer.dtype_policy = policies[layer.name]
        return stage


@keras.saving.register_keras_serializable("mpexp")
class SpConv3DEncodingLayer(_Stage):
    """Maps `[features, submanifold, mask, down, up]` at depth t to `(skip, coarse)`.

    `skip` has `filters` channels at depth t, and `coarse` has `output_filters` at depth t + 1.
    """

    def __init__(self, filters: int, output_filters: int, **kwargs: Any) -> None:
        super().__init__(filters, output_filters, **kwargs)
        self.downsample = DownsamplingSpConv3DLayer(
            output_filters, block_rows=self.block_rows, dtype=self.dtype_policy, name="downsample"
        )

    def build(self, shapes: Sequence[Shape]) -> None:
        features, submanifold, mask, down, up = shapes
        self.downsample.build([self._build_block(features, submanifold, mask), down, up])

    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> tuple[Tensor, Tensor]:
        features, submanifold, mask, down, up = inputs
        skip = self._block(features, submanifold, mask, training)
        return skip, self.downsample([skip, down, up])

    def compute_output_shape(self, shapes: Sequence[Shape]) -> tuple[Shape, Shape]:
        features, _, _, down, up = shapes
        return (features[0], self.filters), self.downsample.compute_output_shape([features, down, up])


@keras.saving.register_keras_serializable("mpexp")
class SpConv3DDecodingLayer(_Stage):
    """Maps `[coarse, submanifold, mask, up, down, skip]` to `output_filters` channels at the skip's depth t.

    `coarse`, `submanifold` and `mask` are at depth t + 1, where the block has `filters` channels.
    """

    def __init__(self, filters: int, output_filters: int, **kwargs: Any) -> None:
        super().__init__(filters, output_filters, **kwargs)
        self.upsample = UpsamplingSpConv3DLayer(
            output_filters, block_rows=self.block_rows, dtype=self.dtype_policy, name="upsample"
        )
        self.join = DenseWithGroundRow(output_filters, activation="relu", dtype=self.dtype_policy, name="join")

    def build(self, shapes: Sequence[Any]) -> None:
        coarse, submanifold, mask, up, down, skip = shapes
        self.upsample.build([self._build_block(coarse, submanifold, mask), up, down])
        self.join.build((skip[0], self.output_filters + skip[1]))

    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensor:
        coarse, submanifold, mask, up, down, skip = inputs
        fine = self.upsample([self._block(coarse, submanifold, mask, training), up, down])
        return self.join(ops.concatenate([fine, skip], axis=1))

    def compute_output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (shapes[-1][0], self.output_filters)
