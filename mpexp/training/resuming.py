"""Brings a new `fit` to the place where a checkpoint was taken."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from mpexp import backend
from mpexp.errors import CannotResumeError
from mpexp.keras_support import internals
from mpexp.training import variable_state
from mpexp.training.checkpointing import Checkpointer, CheckpointOptions
from mpexp.training.checkpoints import Checkpoint
from mpexp.training.indexed import IndexedBatches
from mpexp.training.streams import Stream
from mpexp.training.training_state import EPOCH_STREAM, TrainingState

HOOKS = [f"on_{part}_{edge}" for part in ("epoch", "train_batch", "test", "test_batch") for edge in ("begin", "end")]


@dataclass(frozen=True)
class Resumption:
    checkpoint: Checkpoint
    accept: Callable[[], None] = lambda: None
    """This is called once the checkpoint is known to fit.

    No callback has acted, and no file has changed, before that.
    """
    exact: bool = True
    """Whether to read past a stream's batches of all the earlier epochs, or only those of the checkpoint's."""
    same_precision: bool = True
    changed: bool = False
    """Whether the checkpoint's owner is no longer as it says."""


class Resumer(keras.callbacks.Callback):
    """Goes last. Until the place is reached, the steps do nothing and the other callbacks hear nothing.

    `IndexedBatches` go straight to the place. No framework can store that of a stream, with its shuffling and
    augmentation, so a stream is read from its start. The first step and the first validation are real, since they
    create variables and draw seeds, and the checkpoint then undoes them.
    """

    def __init__(
        self,
        resumption: Resumption,
        state: TrainingState,
        checkpointer: Checkpointer,
        options: CheckpointOptions,
        streams: tuple[Stream, Stream | None],
    ) -> None:
        super().__init__()
        self._resumption, self._checkpoint = resumption, resumption.checkpoint
        self._state, self._checkpointer, self._options = state, checkpointer, options
        train, validation = streams
        self._indexed = train.data if isinstance(train.data, IndexedBatches) else None
        self._reads_a_stream = not (self._indexed is not None and (validation is None or validation.repeats))
        self._undo, self._skipping, self._idle = ExitStack(), ExitStack(), set[str]()
        self._epoch = 0
        self.arrived = False
        self._mute(state.monitor, HOOKS)
        for callback in (*state.callbacks, state.watcher, checkpointer):
            self._mute(callback, [*HOOKS, "on_train_begin", "on_train_end"])

    def first_epoch(self, epochs: int) -> int:
        """Gives the `initial_epoch` of the new `fit`."""
        replays = self._reads_a_stream and self._resumption.exact and not self._checkpoint.ends(epochs)
        return 0 if replays else self._checkpoint.epoch

    def close(self) -> None:
        self._skipping.close()
        self._undo.close()

    def on_train_begin(self, logs: Any = None) -> None:
        self._undo.enter_context(self._state.monitor.looking_away())
        self._use_train_function(self.model.train_function)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.arrived:
            return
        self._epoch, checkpoint = epoch, self._checkpoint
        if epoch == checkpoint.epoch and EPOCH_STREAM in checkpoint.variables:
            backend.active().restore_stream(checkpoint.variables[EPOCH_STREAM])
        if self._indexed is not None:
            is_inside = epoch == checkpoint.epoch and checkpoint.batch is not None
            last = min(checkpoint.batch or 0, self._indexed.per_epoch - 1) if is_inside else self._indexed.per_epoch - 1
            groups = last // self.model.steps_per_execution
            self._indexed.begin(epoch, groups * self.model.steps_per_execution)
            self._skipping.enter_context(internals.skipping_groups(groups))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.arrived:
            return
        self._skipping.close()
        self._options.stop_if_interrupted()
        if (self._epoch, batch) == (self._checkpoint.epoch, self._checkpoint.batch):
            self._arrive()
        elif "train" not in self._idle:
            self._use_train_function(self._idle_function("train"))

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.arrived:
            self._options.stop_if_interrupted()

    def on_test_end(self, logs: Any = None) -> None:
        if not self.arrived and "test" not in self._idle:
            self._idle_function("test")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.arrived or epoch != self._checkpoint.epoch:
            return
        if self._checkpoint.batch is not None:
            raise CannotResumeError(
                "An epoch has fewer batches than when the checkpoint was taken.", "Restore the data."
            )
        self._arrive()

    def _arrive(self) -> None:
        model = self.model  # On JAX, asking for the model copies the step's state back into its variables.
        resumption, checkpoint = self._resumption, self._checkpoint
        assignments = self._state.match(model, checkpoint, resumption.same_precision)
        self.arrived = True
        self.close()
        resumption.accept()
        self._state.restore(model, checkpoint, assignments, self._options.folder)
        if checkpoint.generators and not self._reads_a_stream:  # A stream may have drawn from them, ahead of its step.
            variable_state.restore_generators(checkpoint.generators)
        self._checkpointer.go_on_from(checkpoint, rewrite=resumption.changed)
        checkpoint.variables.clear()

    def _mute(self, callback: keras.callbacks.Callback, hooks: list[str]) -> None:
        for hook in hooks:
            self._undo.enter_context(internals.replaced(callback, hook, lambda _: lambda *args, **kwargs: None))

    def _use_train_function(self, function: Callable[..., Any]) -> None:
        """Has the model train with `function`, but return the checkpoint's logs.

        From those, `fit` takes the logs of an epoch that has no step left.
        """

        def with_saved_logs(*args: Any) -> Any:
            result = function(*args)
            logs, *state = result if isinstance(result, tuple) else (result,)
            # A checkpoint of version 1 has none. The first step's names are enough for `fit` to ask its metrics.
            self._state.step_logs = self._checkpoint.logs or self._state.step_logs or dict(logs)
            return (self._state.step_logs, *state) if state else self._state.step_logs

        self._undo.callback(setattr, self.model, "train_function", self.model.train_function)
        self.model.train_function = with_saved_logs

    def _idle_function(self, kind: str) -> Callable[..., Any]:
        model = self.model  # On several devices, JAX reads from the variables where the step's state belongs.
        self._idle.add(kind)
        self._undo.callback(setattr, model, f"{kind}_function", getattr(model, f"{kind}_function"))
        with internals.replaced(model, f"{kind}_step", lambda _: _idle_step):
            getattr(model, f"make_{kind}_function")(force=True)
        return getattr(model, f"{kind}_function")


def _idle_step(*args: Any) -> Any:
    """A stateless backend passes the state before the data, and wants it back."""
    logs = {"loss": ops.zeros(())}
    return logs if len(args) == 1 else (logs, args[0])
