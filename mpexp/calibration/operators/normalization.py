"""Batch, masked batch and layer normalisation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from mpexp.calibration.operators.operator import Arrays, Operator, Pullback, Shapes, require_shape
from mpexp.errors import MpexpError
from mpexp.settings import require_integer

MOVING = {"moving_mean": ("normal", 0, 1), "moving_variance": ("uniform", 0.5, 2)}


@dataclass(kw_only=True)
class Normalization(Operator):
    shape: list[int] = field(default_factory=lambda: [16, 32])
    epsilon: float = 1e-3

    distributions: ClassVar = {"x": ("normal", 1, 2), "gamma": ("uniform", 0.5, 1.5), "beta": ("normal", 0, 0.5)}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape(self.shape, least=2)
        if not 0 <= self.epsilon < math.inf:
            raise MpexpError(f"operator.epsilon={self.epsilon!r} is not valid. Give a finite number, at least 0.")

    def channel_axis(self) -> int:
        return -1

    def shapes(self) -> Shapes:
        channels = (self.shape[self.channel_axis()],)
        return {**{name: channels for name in self.distributions if name != "x"}, "x": self.shape}

    def normalise(
        self, arrays: Arrays, over: tuple[int, ...] | None, mutant: str | None, real: np.ndarray | bool = True
    ) -> tuple[np.ndarray, Pullback]:
        """Normalises by the statistics of the `real` elements along `over`, or by the moving ones if that is None."""
        x, others = arrays["x"], self.other_axes()

        def weight(name: str) -> np.ndarray:
            return np.expand_dims(arrays[name], others)

        def average(values: np.ndarray, lost: int = 0) -> np.ndarray:
            count = np.broadcast_to(real, values.shape).sum(over, keepdims=True)
            return (values * real).sum(over, keepdims=True) / np.maximum(count - lost, 1)

        centred = x - (average(x) if over else weight("moving_mean"))
        variance = average(centred**2, mutant == "unbiased_variance") if over else weight("moving_variance")
        spread = variance + self.epsilon if mutant == "variance_not_rooted" else np.sqrt(variance + self.epsilon)
        if mutant == "epsilon_outside_root":
            spread = np.sqrt(variance) + self.epsilon
        output = centred * (weight("gamma") / spread)
        output += weight("beta") * (mutant != "no_beta")

        def pullback(incoming: np.ndarray) -> Arrays:
            unit, to_unit = centred / spread, incoming * weight("gamma")
            if over and mutant != "statistics_held_constant":
                to_unit = to_unit - average(to_unit) - unit * average(to_unit * unit)
            to_x = to_unit if mutant == "gradient_not_divided" else to_unit / spread
            return {"x": to_x, "gamma": (incoming * unit).sum(others), "beta": incoming.sum(others)}

        return output, pullback

    def other_axes(self) -> tuple[int, ...]:
        """Gives every axis but those of the trials and the channels."""
        return tuple(1 + axis for axis in range(len(self.shape)) if axis != self.channel_axis() % len(self.shape))

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        forward = ("variance_not_rooted", "no_beta", "unbiased_variance", "epsilon_outside_root")
        return forward, ("statistics_held_constant", "gradient_not_divided")


class LayerNorm(Normalization):
    """The statistics are taken over the last axis."""

    def layer(self) -> Any:
        import keras

        return keras.layers.LayerNormalization(epsilon=self.epsilon)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        return self.normalise(arrays, (-1,), mutant)


@dataclass(kw_only=True)
class Batched(Normalization):
    training: bool = True

    distributions: ClassVar = {**Normalization.distributions, **MOVING}

    def call(self, layer: Callable[..., Any], arguments: list[Any]) -> Any:
        return super().call(lambda inputs: layer(inputs, training=self.training), arguments)

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        forward, backward = super().mutant_names()
        if self.training:
            return (*forward, "wrong_statistics"), backward
        return ("variance_not_rooted", "no_beta", "epsilon_outside_root", "wrong_statistics"), ("gradient_not_divided",)

    def statistics_axes(self, mutant: str | None) -> tuple[int, ...] | None:
        return self.other_axes() if self.training != (mutant == "wrong_statistics") else None

    def variances(self, arrays: Arrays) -> np.ndarray:
        return arrays["x"][None].var(self.other_axes())[0]

    def explain(self, arrays: Arrays, channel: int) -> str | None:
        variances = self.variances(arrays) if self.training else arrays["moving_variance"]
        gains = np.abs(arrays["gamma"]) / np.sqrt(variances + self.epsilon)
        if not gains[channel] >= max(gains.max(), 4 * np.median(gains)):
            return None
        return (
            f"Channel {channel} has a small variance, {variances[channel]:.3g} against a median of "
            f"{np.median(variances):.3g}. It multiplies the input's rounding error by "
            f"gamma / sqrt(variance + epsilon) = {gains[channel]:.3g}."
        )


@dataclass(kw_only=True)
class BatchNorm(Batched):
    shape: list[int] = field(default_factory=lambda: [4, 4, 4, 8])
    axis: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("operator.axis", self.axis, 1 - len(self.shape), len(self.shape) - 1)

    def channel_axis(self) -> int:
        return self.axis

    def layer(self) -> Any:
        import keras

        return keras.layers.BatchNormalization(self.axis, epsilon=self.epsilon)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        return self.normalise(arrays, self.statistics_axes(mutant), mutant)


@dataclass(kw_only=True)
class MaskedBatchNorm(Batched):
    """The first row is the ground row, and `padding` others, chosen at random, are masked."""

    shape: list[int] = field(default_factory=lambda: [65, 8])
    padding: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape(self.shape, ("rows", "channels"))
        require_integer("operator.shape[0]", self.shape[0], 3)
        require_integer("operator.padding", self.padding, 0, self.shape[0] - 3)

    def layer(self) -> Any:
        from mpexp.models.spconv.normalization import MaskedBatchNormalization

        return MaskedBatchNormalization(epsilon=self.epsilon)

    def arguments(self) -> tuple[str, ...]:
        return ("x", "mask")

    def draw(self, rng: np.random.Generator) -> Arrays:
        return {**super().draw(rng), "mask": rng.permutation(self.shape[0] - 1) >= self.padding}

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        forward, backward = super().mutant_names()
        in_training = ("padding_in_statistics",) if self.training else ()
        return (*forward, *in_training, "padding_not_zeroed"), backward

    def variances(self, arrays: Arrays) -> np.ndarray:
        return arrays["x"][1:][arrays["mask"]].var(0)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        real = np.pad(arrays["mask"], ((0, 0), (1, 0)))[..., None]
        counted = True if mutant == "padding_in_statistics" else real
        output, inner = self.normalise(arrays, self.statistics_axes(mutant), mutant, counted)

        def pullback(incoming: np.ndarray) -> Arrays:
            gradients = inner(incoming * real)
            return {**gradients, "x": gradients["x"] * real}

        return output if mutant == "padding_not_zeroed" else output * real, pullback
