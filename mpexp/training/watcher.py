"""Follows a training's steps and epochs, and stops one that is lost."""

from typing import Any

import keras

from mpexp.engine.progress import TrainingProgress
from mpexp.errors import DataError
from mpexp.formats.finiteness import breaks_loss
from mpexp.keras_support.logs import logged_loss
from mpexp.report import Finding
from mpexp.settings import MONITORED
from mpexp.training.epochs import EpochLog, Logs


class Watcher(keras.callbacks.Callback):
    """Tells the progress of each step and epoch."""

    def __init__(self, callbacks: list[keras.callbacks.Callback], progress: TrainingProgress) -> None:
        super().__init__()
        self._progress, self._log = progress, EpochLog(callbacks, progress)
        self.steps = self._steps_before = 0
        self.failure: Finding | None = None

    @property
    def epochs(self) -> list[Logs]:
        return self._log.records

    def state(self) -> dict[str, Any]:
        return {
            "epochs": self.epochs,
            "steps": self.steps,
            "_steps_before": self._steps_before,
            "_rate": self._log.rate,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._log.records, self._log.rate = state["epochs"], state["_rate"]
        self.steps, self._steps_before = state["steps"], state["_steps_before"]

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._log.begin(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps, loss = self._steps_before + batch + 1, logged_loss(logs)
        watched = {name: value for name, value in logs.items() if name.partition("/")[0] in MONITORED}
        self._progress.step(self.steps - 1, {"loss": loss, **watched})
        if breaks_loss(loss):
            self._fail("finite_loss", f"The loss is not finite at step {self.steps - 1:,}.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.steps == self._steps_before:
            raise DataError(f"The data ran out before epoch {epoch + 1}. Repeat it, or lower train.epochs.")
        skipped_before = self.epochs[-1]["skipped_steps"] if self.epochs else 0
        steps, self._steps_before = self.steps - self._steps_before, self.steps
        record = self._log.end(epoch, self.steps - 1, logs)
        if record["skipped_steps"] - skipped_before >= steps and record["loss_scale"] < 1:
            self._fail("skipped_steps", f"No gradient of epoch {epoch + 1} was finite, at any loss scale.")

    def _fail(self, check: str, message: str) -> None:
        self.failure = self.failure or Finding(check, "fail", message)
        self.model.stop_training = True
