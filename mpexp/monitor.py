"""A callback that watches gradients and loss scaling during an ordinary training run."""

import warnings
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.backend.protocol import StepGradients


class LossScaleWarning(RuntimeWarning):
    """The loss scale collapsed."""


class PrecisionMonitor(keras.callbacks.Callback):
    """Adds `grad_norm` (unscaled), `loss_scale` and `skipped_steps` to the logs of each batch and epoch.

    An epoch logs its last step. With `per_weight`, `grad_norm/<where>/<weight name>` is logged too. List the monitor
    before the callbacks that read its logs. It warns once if skipped steps drive the scale under `collapse_below`.
    """

    def __init__(self, per_weight: bool = False, collapse_below: float = 1.0) -> None:
        super().__init__()
        self.per_weight = per_weight
        self.collapse_below = collapse_below

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        model = self.model
        # A `fit` that raised never reached `on_train_end`.
        _release(model)
        self._tap = model.__dict__["_mpexp_tap"] = backend.active().tap_gradients(model)
        model.make_train_function(force=True)
        self._tap.attach()
        self._skipped, self._warned = 0, False
        self._latest: dict[str, float] = {}

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        step = self._tap.read()
        self._skipped += step.skipped
        self._latest = step_metrics(step, tuple(self._tap.weights) if self.per_weight else (), self._skipped)
        if logs is not None:
            logs.update(self._latest)
        if step.skipped and step.loss_scale < self.collapse_below and not self._warned:
            self._warned = True
            warnings.warn(
                f"The loss scale collapsed to {step.loss_scale:g} after {self._skipped} skipped steps: gradients are "
                "not finite at any scale, so the model is not learning from them. mpexp.audit names the layer.",
                LossScaleWarning,
                stacklevel=2,
            )

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is not None:
            logs.update(self._latest)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        _release(self.model)


def step_metrics(step: StepGradients, weight_names: tuple[str, ...], skipped_steps: int) -> dict[str, float]:
    norms = step.norms.astype(np.float64)
    return {
        "grad_norm": float(np.sqrt(norms @ norms)),
        **{f"grad_norm/{name}": norm for name, norm in zip(weight_names, norms.tolist(), strict=False)},
        "loss_scale": step.loss_scale,
        "skipped_steps": skipped_steps,
    }


def _release(model: keras.Model) -> None:
    if tap := vars(model).pop("_mpexp_tap", None):
        tap.close()
        model.make_train_function(force=True)
