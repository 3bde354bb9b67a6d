"""Puts all that a `fit` carries from one step to the next into a checkpoint, and brings it back."""

from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from mpexp import backend
from mpexp.engine.progress import TrainingProgress
from mpexp.errors import CannotResumeError
from mpexp.monitor import PrecisionMonitor
from mpexp.training import callback_state, variable_state
from mpexp.training.checkpoints import Checkpoint
from mpexp.training.states import state_of
from mpexp.training.watcher import Watcher

STREAM, EPOCH_STREAM = "/stream", "/epoch_stream"
"""The framework's own random stream, and as it was when the epoch drew its order from it."""


class ResumableObserver(TrainingProgress, Protocol):
    def state(self) -> dict[str, Any]:
        """Gives what it needs from a checkpoint, as plain values and arrays."""


class TrainingState:
    """Make it before the `fit`, while the model and the callbacks are as the user made them."""

    def __init__(
        self,
        model: keras.Model,
        unseeded: keras.random.SeedGenerator,
        monitor: PrecisionMonitor,
        callbacks: list[keras.callbacks.Callback],
        observer: ResumableObserver,
    ) -> None:
        self.monitor, self.callbacks, self.watcher = monitor, callbacks, Watcher(callbacks, observer)
        self._unseeded, self._observer = unseeded, observer
        self._first_rates = variable_state.rates_of(model)
        self._first_numbers = list(map(callback_state.numbers_of, callbacks))
        self.step_logs: dict[str, Any] = {}
        """What the latest step returned, before any callback added to it."""
        self.epoch_stream: np.ndarray | None = None

    def checkpoint(self, model: keras.Model, owner: dict[str, Any], epoch: int, batch: int | None) -> Checkpoint:
        variables = state_of(variable_state.variables_of(model, self._unseeded))
        if self.epoch_stream is not None:
            variables |= {STREAM: backend.active().stream_state(), EPOCH_STREAM: self.epoch_stream}
        of_callbacks = [callback_state.state_of_callback(callback, model) for callback in self.callbacks]
        return Checkpoint(
            owner=owner,
            epoch=epoch,
            batch=batch,
            stopped=bool(model.stop_training),
            variables=variables,
            callbacks=[self.monitor.state(), *of_callbacks, self.watcher.state()],
            logs={name: ops.convert_to_numpy(value) for name, value in self.step_logs.items()},
            first_rates=self._first_rates,
            first_numbers=self._first_numbers,
            files=list(map(callback_state.files_of, self.callbacks)),
            generators=variable_state.generator_states(),
            observer=self._observer.state(),
        )

    def edited_rates(self, checkpoint: Checkpoint) -> dict[int, tuple[float, float]]:
        """Gives the old and new learning rate of each optimizer whose rate the builder has changed, by its number."""
        pairs = enumerate(zip(checkpoint.first_rates or (), self._first_rates, strict=False))
        known = {number: (old, new) for number, (old, new) in pairs if old is not None and new is not None}
        return {number: (old, new) for number, (old, new) in known.items() if old != new}

    def match(self, model: keras.Model, checkpoint: Checkpoint, same_precision: bool) -> variable_state.Assignments:
        """Raises if the checkpoint does not fit. It changes nothing."""
        if len(checkpoint.callbacks) != len(self.callbacks) + 2:
            raise CannotResumeError(
                "The callbacks differ from the checkpoint's.", "Restore them, or leave out resume=true to start again."
            )
        saved = {name: value for name, value in checkpoint.variables.items() if name not in (STREAM, EPOCH_STREAM)}
        return variable_state.match_variables(model, self._unseeded, saved, same_precision)

    def restore(
        self, model: keras.Model, checkpoint: Checkpoint, assignments: variable_state.Assignments, folder: Path
    ) -> None:
        """The callbacks have heard nothing so far. They hear the training and its epoch begin, and get their state."""
        of_monitor, *of_callbacks, of_watcher = checkpoint.callbacks
        _assign(assignments)
        for number, (callback, state) in enumerate(zip(self.callbacks, of_callbacks, strict=True)):
            files = checkpoint.files[number] if checkpoint.files else {}
            callback_state.prepare_files(callback, files)
            callback.on_train_begin({})
            state = {name: value for name, value in state.items() if not self._is_edited(checkpoint, number, name)}
            if checkpoint.batch is not None:
                callback_state.restore_callback(callback, state, model)
                callback.on_epoch_begin(checkpoint.epoch, {})
            callback_state.restore_callback(callback, state, model)
            callback_state.restore_files(callback, files, folder)
        _assign(assignments)  # A callback may have changed them, as one that sets the learning rate does.
        variable_state.set_rates(model, {number: new for number, (_, new) in self.edited_rates(checkpoint).items()})
        self.monitor.restore(of_monitor)
        self.watcher.restore(of_watcher)
        self.step_logs, self.epoch_stream = checkpoint.logs or self.step_logs, checkpoint.variables.get(EPOCH_STREAM)
        if STREAM in checkpoint.variables:
            backend.active().restore_stream(checkpoint.variables[STREAM])
        model.stop_training = checkpoint.stopped

    def _is_edited(self, checkpoint: Checkpoint, number: int, name: str) -> bool:
        """Tells whether the user's code now makes the callback with another value, which resuming must not undo."""
        if checkpoint.first_numbers is None:
            return False
        return repr(checkpoint.first_numbers[number].get(name)) != repr(self._first_numbers[number].get(name))


def _assign(assignments: variable_state.Assignments) -> None:
    for variable, value in assignments:
        variable.assign(ops.cast(value, variable.dtype))
