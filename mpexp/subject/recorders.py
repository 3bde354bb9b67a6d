"""The callbacks through which a `Runner` watches and steers Keras's loops, and what they read from the logs."""

import time
from collections.abc import Callable, Container
from typing import Any

import keras
import numpy as np

from mpexp.backend.protocol import GradientTap, StepGradients
from mpexp.engine.progress import Progress
from mpexp.keras_support.logs import logged_loss
from mpexp.monitor import step_metrics


class BeforeSteps(keras.callbacks.Callback):
    """Acts before each of the `steps`, or before every step."""

    def __init__(self, action: Callable[[int], None], steps: Container[int] | None = None) -> None:
        super().__init__()
        self._action, self._steps = action, steps

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._steps is None or batch in self._steps:
            _ = self.model  # On JAX, asking for the model copies the step's state back into its variables.
            self._action(batch)


class AfterSteps(keras.callbacks.Callback):
    """Acts after the last step, before `fit` finalizes the weights."""

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        _ = self.model  # As above, for JAX.
        self._action()


class TrainingRecorder(keras.callbacks.Callback):
    def __init__(
        self, tap: GradientTap, names: tuple[str, ...], progress: Progress, after_skip: Callable[[int], None]
    ) -> None:
        super().__init__()
        self._tap, self._names, self._progress, self._skipped = tap, names, progress, 0
        self._after_skip = after_skip
        """It is not called for the skips before the first update."""
        self.losses: list[float] = []
        self.gradients: list[StepGradients] = []
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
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
        self._progress.step(batch, {"loss": loss, **step_metrics(gradients, self._names, self._skipped)})


class EvaluationRecorder(keras.callbacks.Callback):
    def __init__(self, loss_in: Callable[[dict[str, Any]], float | None]) -> None:
        super().__init__()
        self._loss_in = loss_in
        self._means: list[float] = []

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._means.append(self._loss_in(logs) or 0.0)

    def batch_losses(self, rows: list[int]) -> np.ndarray:
        """Undoes Keras's running mean. Every loss after a non-finite one is non-finite too."""
        with np.errstate(invalid="ignore"):
            return np.diff(np.array(self._means) * np.cumsum(rows), prepend=0) / rows
