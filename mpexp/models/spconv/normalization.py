"""Batch normalisation that sees neither the ground row nor padding."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mpexp.models.spconv.convolutions import Shape
from mpexp.models.spconv.gather import Tensor, with_ground_row


@keras.saving.register_keras_serializable("mpexp")
class MaskedBatchNormalization(keras.layers.Layer):
    """Keras's `BatchNormalization` over the real rows. Call it on `[features, mask]`.

    `features` is `(1 + rows, channels)` and `mask` is `(rows,)`, true for real cells. Other rows come out as zeros.
    A batch with no real row leaves the moving statistics as they are.
    """

    def __init__(self, momentum: float = 0.99, epsilon: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum
        self.epsilon = epsilon
        # A float32 input with a large mean would lose its variance if it were rounded to half first.
        self.autocast = False

    def build(self, shapes: Sequence[Shape]) -> None:
        def weight(name: str, initializer: str, trainable: bool) -> keras.Variable:
            shape = (shapes[0][1],)
            return self.add_weight(name=name, shape=shape, initializer=initializer, trainable=trainable, autocast=False)

        self.gamma = weight("gamma", "ones", trainable=True)
        self.beta = weight("beta", "zeros", trainable=True)
        self.moving_mean = weight("moving_mean", "zeros", trainable=False)
        self.moving_variance = weight("moving_variance", "ones", trainable=False)

    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensor:
        features, mask = inputs
        real = ops.expand_dims(ops.cast(mask, "bool"), 1)
        # Sums and squares over thousands of rows overflow float16 and stall in bfloat16.
        # Padding is selected away, since multiplying by the mask would turn an Inf there into NaN.
        rows = ops.where(real, _wide(features[1:]), 0.0)
        if training and self.trainable:
            count = ops.sum(_wide(real))
            mean = ops.sum(rows, axis=0) / ops.maximum(count, 1.0)
            # Centring first avoids the cancellation in E[x^2] - E[x]^2 when the mean is large.
            centred = ops.where(real, rows - mean, 0.0)
            variance = ops.sum(ops.square(centred), axis=0) / ops.maximum(count, 1.0)
            rate = ops.minimum(count, 1.0) * (1.0 - self.momentum)
            for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
                moving.assign(ops.cast(_wide(moving) + rate * (value - _wide(moving)), moving.dtype))
        else:
            centred, variance = rows - _wide(self.moving_mean), _wide(self.moving_variance)
        normalised = centred * (_wide(self.gamma) * ops.rsqrt(variance + self.epsilon)) + _wide(self.beta)
        return with_ground_row(ops.cast(ops.where(real, normalised, 0.0), self.compute_dtype))

    def compute_output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum, "epsilon": self.epsilon}


def _wide(values: Tensor) -> Tensor:
    return ops.cast(values, "float32")
