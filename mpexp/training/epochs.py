"""Epochs and the user's callbacks inside an audit's training, which is one long epoch to Keras."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from mpexp.backend.gradients import optimizers_of
from mpexp.engine.progress import Progress
from mpexp.errors import ModelError, MpexpError, tolerated
from mpexp.keras_support.logs import logged_loss, loss_names
from mpexp.training.batches import Schedule, rows_of

Logs = dict[str, float]


def numbers(logs: Mapping[str, Any]) -> Logs:
    """Without the metrics that are arrays, and whatever else a callback has added."""
    arrays = {name: np.asarray(value) for name, value in logs.items() if np.isscalar(value) or hasattr(value, "shape")}
    return {name: float(array) for name, array in arrays.items() if array.ndim == 0 and array.dtype.kind not in "OSU"}


def as_validation(logs: Mapping[str, Any]) -> Logs:
    """`evaluate`'s logs under the names that `fit` gives them, with `val_loss` and `val_accuracy` however named."""
    metrics = {f"val_{name}": value for name, value in numbers(logs).items()}
    if loss_names(logs):
        metrics["val_loss"] = logged_loss(dict(logs))
    accuracies = [value for name, value in metrics.items() if name.endswith(("accuracy", "acc"))]
    if accuracies:
        metrics.setdefault("val_accuracy", accuracies[0])
    return metrics


def learning_rate(model: keras.Model) -> Logs:
    """That of the next step. Nothing for a model with several optimizers."""
    with tolerated():  # An optimizer that is made of several has no one rate either.
        (optimizer,) = optimizers_of(model)
        return {"learning_rate": float(optimizer.learning_rate)}
    return {}


def monitored(callback: keras.callbacks.Callback) -> str | None:
    """The log that it acts on."""
    name = getattr(callback, "monitor", None)
    return name if isinstance(name, str) and getattr(callback, "save_best_only", True) else None


def require_monitored(callbacks: Sequence[keras.callbacks.Callback], logs: Mapping[str, Any]) -> None:
    """Keras would only warn, and train on without the callback."""
    for callback in callbacks:
        if (name := monitored(callback)) and name not in logs:
            raise MpexpError(
                f"{type(callback).__name__} monitors {name}, which is not logged. Set its monitor to one of: "
                f"{', '.join(logs)}."
            )


class Epochs(keras.callbacks.Callback):
    """With `leader`, the logs of the float32 epochs, the callbacks see those instead and cannot stop the training.

    They then act at the same steps and in the same way as they did in float32, so that the pair stays a pair.
    """

    def __init__(
        self,
        schedule: Schedule,
        callbacks: list[keras.callbacks.Callback],
        leader: list[Logs] | None,
        validate: Callable[[], Logs],
        progress: Progress,
    ) -> None:
        super().__init__()
        self._rows, self._steps = [rows_of(batch) for batch in schedule.batches], len(schedule)
        self._own, self._leader, self._validate, self._progress = callbacks, leader, validate, progress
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
            self._rate = learning_rate(self.model)
        self._tell("on_train_batch_begin", index)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        epoch, index = divmod(batch, len(self._rows))
        self._batches.append(numbers(logs))
        self._tell("on_train_batch_end", index, logs)
        if ended := index == len(self._rows) - 1:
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
        self.logs.append(logs | self._validate() | self._rate)
        self._progress.epoch(step, {"epoch": epoch + 1, **self.logs[-1]})
        seen = dict((self._leader or self.logs)[epoch])
        require_monitored(self._own, seen)
        self._tell("on_epoch_end", epoch, seen)
