"""Epochs and the user's callbacks inside an audit's training, which is one long epoch to Keras."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from mpexp.backend.gradients import optimizers_of
from mpexp.engine.progress import TrainingProgress
from mpexp.errors import ModelError, MpexpError
from mpexp.keras_support.logs import logged_loss, loss_names
from mpexp.training.batches import rows_of
from mpexp.training.indexed import Schedule

Logs = dict[str, float]


def numbers(logs: Mapping[str, Any]) -> Logs:
    """Leaves out the metrics that are arrays, and whatever else a callback has added."""
    arrays = {name: np.asarray(value) for name, value in logs.items() if np.isscalar(value) or hasattr(value, "shape")}
    return {name: float(array) for name, array in arrays.items() if array.ndim == 0 and array.dtype.kind not in "OSU"}


def as_validation(logs: Mapping[str, Any]) -> Logs:
    """Names `evaluate`'s logs as `fit` does, and adds `val_loss` and `val_accuracy` however the step names those."""
    metrics = {f"val_{name}": value for name, value in numbers(logs).items()}
    if loss_names(logs):
        metrics["val_loss"] = logged_loss(dict(logs))
    accuracies = [value for name, value in metrics.items() if name.endswith(("accuracy", "acc"))]
    if accuracies:
        metrics.setdefault("val_accuracy", accuracies[0])
    return metrics


def learning_rate(model: keras.Model) -> Logs:
    """Gives that of the next step, or nothing where a model has several optimizers, or one made of several."""
    rates = [getattr(optimizer, "learning_rate", None) for optimizer in optimizers_of(model)]
    if len(rates) != 1 or rates[0] is None:
        return {}
    return {"learning_rate": float(keras.ops.convert_to_numpy(rates[0]))}


def monitored(callback: keras.callbacks.Callback) -> str | None:
    """Names the log that it acts on."""
    name = getattr(callback, "monitor", None)
    return name if isinstance(name, str) and getattr(callback, "save_best_only", True) else None


def require_monitored(callbacks: Sequence[keras.callbacks.Callback], logs: Mapping[str, Any]) -> None:
    """Refuses a callback that monitors what is not logged. Keras would only warn, and train on without it."""
    for callback in callbacks:
        name = monitored(callback)
        if name and name not in logs:
            raise MpexpError(
                f"{type(callback).__name__} monitors {name}, which is not logged. Set its monitor to one of: "
                f"{', '.join(logs)}."
            )


class EpochLog:
    """Records each epoch of an audit or a training in one form, and tells the progress of it."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], progress: TrainingProgress) -> None:
        self._callbacks, self._progress = tuple(callbacks), progress
        self.rate: Logs = {}
        """The learning rate with which the current epoch began."""
        self.records: list[Logs] = []
        """Each has its `epoch`, from 1, and its last `step`, from 0."""

    def begin(self, model: keras.Model) -> None:
        self.rate = learning_rate(model)

    def end(self, epoch: int, step: int, logs: Mapping[str, Any]) -> Logs:
        """`logs` are as `fit` gives them. The record has a `loss` and a `val_loss`, however the steps name those."""
        require_monitored(self._callbacks, logs)
        held_out = {name.removeprefix("val_"): value for name, value in logs.items() if name.startswith("val_")}
        of_training = {name: value for name, value in logs.items() if not name.startswith("val_")}
        found = numbers(logs) | {"loss": logged_loss(of_training)} | as_validation(held_out)
        self.records.append({"epoch": epoch + 1, "step": step, **self.rate, **found})
        self._progress.epoch(step, self.records[-1])
        return self.records[-1]


class Epochs(keras.callbacks.Callback):
    """Runs the epochs and the user's callbacks.

    With `leader`, the logs of the float32 epochs, the callbacks see those instead and cannot stop the training.

    They then act at the same steps and in the same way as they did in float32, so that the pair stays a pair.
    """

    def __init__(
        self,
        schedule: Schedule,
        callbacks: list[keras.callbacks.Callback],
        leader: list[Logs] | None,
        validate: Callable[[], Logs],
        progress: TrainingProgress,
    ) -> None:
        super().__init__()
        self._rows, self._steps = [rows_of(batch) for batch in schedule.batches], len(schedule)
        self._own, self._leader, self._validate = callbacks, leader, validate
        self._log = EpochLog(() if leader else callbacks, progress)
        self._batches: list[Logs] = []
        self._stopping = False
        self.logs: list[Logs] = []

    @property
    def may_stop_after(self) -> range:
        return range(len(self._rows) - 1, self._steps, len(self._rows)) if self._own and not self._leader else range(0)

    def on_train_begin(self, logs: Any = None) -> None:
        self._trained, size = self.model, len(self._rows)
        self._callbacks = keras.callbacks.CallbackList(
            self._own, model=self._trained, verbose=0, epochs=self._steps // size, steps=size
        )
        self._tell("on_train_begin")

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch, index = divmod(batch, len(self._rows))
        if index == 0:
            self._tell("on_epoch_begin", epoch)
            self._log.begin(self.model)
        self._tell("on_train_batch_begin", index)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        epoch, index = divmod(batch, len(self._rows))
        self._batches.append(numbers(logs))
        self._tell("on_train_batch_end", index, logs)
        ended = index == len(self._rows) - 1
        if ended:
            self._end(epoch, batch)
        self._stopping |= self._trained.stop_training
        self._trained.stop_training = self._stopping and ended and not self._leader

    def finish(self) -> bool:
        """Lets the callbacks end, which may change the weights. Returns whether the training was a whole one."""
        self._tell("on_train_end", self.logs[-1] if self.logs else {})
        return len(self.logs) * len(self._rows) == self._steps or (self._stopping and not self._leader)

    def _tell(self, hook: str, *arguments: Any) -> None:
        try:
            getattr(self._callbacks, hook)(*arguments)
        except Exception as error:
            # Any other error in a candidate's training would be put down to its precision.
            raise ModelError(f"A callback's {hook} raised {type(error).__name__}: {error}") from error

    def _end(self, epoch: int, step: int) -> None:
        batches, self._batches = self._batches, []
        _ = self.model  # On JAX, asking for the model copies the step's state into its variables.
        logs = {name: float(np.average([one[name] for one in batches], weights=self._rows)) for name in batches[0]}
        record = self._log.end(epoch, step, logs | self._validate() | self._log.rate)
        self.logs.append({name: value for name, value in record.items() if name not in ("epoch", "step")})
        self._tell("on_epoch_end", epoch, dict((self._leader or self.logs)[epoch]))
