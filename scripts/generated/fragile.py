"""These layers and losses are sound in float32 and fragile in half precision.

In each, the line at fault follows the comment that starts with "Hazard".
"""

from typing import Any

import keras
from keras import ops


class Elementwise(keras.Layer):
    """The output has the input's shape. What `constant` means is up to each subclass."""

    def __init__(self, constant: float = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.constant = constant

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "constant": self.constant}


class RootMeanSquareNorm(Elementwise):
    def call(self, x: Any) -> Any:
        # Hazard: float16 squares overflow above 256 and vanish below 2e-4, as does an epsilon below 3e-8.
        return x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + self.constant)


class MagnitudeNorm(Elementwise):
    def call(self, x: Any) -> Any:
        # Hazard: every term fits float16, but their sum does not.
        total = ops.sum(ops.abs(x), axis=-1, keepdims=True)
        return x / total * x.shape[-1]


class SharpSoftplus(Elementwise):
    def call(self, x: Any) -> Any:
        # Hazard: a float16 exponential overflows above 11.1.
        return ops.log1p(ops.exp(x * self.constant)) / self.constant


class SoftmaxGate(Elementwise):
    def call(self, x: Any) -> Any:
        # Hazard: the largest score is not subtracted first, so its exponential overflows float16.
        weights = ops.exp(x * self.constant)
        return x + weights / ops.sum(weights, axis=-1, keepdims=True)


class LogEnergy(Elementwise):
    def call(self, x: Any) -> Any:
        # Hazard: the epsilon is zero in float16, and so is the energy of every negative value.
        return x + 0.01 * ops.log(ops.square(ops.relu(x)) + self.constant)


class OnePassNorm(Elementwise):
    def call(self, x: Any) -> Any:
        mean = ops.mean(x, axis=-1, keepdims=True)
        # Hazard: two large, nearly equal terms leave no digits of the variance.
        variance = ops.mean(ops.square(x), axis=-1, keepdims=True) - ops.square(mean)
        return (x - mean) * ops.rsqrt(variance + self.constant)


class CompoundReturn(Elementwise):
    def call(self, x: Any) -> Any:
        # Hazard: a small rate vanishes when it is added to one.
        return (ops.square(1 + x) - 1) / (2 * self.constant)


class RatePerTick(Elementwise):
    def call(self, x: Any) -> Any:
        positions = ops.arange(x.shape[1] + 1) + int(self.constant)
        # Hazard: neighbouring positions round to one value, so the time between them is zero.
        ticks = ops.cast(positions, x.dtype)
        return x / (ticks[1:] - ticks[:-1])[None, :, None]


class RebaseTokens(Elementwise):
    def call(self, x: Any) -> Any:
        # Hazard: the identifiers come as floats, so the layer's cast merges neighbours before it subtracts.
        return ops.cast(ops.maximum(x - self.constant, 0), "int32")


class WindowMean(Elementwise):
    def call(self, x: Any) -> Any:
        opening = ops.zeros_like(x[:, :1])
        # Hazard: the running sum goes on from a total whose spacing is wider than the values that it adds.
        totals = ops.cumsum(ops.concatenate([opening + self.constant, opening, x], axis=1), axis=1)
        return (totals[:, 2:] - totals[:, :-2]) / 2


class RunningCentre(Elementwise):
    def build(self, shape: tuple) -> None:
        initializer = keras.initializers.Constant(self.constant)
        self.average = self.add_weight(shape=shape[-1:], initializer=initializer, trainable=False, name="average")

    def call(self, x: Any, training: bool = False) -> Any:
        if not training:
            return x - self.average
        mean = ops.mean(ops.reshape(x, (-1, x.shape[-1])), axis=0)
        # Hazard: the average is read in half precision, where the step is under half its spacing.
        average = self.average + 0.08 * (ops.stop_gradient(mean) - self.average)
        self.average.assign(ops.cast(average, "float32"))
        return x - mean


class RunningScale(Elementwise):
    def build(self, shape: tuple) -> None:
        self.energy = self.add_weight(shape=(), initializer="ones", trainable=False, name="energy")
        self.rows = self.add_weight(shape=(), initializer="ones", trainable=False, name="rows")

    def call(self, x: Any, training: bool = False) -> Any:
        if not training:
            return x * ops.rsqrt(self.energy / self.rows)
        power = ops.mean(ops.square(x))
        rows = ops.cast(ops.shape(x)[0], x.dtype)
        # Hazard: the total is read in float16, and passes 65,504 after some steps.
        energy = self.energy + ops.stop_gradient(power) * rows
        self.energy.assign(ops.cast(energy, "float32"))
        self.rows.assign(ops.cast(self.rows + rows, "float32"))
        return x * ops.rsqrt(power)


class CausalMixer(Elementwise):
    def call(self, x: Any) -> Any:
        scores = ops.matmul(x, ops.transpose(x, (0, 2, 1))) / x.shape[-1]
        future = 1 - ops.tri(x.shape[1], dtype=x.dtype)
        # Hazard: the constant is infinite in float16, and zero times infinity is NaN.
        scores = scores - future * ops.cast(self.constant, x.dtype)
        return x + ops.matmul(ops.softmax(scores), x)


class ChannelCode(Elementwise):
    def call(self, x: Any) -> Any:
        code = ops.sin(ops.arange(x.shape[-1], dtype="float32")) * self.constant
        # Hazard: TensorFlow refuses to add float32 to half precision.
        return x + code


class LogLikelihood(keras.Loss):
    def __init__(self, epsilon: float, **options: Any) -> None:
        super().__init__(dtype=keras.config.dtype_policy().compute_dtype, **options)
        self.epsilon = epsilon

    def call(self, targets: Any, probabilities: Any) -> Any:
        likelihood = targets * probabilities + (1 - targets) * (1 - probabilities)
        # Hazard: a confident probability rounds to one, and the epsilon to zero.
        return -ops.log(likelihood + self.epsilon)


class FaintSquaredError(keras.Loss):
    def __init__(self, unit: float, **options: Any) -> None:
        super().__init__(**options)
        self.unit = unit

    def call(self, targets: Any, predictions: Any) -> Any:
        # Hazard: in these units the gradient underflows float16, even at a loss scale of 2^15.
        return ops.mean(ops.square((predictions - targets) * self.unit), axis=-1)
