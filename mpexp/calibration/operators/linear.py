"""Dense, convolution and pooling. Images are `[batch, height, width, channels]`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from mpexp.calibration.operators.operator import (
    SMALL,
    STANDARD,
    Arrays,
    Operator,
    Pullback,
    Shapes,
    as_rows,
    require_shape,
    transposed,
)
from mpexp.settings import require_choice, require_integer


def _affine(x: np.ndarray, kernel: np.ndarray, bias: np.ndarray, mutant: str | None) -> tuple[np.ndarray, Pullback]:
    """Computes `x @ kernel + bias`, for `(trials, ..., terms)` and `(trials, terms, units)`."""
    rows, terms = as_rows(x), slice(-1 if mutant == "last_term_dropped" else None)
    output = rows[..., terms] @ kernel[:, terms] + bias[:, None] * (mutant != "no_bias")

    def pullback(incoming: np.ndarray) -> Arrays:
        incoming = as_rows(incoming)
        return {
            "x": (incoming @ transposed(kernel)).reshape(x.shape),
            "kernel": transposed(rows) @ incoming,
            "bias": incoming.mean(1) if mutant == "bias_gradient_averaged" else incoming.sum(1),
        }

    return output.reshape(*x.shape[:-1], -1), pullback


@dataclass(kw_only=True)
class Dense(Operator):
    shape: list[int] = field(default_factory=lambda: [16, 32])
    units: int = 16

    distributions: ClassVar = {"x": STANDARD, "kernel": SMALL, "bias": SMALL}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape(self.shape, least=2)
        require_integer("operator.units", self.units, 1)

    def layer(self) -> Any:
        import keras

        return keras.layers.Dense(self.units)

    def shapes(self) -> Shapes:
        return {"kernel": (self.shape[-1], self.units), "bias": (self.units,), "x": self.shape}

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("no_bias", "last_term_dropped", "kernel_read_transposed"), ("bias_gradient_averaged",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        kernel = arrays["kernel"]
        if mutant == "kernel_read_transposed":
            kernel = transposed(kernel).reshape(kernel.shape)
        return _affine(arrays["x"], kernel, arrays["bias"], mutant)


class Windows:
    """The square windows of `(trials, batch, height, width, channels)` images, padded as Keras pads them."""

    def __init__(self, shape: Sequence[int], size: int, strides: int, padding: str) -> None:
        sides = shape[2:4]
        counts = [-(-(side if padding == "same" else side - size + 1) // strides) for side in sides]
        extra = [max((count - 1) * strides + size - side, 0) for count, side in zip(counts, sides, strict=True)]
        self._shape = shape
        self._pads = [(0, 0), (0, 0), *((total // 2, total - total // 2) for total in extra), (0, 0)]
        self._places: list[Any] = [
            (
                ...,
                *(slice(at, at + count * strides, strides) for at, count in zip(corner, counts, strict=True)),
                np.s_[:],
            )
            for corner in itertools.product(range(size), repeat=2)
        ]

    def gather(self, images: np.ndarray, outside: float = 0.0) -> np.ndarray:
        """Gives every window of the images, as `(trials, batch, rows, columns, positions, channels)`."""
        padded = np.pad(images, self._pads, constant_values=outside)
        return np.stack([padded[place] for place in self._places], axis=-2)

    def scatter(self, windows: np.ndarray) -> np.ndarray:
        """Applies the transpose of `gather`."""
        padded = np.pad(np.zeros(self._shape), self._pads)
        for position, place in enumerate(self._places):
            padded[place] += windows[..., position, :]
        return padded[
            tuple(slice(before, before + size) for (before, _), size in zip(self._pads, self._shape, strict=True))
        ]


@dataclass(kw_only=True)
class Windowed(Operator):
    shape: list[int] = field(default_factory=lambda: [2, 8, 8, 4])
    size: int = 3
    strides: int = 2
    padding: str = "same"

    distributions: ClassVar = {"x": STANDARD}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape(self.shape, ("batch", "height", "width", "channels"))
        require_integer("operator.size", self.size, 1, min(self.shape[1:3]))
        require_integer("operator.strides", self.strides, 1)
        require_choice("operator.padding", self.padding, ("same", "valid"))

    def shapes(self) -> Shapes:
        return {"x": self.shape}

    def options(self) -> dict[str, Any]:
        return {"strides": self.strides, "padding": self.padding, "data_format": "channels_last"}

    def windows(self, x: np.ndarray, mutant: str | None, outside: float = 0.0) -> tuple[Windows, np.ndarray]:
        windows = Windows(x.shape, self.size, self.strides, self.padding)
        return windows, windows.gather(np.roll(x, 1, axis=3) if mutant == "window_shifted" else x, outside)


@dataclass(kw_only=True)
class Conv(Windowed):
    strides: int = 1
    filters: int = 8

    distributions: ClassVar = {"x": STANDARD, "kernel": SMALL, "bias": SMALL}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("operator.filters", self.filters, 1)

    def layer(self) -> Any:
        import keras

        return keras.layers.Conv2D(self.filters, self.size, **self.options())

    def shapes(self) -> Shapes:
        kernel = (self.size, self.size, self.shape[-1], self.filters)
        return {"kernel": kernel, "bias": (self.filters,), "x": self.shape}

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        flipped = ("kernel_flipped",) if self.size > 1 else ()
        return (*flipped, "window_shifted", "no_bias", "last_term_dropped"), ("bias_gradient_averaged",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        windows, values = self.windows(arrays["x"], mutant)
        kernel = arrays["kernel"][:, ::-1, ::-1] if mutant == "kernel_flipped" else arrays["kernel"]
        output, inner = _affine(values.reshape(*values.shape[:4], -1), as_rows(kernel), arrays["bias"], mutant)

        def pullback(incoming: np.ndarray) -> Arrays:
            flat = inner(incoming)
            x = windows.scatter(flat["x"].reshape(values.shape))
            return {"x": x, "kernel": flat["kernel"].reshape(kernel.shape), "bias": flat["bias"]}

        return output, pullback


class MaxPool(Windowed):
    """Any of several equal maxima may take the gradient, and frameworks differ, so theirs is not compared."""

    def layer(self) -> Any:
        import keras

        return keras.layers.MaxPooling2D(self.size, **self.options())

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("window_shifted", "largest_magnitude"), ("gradient_to_first_position",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        by_magnitude = mutant == "largest_magnitude"
        windows, values = self.windows(arrays["x"], mutant, outside=0.0 if by_magnitude else -np.inf)
        best = (np.abs(values) if by_magnitude else values).argmax(-2, keepdims=True)
        output = np.take_along_axis(values, best, -2)

        def pullback(incoming: np.ndarray) -> Arrays:
            chosen = np.arange(self.size**2)[:, None] == best * (mutant != "gradient_to_first_position")
            maxima = values == output
            tied = windows.scatter(maxima & (maxima.sum(-2, keepdims=True) > 1)) > 0
            return {"x": np.ma.masked_array(windows.scatter(chosen * incoming[..., None, :]), tied)}

        return output[..., 0, :], pullback


class AveragePool(Windowed):
    """Padding is not counted."""

    def layer(self) -> Any:
        import keras

        return keras.layers.AveragePooling2D(self.size, **self.options())

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        padded = self._counts((1, *self.shape)).min() < self.size**2
        of_padding = ("padding_counted",) if padded else ()
        return ("window_shifted", "count_off_by_one", *of_padding), ("gradient_not_divided",)

    def _counts(self, shape: Sequence[int]) -> np.ndarray:
        return self.windows(np.ones((1, 1, *shape[2:4], 1)), None)[1].sum(-2)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        windows, values = self.windows(arrays["x"], mutant)
        counts = self.size**2 if mutant == "padding_counted" else self._counts(arrays["x"].shape)

        def pullback(incoming: np.ndarray) -> Arrays:
            shares = incoming if mutant == "gradient_not_divided" else incoming / counts
            return {"x": windows.scatter(np.broadcast_to(shares[..., None, :], values.shape))}

        return values.sum(-2) / (counts + (mutant == "count_off_by_one")), pullback
