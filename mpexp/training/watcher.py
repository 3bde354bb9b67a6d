"""Follows a training's steps and epochs, and stops one that is lost."""

from typing import Any

import keras

from mpexp.engine.progress import Progress
from mpexp.errors import DataError
from mpexp.keras_support.logs import logged_loss, loss_names
from mpexp.numerics.finiteness import breaks_loss
from mpexp.report import Finding
from mpexp.settings import MONITORED
from mpexp.training.epochs import Logs, as_validation, learning_rate, numbers, require_monitored


class Watcher(keras.callbacks.Callback):
    """Tells the observer of each step and epoch."""

    def __init__(self, callbacks: list[keras.callbacks.Callback], observer: Progress) -> None:
        super().__init__()
        self._callbacks, self._observer = tuple(callbacks), observer
        self.epochs: list[Logs] = []
        self.steps = self._steps_before = 0
        self._rate: Logs = {}
        self.failure: Finding | None = None

    def state(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "steps": self.steps, "_steps_before": self._steps_before, "_rate": self._rate}

    def restore(self, state: dict[str, Any]) -> None:
        self.epochs, self._rate = state["epochs"], state["_rate"]
        self.steps, self._steps_before = state["steps"], state["_steps_before"]

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._rate = learning_rate(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps, loss = self._steps_before + batch + 1, logged_loss(logs)
        watched = {name: value for name, value in logs.items() if name.partition("/")[0] in MONITORED}
        self._observer.step(self.steps - 1, {"loss": loss, **watched})
        if breaks_loss(loss):
            self._fail("finite_loss", f"The loss is not finite at step {self.steps - 1:,}.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.steps == self._steps_before:
            raise DataError(f"The data ran out before epoch {epoch + 1}. Repeat it, or lower train.epochs.")
        require_monitored(self._callbacks, logs)
        held_out = {name.removeprefix("val_"): value for name, value in logs.items() if name.startswith("val_")}
        own = {name: value for name, value in logs.items() if not name.startswith("val_")}
        logs = numbers(logs) | {"loss": logged_loss(own)} | (as_validation(held_out) if loss_names(held_out) else {})
        skipped = logs["skipped_steps"] - (self.epochs[-1]["skipped_steps"] if self.epochs else 0)
        if skipped >= self.steps - self._steps_before and logs["loss_scale"] < 1:
            self._fail("skipped_steps", f"No gradient of epoch {epoch + 1} was finite, at any loss scale.")
        self.epochs.append({"epoch": epoch + 1, "step": self.steps - 1, **self._rate, **logs})
        self._steps_before = self.steps
        self._observer.epoch(self.steps - 1, self.epochs[-1])

    def _fail(self, check: str, message: str) -> None:
        self.failure = self.failure or Finding(check, "fail", message)
        self.model.stop_training = True
