"""The elementwise operators of MXNet's bfloat16 suite, and softmax."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from mpexp.calibration.operators.operator import (
    STANDARD,
    Arrays,
    Operator,
    Pullback,
    Shapes,
    hard_sigmoid,
    require_shape,
    sigmoid,
)

Formula = Callable[[np.ndarray], np.ndarray]


@dataclass(kw_only=True)
class Shaped(Operator):
    """An operator of this kind has no weights, and all of its arguments have one shape."""

    shape: list[int] = field(default_factory=lambda: [16, 32])

    distributions: ClassVar = {"x": STANDARD}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape(self.shape)

    def shapes(self) -> Shapes:
        return dict.fromkeys(self.distributions, self.shape)

    def arguments(self) -> tuple[str, ...]:
        return tuple(self.distributions)


class Unary(Shaped):
    function: ClassVar[str]
    """The function's name in `keras.ops`."""
    values: ClassVar[dict[str | None, Formula]]
    slopes: ClassVar[dict[str | None, Formula]]
    """The right formula under None, and the planted ones under their names."""

    def layer(self) -> Any:
        import keras

        return keras.layers.Activation(getattr(keras.ops, self.function))

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(filter(None, self.values)), tuple(filter(None, self.slopes))

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        value, slope = (formulas.get(mutant, formulas[None]) for formulas in (self.values, self.slopes))
        return value(arrays["x"]), lambda incoming: {"x": incoming * slope(arrays["x"])}


class Relu(Unary):
    function = "relu"
    values: ClassVar = {
        None: lambda x: np.maximum(x, 0),
        "leaky": lambda x: np.maximum(x, 0.01 * x),
        "capped_at_one": lambda x: np.clip(x, 0, 1),
    }
    slopes: ClassVar = {None: lambda x: 1.0 * (x > 0), "gradient_not_masked": np.ones_like}


class Sigmoid(Unary):
    function = "sigmoid"
    values: ClassVar = {None: sigmoid, "hard_sigmoid": hard_sigmoid, "negated_input": lambda x: sigmoid(-x)}
    slopes: ClassVar = {None: lambda x: sigmoid(x) * sigmoid(-x), "gradient_from_input": lambda x: x * (1 - x)}


class Tanh(Unary):
    function = "tanh"
    values: ClassVar = {
        None: np.tanh,
        "rational_approximation": lambda x: np.clip(x * (27 + x**2) / (27 + 9 * x**2), -1, 1),
        "halved_input": lambda x: 2 * sigmoid(x) - 1,
    }
    slopes: ClassVar = {None: lambda x: np.cosh(x) ** -2, "gradient_not_squared": lambda x: 1 - np.tanh(x)}


class Abs(Unary):
    function = "abs"
    values: ClassVar = {
        None: np.abs,
        "negatives_zeroed": lambda x: np.maximum(x, 0),
        "smoothed": lambda x: np.sqrt(x**2 + 1e-3),
    }
    slopes: ClassVar = {None: np.sign, "gradient_without_sign": np.ones_like}


class Sqrt(Unary):
    function = "sqrt"
    distributions: ClassVar = {"x": ("uniform", 0.1, 4)}
    values: ClassVar = {None: np.sqrt, "reciprocal": lambda x: x**-0.5, "added_epsilon": lambda x: np.sqrt(x + 1e-3)}
    slopes: ClassVar = {None: lambda x: 0.5 * x**-0.5, "gradient_not_halved": lambda x: x**-0.5}


class Square(Unary):
    function = "square"
    values: ClassVar = {None: np.square, "keeps_sign": lambda x: x * np.abs(x), "doubled": lambda x: 2 * x}
    slopes: ClassVar = {None: lambda x: 2 * x, "gradient_not_doubled": lambda x: x}


class Binary(Shaped):
    distributions: ClassVar = {"x": STANDARD, "y": STANDARD}


class Add(Binary):
    def layer(self) -> Any:
        import keras

        return keras.layers.Add()

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("averaged", "first_row_broadcast"), ("second_gradient_lost",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        total = arrays["x"] + (arrays["y"][:, :1] if mutant == "first_row_broadcast" else arrays["y"])
        output = total / 2 if mutant == "averaged" else total
        return output, lambda incoming: {"x": incoming, "y": incoming * (mutant != "second_gradient_lost")}


class Concatenate(Binary):
    def layer(self) -> Any:
        import keras

        return keras.layers.Concatenate()

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("swapped", "interleaved"), ("gradients_swapped",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        parts = [arrays[name] for name in ("yx" if mutant == "swapped" else "xy")]
        output = np.concatenate(parts, axis=-1)
        if mutant == "interleaved":
            output = np.stack(parts, axis=-1).reshape(output.shape)
        names = "yx" if mutant == "gradients_swapped" else "xy"
        return output, lambda incoming: dict(zip(names, np.split(incoming, 2, axis=-1), strict=True))


class Softmax(Shaped):
    """The softmax is taken over the last axis."""

    def layer(self) -> Any:
        import keras

        return keras.layers.Softmax()

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("wrong_axis", "base_two", "last_left_out_of_sum"), ("diagonal_jacobian",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        x, axis = arrays["x"], 1 if mutant == "wrong_axis" else -1
        powers = (np.exp2 if mutant == "base_two" else np.exp)(x - x.max(axis, keepdims=True))
        output = powers / (powers[..., :-1] if mutant == "last_left_out_of_sum" else powers).sum(axis, keepdims=True)

        def pullback(incoming: np.ndarray) -> Arrays:
            weighted = incoming * output
            shared = weighted if mutant == "diagonal_jacobian" else weighted.sum(-1, keepdims=True)
            return {"x": weighted - output * shared}

        return output, pullback
