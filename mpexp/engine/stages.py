"""What a subject provides so that the engine can replay each stage alone. A stage is a layer, a block or the loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mpexp.engine.causes.trace import Trace
from mpexp.observations import Mechanism, Place, Unexamined


@dataclass(frozen=True)
class Result:
    """What one run of a stage gave."""

    outputs: list[np.ndarray]
    added_loss: np.ndarray
    """The sum of what the stage passed to `add_loss`."""
    gradients: list[np.ndarray]
    """Unscaled, flat and float32: one for all the inputs and one for all the weights. Empty without a backward pass."""
    state: dict[int, np.ndarray]
    """The change in each weight that the call updated without training it, by its place among such weights."""


@dataclass(frozen=True)
class QuantizedProduct:
    """The product of a quantized layer."""

    operands: dict[str, np.ndarray]
    """The `input` and the `kernel`, in float32."""
    scales: dict[str, float]
    scale_origin: str
    """Why the scales are what they are, as a phrase."""
    in_float32: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Gives the float32 layer's output for an input and a kernel."""


Operands = dict[str, np.ndarray]
"""A layer's `kernel` in float32, and its `input` unless that holds ids."""


@dataclass(frozen=True)
class CoarseProduct:
    """The product of a layer in a coarse format, which can be run on other operands."""

    operands: Callable[[], Operands]
    in_float32: Callable[[Operands], np.ndarray]
    quantized: Callable[[Operands], np.ndarray]
    """Both give the layer's output, with these operands in the place of its own."""
    usual_error: float
    """The relative error of a layer in this format whose operands are normally distributed."""


class TracedStage(Protocol):
    def trace(self, of_candidate: bool) -> Trace: ...

    def result_of(self, arrays: list[np.ndarray]) -> Result:
        """Gives the `Result` that these values of the candidate's trace's results stand for."""


class StagePair(Protocol):
    """One call that float32 made, to be run again on either side."""

    place: Place
    only_clears: bool
    """Whether an error that is seen this way may be an artefact, so that the next way must confirm it."""

    @property
    def whole(self) -> bool:
        """Whether the layers inside it run too. Otherwise they return what they returned in float32."""

    @property
    def inside(self) -> tuple[str, ...]:
        """The paths of the layers that so run as a part of it."""

    @property
    def sources(self) -> tuple[str, ...]: ...

    @property
    def definition(self) -> str | None:
        """`file:line` of its code, if the user wrote that."""

    @property
    def reference(self) -> Result: ...

    @property
    def float_outputs(self) -> list[bool]:
        """Which of the outputs are floats."""

    @property
    def incoming(self) -> list[np.ndarray]:
        """The loss's gradient at each float output. It is empty where that cannot be had."""

    @property
    def has_backward(self) -> bool:
        """Whether training runs a backward pass through it."""

    @property
    def half_output(self) -> bool: ...

    @property
    def largest_input(self) -> float:
        """The largest finite magnitude among the inputs that the candidate gets in half precision."""

    @property
    def primal_norms(self) -> tuple[float, float]:
        """The norms of the inputs and of the weights that get a gradient."""

    @property
    def holds_quantized(self) -> bool:
        """Whether the candidate's run includes a quantized layer."""

    @property
    def hidden_input(self) -> Mechanism | None:
        """What float32's stage may read behind the values of its inputs, and the candidate's cannot."""

    def product(self) -> QuantizedProduct | None:
        """Gives None unless the stage is itself a layer that learns its scales."""

    def coarse_product(self) -> CoarseProduct | None:
        """Gives None unless the stage is itself a layer in a coarse format."""

    def run_candidate(self, scale: float) -> Result:
        """Runs the candidate's stage at this loss scale."""

    def run_with_wide_sums(self, scale: float, as_xla: bool) -> Result | None:
        """Does the same without this device's half-precision accumulators. Gives None if it has none."""

    def run_rounded(self, dtype: str, scale: float) -> Result:
        """Runs float32's stage on inputs, weights and incoming gradients that are rounded as the candidate's are."""

    def run_changed(self, change: Callable[[np.ndarray], np.ndarray], backward: bool = False) -> Result:
        """Runs float32's stage with `change` applied to each of its inputs and trained weights."""

    def traced(self, backward: bool, scale: float) -> TracedStage: ...


Way = Callable[[], StagePair]
"""One way to run a call again. It raises if the call cannot be reproduced like that."""


class PairedPass(Protocol):
    """One batch at one set of weights, run through both models."""

    rows: int
    reference_loss: float

    @property
    def candidate_loss(self) -> float: ...

    def stages(self) -> Iterator[tuple[str, list[Way]]]:
        """Gives the path of each call in the order they finished, with the ways to try in turn."""

    def last_call(self, where: str) -> StagePair | None:
        """Gives the last call of this layer, or None if `where` is no layer that ran."""

    def cast_inputs(self) -> list[tuple[str, np.ndarray]]:
        """Gives the model's inputs that the candidate casts to half precision, each with its name if it has one."""

    def unexamined(self) -> list[Unexamined]:
        """Lists what the replays so far had to go without."""
