"""Keeps checkpoints during a `fit`, and lets a signal stop it only where one can be taken."""

import shutil
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.keras_support.paths import trained_paths, variable_paths
from mpexp.training.checkpoints import CHECKPOINT_FILE, EARLIER_FILE, Checkpoint
from mpexp.training.training_state import TrainingState

TIME_SHARE, GRACE_SECONDS = 0.02, 1.0
"""An epoch's end gets a checkpoint of its own while all of them have cost no more than this.

The slowest is not counted, since one stall of the disk says nothing about the next checkpoint.
"""
VALIDATION_SECONDS = 10.0
"""After a signal, a validation gets this long to reach the epoch's end and its checkpoint."""


@dataclass(frozen=True)
class CheckpointOptions:
    folder: Path
    owner: Callable[[], dict[str, Any]]
    seconds: float
    """The most between two checkpoints."""
    stop_if_interrupted: Callable[[], None]


class Checkpointer(keras.callbacks.Callback):
    """Goes after the callbacks whose state it keeps."""

    def __init__(self, options: CheckpointOptions, state: TrainingState) -> None:
        super().__init__()
        self._options, self._state = options, state
        self._began = self._saved = time.monotonic()
        self._spent = self._slowest = 0.0
        self._epoch = 0
        self._stop_validation_at: float | None = None
        self._trouble, self._finite = state.monitor.trouble, True
        """These two hold the monitor's trouble, and whether the state was finite, at the latest checkpoint."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        self._state.epoch_stream = backend.active().stream_state()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._keep(batch, time.monotonic() - self._saved >= self._options.seconds)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        try:
            self._options.stop_if_interrupted()
        except KeyboardInterrupt:
            self._stop_validation_at = self._stop_validation_at or time.monotonic() + VALIDATION_SECONDS
            if time.monotonic() >= self._stop_validation_at:
                raise

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        now = time.monotonic()
        is_last = self.model.stop_training or epoch == self.params["epochs"] - 1
        affordable = self._spent - self._slowest <= TIME_SHARE * (now - self._began) + GRACE_SECONDS
        self._keep(None, is_last or affordable or now - self._saved >= self._options.seconds)

    def go_on_from(self, checkpoint: Checkpoint, *, rewrite: bool) -> None:
        """Call once it is restored. With `rewrite` it is taken again, as the training and its owner are now."""
        self._epoch, self._saved = checkpoint.epoch, time.monotonic()
        self._trouble, self._finite = self._state.monitor.trouble, checkpoint.finite
        if rewrite:
            self._save(checkpoint.batch)

    def _keep(self, batch: int | None, due: bool) -> None:
        try:
            self._options.stop_if_interrupted()
        except KeyboardInterrupt:
            due = True
            raise
        finally:
            if due and not self._state.watcher.failure:
                self._save(batch)

    def _save(self, batch: int | None) -> None:
        start, model = time.monotonic(), self.model  # On JAX, this copies the step's state back into the variables.
        checkpoint = self._state.checkpoint(model, self._options.owner(), self._epoch, batch)
        if not all(np.isfinite(checkpoint.variables[name]).all() for name in trained_paths(model)):
            return  # The next step fails.
        finite = not any(np.isnan(checkpoint.variables[name]).any() for name in variable_paths(model))
        trouble, path = self._state.monitor.trouble, self._options.folder / CHECKPOINT_FILE
        try:
            if self._finite and (trouble != self._trouble or not finite) and path.exists():
                _copy_whole(path, path.with_name(EARLIER_FILE))
            replace(checkpoint, finite=finite).save(path)
            self._trouble, self._finite = trouble, finite
        except OSError as error:
            message = f"{path} cannot be written: {error.strerror}. The training goes on, and keeps the one before."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._saved = time.monotonic()
        self._spent += self._saved - start
        self._slowest = max(self._slowest, self._saved - start)


def _copy_whole(source: Path, target: Path) -> None:
    partial = target.with_name(f".{target.name}.partial")
    try:
        shutil.copyfile(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
