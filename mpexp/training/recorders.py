"""The callbacks through which a `Runner` watches and steers Keras's loops, and what they read from the logs."""

import time
from collections.abc import Callable, Container
from typing import Any

import keras
import numpy as np

from mpexp.backend.protocol import GradientTap, StepGradients
from mpexp.keras_support.logs import logged_loss
from mpexp.monitor import step_metrics
from mpexp.training.progress import Observer


class BetweenSteps(keras.callbacks.Callback):
    def __init__(self, action: Callable[[int], None]) -> None:
        super().__init__()
        self._action = action

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        _ = self.model  # On JAX, asking for the model copies the step's state back into its variables.
        self._action(batch)


class TrainingRecorder(keras.callbacks.Callback):
    def __init__(
        self,
        tap: GradientTap,
        names: tuple[str, ...],
        observer: Observer,
        last_steps: Container[int],
        before_last: Callable[[], None],
        after_skip: Callable[[int], None],
    ) -> None:
        super().__init__()
        self._tap, self._names, self._observer = tap, names, observer
        self._last_steps, self._before_last, self._skipped = last_steps, before_last, 0
        self._after_skip = after_skip
        """Not for the skips before the first update."""
        self.losses: list[float] = []
        self.gradients: list[StepGradients] = []
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch in self._last_steps:
            _ = self.model  # On JAX, asking for the model copies the step's state back into its variables.
            self._before_last()
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss, gradients = logged_loss(logs), self._tap.read()
        self.seconds.append(time.perf_counter() - self._start)
        self.losses.append(loss)
        self.gradients.append(gradients)
        self._skipped += gradients.skipped
        if gradients.skipped and self._skipped <= batch:
            _ = self.model  # As above, for JAX.
            self._after_skip(batch)
        self._observer.step(batch, {"loss": loss, **step_metrics(gradients, self._names, self._skipped)})


class EvaluationRecorder(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self._means: list[float] = []

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._means.append(logged_loss(logs))

    def batch_losses(self, rows: list[int]) -> np.ndarray:
        """Undoes Keras's running mean. Every loss after a non-finite one is non-finite too."""
        with np.errstate(invalid="ignore"):
            return np.diff(np.array(self._means) * np.cumsum(rows), prepend=0) / rows
