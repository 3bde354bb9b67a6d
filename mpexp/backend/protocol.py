"""What a framework must provide. tests/backend/test_contract.py holds each backend to it."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from mpexp.backend.probes import Probes
from mpexp.engine.causes.trace import Trace
from mpexp.settings import Execution

Function = Callable[..., Any]
MOVES = (
    "read",
    "identity",
    "const",
    "gather",
    "index",
    "slice",
    "shape",
    "transpose",
    "broadcast",
    "expand",
    "squeeze",
)
"""An operation with one of these in its name only moves values, so it rounds nothing."""
Gpu = tuple[str, tuple[int, int] | None]
"""A GPU's name and compute capability."""


class Memory(NamedTuple):
    """These figures describe a GPU's memory, in bytes."""

    used: int
    peak: int


@dataclass(frozen=True)
class StepGradients:
    norms: np.ndarray
    """(weights,), unscaled. Zero for a weight that got no gradient."""
    loss_scale: float
    skipped: int
    """The updates that the loss scaler dropped since the last reading."""
    underflows: np.ndarray | None = None
    """(weights, 2): in a sample of each scaled gradient, how many values are subnormal, and how many are not zero."""


class GradientTap(Protocol):
    """Measures gradients where they reach the optimizer, inside the compiled step."""

    weights: dict[str, keras.Variable]
    """The trainable ones, by path, in the order of their norms. Those that a step creates join them."""
    updates: set[tuple[int, ...]]
    """The indices of the weights in each call of an optimizer."""

    def attach(self) -> None:
        """Call after each `make_train_function`."""

    def read(self) -> StepGradients: ...

    def read_later(self) -> Callable[[], StepGradients]:
        """Holds on to what `read` would give now, without waiting for the device. Call the results in their order."""

    def close(self) -> None: ...


Around = Callable[[Any, Callable[[], dict[str, Any]]], dict[str, Any]]
"""Gets a batch, and a function that takes one training step on it and returns the logs. Returns those logs."""
Copy = Callable[[], list[np.ndarray]]
"""Fetches values that are held on the device, where no later step alters them."""


class Stepper(Protocol):
    """Reads a model in the middle of its `train_function`."""

    def copier(self, variables: list[keras.Variable]) -> Callable[[], Copy]:
        """Gives a function that copies their values."""

    def to_array(self, tensor: Any) -> np.ndarray | None:
        """Gives a part of a batch, dense, with the rows of every device.

        Gives None for a part that the batch leaves out.
        """


class Backend(Protocol):
    version: str
    executions: tuple[Execution, ...]
    """The modes that it has, in the order of preference."""
    gpu_fix: str
    """What to do about a GPU that it cannot see."""
    tensor_float32_off: str
    """The code that turns TensorFloat-32 off."""
    accumulates_in_half: bool
    """Whether some eager kernels add up in half precision, where XLA and `unfused` do not."""
    analyses_freely: bool
    """Whether `compiled_memory` can read a step that has run, without compiling it again."""
    splits_evenly: bool
    """Whether each device must get the same number of a batch's rows."""
    is_stateless: bool
    """Whether a step is a function of its state, and so can neither create nor assign variables."""

    def spare_memory(self) -> None:
        """Keeps the framework from taking a GPU's whole memory as it starts, which it does also for work on a CPU."""

    def first_gpu(self) -> Gpu | None: ...

    def other_accelerator(self) -> str | None:
        """Names a device that Keras would use and mpexp does not, such as a TPU."""

    def running_on(self, kind: str) -> AbstractContextManager[set[str]]:
        """Places work on the `cpu` or `gpu`. On the `cpu`, a GPU that is there too changes nothing.

        Gives the cautions, as they arise, about work that a CPU does otherwise than a GPU.
        """

    def uses_tensor_float32(self) -> bool:
        """Tells whether the user's settings let a GPU round the operands of float32 products to 10 bits, if it can."""

    def exact_float32(self) -> AbstractContextManager[Any]:
        """Turns TensorFloat-32 off."""

    def imitated_tensor_float32(self) -> AbstractContextManager[Any]:
        """Rounds those operands on any device, also in a backward pass. A step that is traced inside keeps that."""

    def preserved_seed(self) -> AbstractContextManager[None]:
        """Undoes what `keras.utils.set_random_seed` does to the framework itself."""

    def reseed(self, seed: int) -> None:
        """Restarts the random stream that a running model draws from outside Keras's variables, if there is one."""

    def stream_state(self) -> Any:
        """Gives the state of the stream that `reseed` restarts, as an array, or None if there is no such stream."""

    def restore_stream(self, state: np.ndarray) -> None: ...

    def take_memory(self) -> Memory | None:
        """Gives the GPU's memory, with its peak since the last call, or None if the framework cannot tell."""

    def allow_float64(self) -> AbstractContextManager[None]: ...

    def inside_functions(self) -> AbstractContextManager[None]:
        """Inside it, a function that the user compiled runs as Python, so that the layers which it calls are seen."""

    def is_concrete(self, tensor: Any) -> bool:
        """Tells whether the tensor has a value, which it does not while a function is being traced."""

    def as_tensor(self, value: Any) -> Any:
        """Gives a variable's value or a sparse gradient, as a plain tensor."""

    def as_array(self, tensor: Any) -> np.ndarray:
        """Gives the tensor as an array, in the tensor's own memory where it can. No later step alters the array."""

    def shared(self, array: np.ndarray) -> Any:
        """Gives a tensor that uses the array's own memory where it can.

        No step that it is assigned to alters the array.
        """

    def protector(self) -> Function:
        """Gives a function that copies a tensor, if tensors can change in place.

        Until it changes, it gets the same copy.
        """

    def keeper(self) -> Function:
        """Gives a function like `protector`'s, which also reads a tensor while it is being differentiated."""

    def tapped(self, tensor: Any, note: Callable[[Any], None]) -> Any:
        """Gives the same values. An eager backward pass through them calls `note` with its gradient."""

    def noting_objectives(self, describe: Function) -> AbstractContextManager[list[Any]]:
        """Gives a list that gains `describe(scalar)` for each scalar that is differentiated inside."""

    def narrow_operations(self, function: Callable[[], Any]) -> list[tuple[str, str | None]]:
        """Gives the dtype and the line of each operation of `function` that rounds to a float of under 32 bits."""

    def widened(self) -> AbstractContextManager[Any]:
        """Makes each cast to such a float a cast to float32."""

    def differentiate(self, function: Callable[[list], tuple], primals: list) -> tuple[Any, list]:
        """Runs `function`, which returns a scalar and a by-product. Gives the by-product and the scalar's gradients."""

    def trace(self, function: Callable[[], list[Any]], named: Sequence[tuple[Any, str]] = ()) -> Trace:
        """Gives the primitives from which `function` computes its tensors. `named` says what some given tensors are."""

    def labelled(self, label: str) -> AbstractContextManager[Any]:
        """A trace puts the primitives inside down to the layer with this path, or takes them for a `DRAW`."""

    def drawing_as(self, execution: Execution) -> AbstractContextManager[None]:
        """Inside it, eager code draws from a seed the numbers that a step in this mode does."""

    def restart_streams(self, seed: int) -> None:
        """Does what `reseed` does, and also restarts the streams inside compiled steps, which may be slow."""

    def multiply_adds(self, function: Callable[[], Any]) -> Counter[str]:
        """Counts the multiply-adds of the products and convolutions that `function` runs, by their operands' dtype."""

    def compiled_memory(self, model: keras.Model, train_step: Function, batch: tuple) -> int | None:
        """Gives the bytes of the step's weights, arguments and intermediate values, as XLA lays them out here."""

    def lacks_kernel(self, error: BaseException) -> bool:
        """Tells whether the eager device merely has no kernel for a dtype that XLA takes."""

    def compiled(self, function: Function) -> Function:
        """Gives `function` compiled by XLA, if the backend has that."""

    def unfused(self, function: Function, sums_as_xla: bool = True) -> Function:
        """Gives a `function` that rounds after every operation, unlike XLA, yet adds up in float32, like XLA.

        Without `sums_as_xla`, it adds up in float32 only where a GPU's own kernels do.
        """

    def mapped(self, function: Callable[..., list], execution: Execution) -> Callable[..., list]:
        """Gives a function that runs `function` on each row of some NumPy arrays in turn, and stacks the results."""

    def feed(self, model: keras.Model, batches: keras.utils.PyDataset) -> Any:
        """Gives what to give `fit` and `evaluate` as their data."""

    def fresh_logs(self, model: keras.Model, train_step: Function) -> Function:
        """Gives a training step that logs its own loss instead of the running mean."""

    def quick_to_compile(self, model: keras.Model, train_step: Function) -> Function:
        """Gives a training step that computes the same values, in the form that XLA compiles soonest."""

    def eager_train_step(self, model: keras.Model, batch: tuple) -> tuple[dict[str, Any], list[Any]]:
        """Gives the logs of one step, and the new values of the variables that are not trained. It may assign them."""

    def eager_test_step(self, model: keras.Model, batch: tuple) -> dict[str, Any]:
        """Gives the logs of one step."""

    def eager_predict_step(self, model: keras.Model, data: Any) -> Any:
        """Gives the outputs of one step."""

    def tap_gradients(self, model: keras.Model, tiny: float | None = None) -> GradientTap:
        """Gives a tap on the model's gradients.

        With `tiny`, the smallest normal number, it also counts what underflows.
        """

    def probed(self, model: keras.Model, train_step: Function, probes: Probes) -> Function:
        """Gives a training step that also logs the largest magnitude at each of the `probes`, under `MAGNITUDES`."""

    def step_by_step(self, model: keras.Model, make: Callable[[], None], around: Around) -> Stepper:
        """Has `make` make the `train_function`, and sends each step through `around`, also those of a group."""

    def on_every_device(self, kind: str) -> AbstractContextManager[int]:
        """Models made and trained inside share each batch between the local devices. Gives their number."""

    def on_one_device(self) -> AbstractContextManager[None]:
        """Takes the effect from a distribution that a builder asks for."""
