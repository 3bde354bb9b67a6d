"""A dense layer that leaves the ground row at zero."""

from typing import Any

import keras

from mpexp.models.spconv.gather import Tensor, with_ground_row


@keras.saving.register_keras_serializable("mpexp")
class DenseWithGroundRow(keras.layers.Dense):
    """`Dense` on `(1 + rows, channels)`, with its arguments. Bias and activation never reach row 0."""

    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        return with_ground_row(super().call(inputs[1:], training=training))
