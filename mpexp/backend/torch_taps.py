"""Measuring inside PyTorch's training step."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cache
from itertools import compress
from typing import Any

import keras
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mpexp.backend import gradients
from mpexp.backend.packing import Packing
from mpexp.backend.probes import CAST, GROWING, MAGNITUDES, OUTPUT, Probes, Sighting, growing_kind, half_tensors
from mpexp.backend.protocol import Around, Copy, Function, StepGradients
from mpexp.errors import ModelError
from mpexp.keras_support.internals import optimizer_weights
from mpexp.keras_support.paths import is_trained, trained_paths
from mpexp.keras_support.tensors import dtype_of

NAMES = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), "matmul"),
    **{"convolution": "conv2d", "tocopy": "cast", "rsub": "sub", "linalgvectornorm": "norm", "clone": "identity"},
}
"""What the other backends call them."""
HALF_DTYPES = (torch.float16, torch.bfloat16)


class Primitives(TorchDispatchMode):
    """Sends each primitive, also of a backward pass, through `run(primitive, args, kwargs)`."""

    def __init__(self, run: Callable[[Any, tuple, dict], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self._run(func, args, kwargs or {})


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """Copies a tensor from any device into an array of its own dtype."""
    values = tensor.detach().to_dense().cpu()
    is_foreign = values.is_floating_point() and values.dtype not in (torch.float16, torch.float32, torch.float64)
    return (values.float() if is_foreign else values).numpy().astype(dtype_of(tensor))


def name_of(primitive: Any, args: tuple = ()) -> str:
    name = _plain_name(primitive)
    return "square" if name == "pow" and [type(one) is int and one for one in args[1:]] == [2] else name


@cache
def _plain_name(primitive: Any) -> str:
    name = primitive.overloadpacket.__name__.replace("_", "")
    return NAMES.get(name, name)


def operands_of(primitive: Any, args: tuple) -> list[Any]:
    """Gives the tensors and numbers that a primitive computes with, and leaves out axes, sizes and flags."""
    return list(compress(args, _are_operands(primitive)))


@cache
def _are_operands(primitive: Any) -> list[bool]:
    return ["Tensor" in str(one.type) or str(one.type) == "number" for one in primitive._schema.arguments]


class OptimizerTap:
    """Keeps what it measures on the device until it is read."""

    def __init__(self, model: keras.Model, tiny: float | None) -> None:
        for name, value in vars(model).items():
            if isinstance(value, torch.optim.Optimizer):
                raise ModelError(
                    f"The model's {name} is a torch.optim optimizer, which mpexp can neither reset nor measure, and "
                    "Keras's loss scaler does not reach. In train_step, give the gradients to self.optimizer.apply."
                )
        self._model, self._tiny = model, tiny
        self.weights: dict[str, keras.Variable] = {}
        self._slots: dict[int, int] = {}
        self._record = gradients.blank_record(0, tiny)
        self._watch_new_weights()
        self._unread: list[tuple[np.ndarray, Any]] = []
        self.updates: set[tuple[int, ...]] = set()
        self._hooks = ExitStack()
        self._hooks.enter_context(gradients.hooked_optimizers(model, "apply", self._observed))

    def read(self) -> StepGradients:
        skipped = 0
        for places, values in self._unread:
            self._record[places] = array_of(values)
            skipped += int(self._record[1])
        self._unread.clear()
        return gradients.read_record(self._record.copy(), skipped, self._tiny)

    def read_later(self) -> Callable[[], StepGradients]:
        """Reads at once, since Keras waits for every step on PyTorch."""
        step = self.read()
        return lambda: step

    def attach(self) -> None:
        """An eager step needs no way out for its record."""

    def close(self) -> None:
        self._hooks.close()

    def _watch_new_weights(self) -> None:
        new = {name: weight for name, weight in trained_paths(self._model).items() if id(weight) not in self._slots}
        self.weights |= new
        self._slots = {id(weight): slot for slot, weight in enumerate(self.weights.values())}
        self._record = np.concatenate([self._record, gradients.blank_record(len(new), self._tiny)[2:]])

    def _observed(self, apply: Function) -> Function:
        optimizer = apply.__self__  # type: ignore[attr-defined]

        @torch.compiler.disable
        def observed(grads: Any, trainable_variables: Any = None) -> Any:
            weights = optimizer_weights(optimizer) if trainable_variables is None else trainable_variables
            if any(id(weight) not in self._slots and is_trained(weight) for weight in weights):
                self._watch_new_weights()
            given = gradients.by_slot(grads, weights, self._slots)
            if not given:
                return apply(grads, trainable_variables)
            self.updates.add(tuple(given))
            with torch.no_grad():
                scale = gradients.loss_scale(optimizer)
                rows = _measured([gradient.to_dense() for gradient in given.values()], scale, self._tiny)
            result = apply(grads, trainable_variables)
            with torch.no_grad():
                skipped = gradients.was_skipped(rows, scale, gradients.loss_scale(optimizer))
            values = torch.cat([torch.stack([scale, skipped]), rows.ravel()])
            self._unread.append((gradients.places_of(list(given), self._tiny), values))
            return result

        return observed


def _measured(dense: list[torch.Tensor], scale: Any, tiny: float | None) -> torch.Tensor:
    """Gives the rows of `measure_gradients`. Each call of a Keras operation costs as much as several primitives."""
    columns = [torch.stack([torch.linalg.vector_norm(one, dtype=torch.float32) for one in dense]) / scale]
    if tiny is not None:
        samples = [one.reshape(-1)[gradients.sampled(one.numel())].float() for one in dense]
        sizes = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True).abs()
        nonzero = sizes > 0
        columns += [(nonzero & (sizes < tiny)).sum(dim=1).float(), nonzero.sum(dim=1).float()]
    return torch.stack(columns, dim=1)


def probed(train_step: Function, probes: Probes) -> Function:
    """Gives a training step that also logs the largest magnitude at each probe.

    It only reads the step's tensors, so the step computes what it did before.
    """

    def step(data: Any) -> Any:
        running: list[keras.Layer] = []
        sightings: list[Sighting] = []

        def call(layer: keras.Layer, run: Callable[[], Any]) -> Any:
            if running and isinstance(running[-1], keras.layers.RNN):  # Each step of its loop would be a probe.
                return run()
            running.append(layer)
            try:
                with Primitives(note) if len(running) == 1 else nullcontext():
                    outputs = run()
            finally:
                running.pop()
            sightings.extend(Sighting(layer, OUTPUT, one) for one in half_tensors(outputs))
            return outputs

        def note(primitive: Any, args: tuple, kwargs: dict) -> Any:
            result, name = primitive(*args, **kwargs), name_of(primitive, args)
            first = result[0] if isinstance(result, tuple) else result
            if name in GROWING and first.dtype in HALF_DTYPES and not isinstance(running[-1], keras.layers.RNN):
                shapes = [getattr(one, "shape", ()) for one in operands_of(primitive, args)]
                kind = growing_kind(running[-1], name, shapes)
                narrows = type(args[0]) is torch.Tensor and args[0].dtype in (torch.float32, torch.float64)
                if kind and (kind != CAST or narrows):
                    sightings.append(Sighting(running[-1], kind, first))
            return result

        with probes.following(call):
            logs = train_step(data)
        with torch.no_grad():
            sizes = [_largest(one) for one in probes.arrange(sightings)]
        return {**logs, MAGNITUDES: torch.stack(sizes) if sizes else torch.zeros(0)}

    return torch.compiler.disable(step)


def _largest(tensor: torch.Tensor | None) -> torch.Tensor:
    return keras.ops.zeros(()) if tensor is None or not tensor.numel() else tensor.abs().amax().float()


class ListStepper:
    """Keras hands its `train_function` the batches of a group as a list."""

    def __init__(self, model: keras.Model, make: Callable[[], None], around: Around) -> None:
        make()
        single = model.train_function

        def train_function(batches: list[Any]) -> Any:
            logs: dict[str, Any] = {}
            for batch in batches:
                logs = around(batch, lambda batch=batch: single([batch]))  # type: ignore[misc]
            return logs

        model.train_function = train_function

    def copier(self, variables: list[keras.Variable]) -> Callable[[], Copy]:
        packing = Packing(variables)

        @torch.no_grad()
        def copy() -> Copy:
            packed = packing.pack([variable.value for variable in variables], torch.clone, torch.cat)
            return lambda: packing.unpack(list(map(array_of, packed)))

        return copy

    def to_array(self, tensor: Any) -> np.ndarray:
        return array_of(tensor)
