"""Keeps checkpoints during a `fit`, and brings a new `fit` to where one was taken."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp import backend
from mpexp.backend.gradients import optimizers_of
from mpexp.errors import DataError, ModelError
from mpexp.keras_support import internals
from mpexp.keras_support.paths import recurrent_paths, variable_paths
from mpexp.monitor import PrecisionMonitor
from mpexp.training.checkpoints import Checkpoint
from mpexp.training.runner import state_of

HOOKS = ("epoch", "train_batch", "test", "test_batch")
OPERATION = "/operation"
STREAM, EPOCH_STREAM = "/stream", "/epoch_stream"
"""The framework's own random stream, and as it was when the epoch drew its order from it."""
TIME_SHARE, GRACE_SECONDS = 0.02, 1.0
"""An epoch's end gets a checkpoint of its own while all of them have cost no more than this."""


@dataclass(frozen=True)
class Keeping:
    path: Path
    owner: dict[str, Any]
    seconds: float
    """The most between two checkpoints."""
    stop_if_interrupted: Callable[[], None]
    earlier: Checkpoint | None = None
    exact: bool = True
    """Whether to read past the batches of all the earlier epochs, or only those of the checkpoint's."""

    def first_epoch(self, epochs: int) -> int:
        """Of the new `fit`."""
        if (earlier := self.earlier) is None:
            return 0
        finished = earlier.stopped or (earlier.batch is None and earlier.epoch == epochs - 1)
        return 0 if self.exact and not finished else earlier.epoch


class Checkpointer(keras.callbacks.Callback):
    """Goes last, after the `others`, of which the first is the monitor.

    No framework can store the place of every kind of data source, with its shuffling and augmentation. So a resumed
    `fit` reads its data from the start, with steps that do nothing and callbacks that hear nothing, up to the place.
    Only its first step and validation are real, since they create variables and draw seeds.
    """

    def __init__(
        self,
        keeping: Keeping,
        others: list[keras.callbacks.Callback],
        unseeded: keras.random.SeedGenerator,
        is_sound: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._keeping, self._others, self._unseeded, self._is_sound = keeping, others, unseeded, is_sound
        self._awaited, self._epoch = keeping.earlier, 0
        self._undo, self._idle = ExitStack(), set[str]()
        self._began = self._saved = time.monotonic()
        self._spent = 0.0

    def on_train_begin(self, logs: Any = None) -> None:
        self._trained = self.model
        if self._awaited:
            self._mute(self._others[1:])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if self._awaited and self._awaited.epoch == epoch and EPOCH_STREAM in self._awaited.variables:
            backend.active().restore_stream(self._awaited.variables[EPOCH_STREAM])
        self._epoch_stream = backend.active().stream_state()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._awaited:
            self._keep(batch, time.monotonic() - self._saved >= self._keeping.seconds)
            return
        self._keeping.stop_if_interrupted()
        if (self._epoch, batch) == (self._awaited.epoch, self._awaited.batch):
            self._restore(self._awaited)
        elif "train" not in self._idle:
            self._mute(self._others[:1])
            self._make_idle("train")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._keeping.stop_if_interrupted()

    def on_test_end(self, logs: Any = None) -> None:
        if self._awaited and "test" not in self._idle:
            self._make_idle("test")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._awaited:
            now, last = time.monotonic(), self._trained.stop_training or epoch == self.params["epochs"] - 1
            affordable = self._spent <= TIME_SHARE * (now - self._began) + GRACE_SECONDS
            self._keep(None, last or affordable or now - self._saved >= self._keeping.seconds)
        elif epoch == self._awaited.epoch:
            if self._awaited.batch is not None:
                raise DataError("An epoch has fewer batches than when the checkpoint was taken. Restore the data.")
            self._restore(self._awaited)

    def _keep(self, batch: int | None, due: bool) -> None:
        try:
            self._keeping.stop_if_interrupted()
        except KeyboardInterrupt:
            due = True
            raise
        finally:
            if due and self._is_sound():
                self._save(batch)

    def _save(self, batch: int | None) -> None:
        start, variables = time.monotonic(), state_of(self._variables())
        if self._epoch_stream is not None:
            variables |= {STREAM: backend.active().stream_state(), EPOCH_STREAM: self._epoch_stream}
        states, stopped = list(map(_state_of_callback, self._others)), bool(self._trained.stop_training)
        Checkpoint(self._keeping.owner, self._epoch, batch, stopped, variables, states).save(self._keeping.path)
        self._saved = time.monotonic()
        self._spent += self._saved - start

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._undo.close()
        self._awaited, variables = None, self._variables()
        if checkpoint.variables.pop(EPOCH_STREAM, None) is not None:
            backend.active().restore_stream(checkpoint.variables.pop(STREAM))
        shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        for name, _ in sorted(shapes.items() ^ {key: np.shape(a) for key, a in checkpoint.variables.items()}.items()):
            raise ModelError(
                f"The model differs from the checkpoint's, first at {name}. Restore the builder, or leave out "
                "resume=true to start again."
            )
        for callback, state in zip(self._others, checkpoint.callbacks, strict=True):
            if checkpoint.batch is not None:
                callback.on_epoch_begin(checkpoint.epoch, {})
            for name, value in state.items():
                is_operation = isinstance(value, dict) and OPERATION in value
                vars(callback)[name] = getattr(ops, value[OPERATION]) if is_operation else value
        for name, variable in variables.items():
            variable.assign(ops.cast(checkpoint.variables[name], variable.dtype))
        checkpoint.variables.clear()
        self._trained.stop_training, self._saved = checkpoint.stopped, time.monotonic()

    def _variables(self) -> dict[str, keras.Variable]:
        model = self.model  # On JAX, asking for the model copies the step's state back into its variables.
        groups = {
            "optimizer": [variable for optimizer in optimizers_of(model) for variable in optimizer.variables],
            "metric": model.metrics_variables,
            "unseeded": [self._unseeded.state],
        }
        others = {f"/{kind}/{index}": one for kind, group in groups.items() for index, one in enumerate(group)}
        return variable_paths(model) | recurrent_paths(model) | others

    def _mute(self, callbacks: list[keras.callbacks.Callback]) -> None:
        for callback in callbacks:
            for hook in (f"on_{name}_{edge}" for name in HOOKS for edge in ("begin", "end")):
                self._undo.enter_context(internals.replaced(callback, hook, lambda _: lambda *args, **kwargs: None))

    def _make_idle(self, kind: str) -> None:
        model = self.model  # On several devices, JAX reads from the variables where the step's state belongs.
        self._idle.add(kind)
        self._undo.callback(setattr, model, f"{kind}_function", getattr(model, f"{kind}_function"))
        with internals.replaced(model, f"{kind}_step", lambda _: _idle_step):
            getattr(model, f"make_{kind}_function")(force=True)


def _idle_step(*args: Any) -> Any:
    """A stateless backend passes the state before the data, and wants it back."""
    logs = {"loss": ops.zeros(())}
    return logs if len(args) == 1 else (logs, args[0])


def _state_of_callback(callback: keras.callbacks.Callback) -> dict[str, Any]:
    if isinstance(callback, PrecisionMonitor):  # Its options are those of the run that resumes.
        return {name: vars(callback)[name] for name in callback.COUNTS}
    state = {name: value for name, value in vars(callback).items() if name != "params" and _is_numeric(value)}
    for name, value in vars(callback).items():
        # Keras's callbacks choose their comparison, and the sign of `min_delta` with it, after the first epoch.
        if callable(value) and getattr(ops, operation := getattr(value, "__name__", ""), None) is value:
            state[name] = {OPERATION: operation}
    return state


def _is_numeric(value: Any) -> bool:
    if type(value) is dict:
        return all(isinstance(key, str) and _is_numeric(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_numeric, value))
    if isinstance(value, np.ndarray | np.generic):
        return np.can_cast(value.dtype, np.float64)
    return value is None or isinstance(value, int | float)
