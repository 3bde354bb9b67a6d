"""What an operator provides. None imports Keras until it makes its layer, so its options are checked at once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from mpexp.calibration.differences import Arrays
from mpexp.errors import MpexpError
from mpexp.settings import require_integer

Shapes = dict[str, Sequence[int]]
Pullback = Callable[[np.ndarray], Arrays]
"""Maps the gradient that reaches the output to the gradient of each floating-point argument and trainable weight."""

STANDARD = ("normal", 0, 1)
SMALL = ("uniform", -0.25, 0.25)
Distribution = Sequence[Any]
"""What an input is drawn from, written `[name, first, second]`."""
FORMS = {
    "normal": "[normal, mean, deviation]",
    "uniform": "[uniform, low, high]",
    "loguniform": "[loguniform, low, high] with low above 0",
    "integers": "[integers, low, high] without high itself",
}


@dataclass(kw_only=True)
class Operator(ABC):
    inputs: dict[str, Any] = field(default_factory=dict)
    """Distributions by array, in place of those in `distributions`."""
    gradients: bool = True
    round_inputs: bool = True
    """Whether the reference gets the values that the layer gets, or those before rounding to half precision."""

    distributions: ClassVar[dict[str, Distribution]] = {}

    def __post_init__(self) -> None:
        for name, distribution in self.inputs.items():
            require_distribution(f"operator.inputs.{name}", distribution)
        self.require_inputs()
        self.inputs = {**self.distributions, **self.inputs}

    def require_inputs(self) -> None:
        for name, distribution in self.inputs.items():
            if name not in self.distributions:
                known = ", ".join(self.distributions)
                raise MpexpError(f"operator.inputs.{name} is not an input of this operator. Choose from: {known}.")
            if distribution[0] == "integers":
                raise MpexpError(f"operator.inputs.{name} holds real numbers. Choose a distribution of those.")

    @abstractmethod
    def layer(self) -> Any:
        """Makes a new Keras layer under the global policy."""

    @abstractmethod
    def shapes(self) -> Shapes:
        """Gives the shapes of the arrays of one trial, in the order of drawing.

        Weights come first, in the layer's order.
        """

    @abstractmethod
    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        """Computes the operator in float64, for many trials at once: every array has one more axis, the first.

        With a `mutant`, the output or the pullback has that bug planted in it.
        """

    @abstractmethod
    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Names the bugs that can be planted in the output, and those that only show in a gradient."""

    def arguments(self) -> tuple[str, ...]:
        """Names the arrays that the layer is called on."""
        return ("x",)

    def call(self, layer: Callable[..., Any], arguments: list[Any]) -> Any:
        return layer(arguments if len(arguments) > 1 else arguments[0])

    def draw(self, rng: np.random.Generator) -> Arrays:
        return {name: sample(self.inputs[name], shape, rng) for name, shape in self.shapes().items()}

    def vet(self, dtype: str) -> tuple[str, ...]:
        """Raises if the reference cannot judge a layer that computes in `dtype`. Returns what the user should know."""
        return ()

    def channel_axis(self) -> int | None:
        return -1

    def explain(self, arrays: Arrays, channel: int) -> str | None:
        """Says what is special about one channel of one trial."""
        return None


def require_shape(shape: Any, axes: Sequence[str] = (), least: int = 1) -> None:
    """Refuses a shape that is not valid. `axes` names its axes where their number is fixed."""
    if not isinstance(shape, list | tuple) or (len(shape) != len(axes) if axes else len(shape) < least):
        rule = f"[{', '.join(axes)}]" if axes else f"a list of at least {least} sizes"
        raise MpexpError(f"operator.shape={shape!r} is not valid. Give {rule}.")
    for index, size in enumerate(shape):
        require_integer(f"operator.shape[{index}]", size, 1)


def transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


def as_rows(values: np.ndarray) -> np.ndarray:
    """Reshapes `(trials, ..., channels)` to `(trials, rows, channels)`."""
    return values.reshape(len(values), -1, values.shape[-1])


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def hard_sigmoid(x: np.ndarray) -> np.ndarray:
    return np.clip(0.2 * x + 0.5, 0, 1)


def require_distribution(key: str, distribution: Any) -> None:
    if not (isinstance(distribution, list | tuple) and len(distribution) == 3 and _is_valid(*distribution)):
        raise MpexpError(f"{key}={distribution!r} is not valid. Give one of: {'; '.join(FORMS.values())}.")


def _is_valid(name: Any, first: Any, second: Any) -> bool:
    if not all(isinstance(value, Real) and math.isfinite(value) for value in (first, second)):
        return False
    rules = {
        "normal": second >= 0,
        "uniform": first <= second,
        "loguniform": 0 < first <= second,
        "integers": first < second and first % 1 == second % 1 == 0,
    }
    return rules.get(str(name), False)


def sample(distribution: Distribution, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    name, first, second = distribution
    if name == "integers":
        return rng.integers(first, second, shape, np.int32)
    if name == "loguniform":
        return np.exp(rng.uniform(math.log(first), math.log(second), shape))
    return getattr(rng, name)(first, second, shape)
