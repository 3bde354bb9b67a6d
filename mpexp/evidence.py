"""What training and replay observed, as plain NumPy. Checks and reports read nothing else."""

from dataclasses import dataclass, field

import numpy as np

from mpexp.settings import Policy


@dataclass(frozen=True)
class Run:
    """One training."""

    execution: str
    """`xla`, `graph` or `eager`."""
    steps_per_epoch: int
    losses: np.ndarray
    """(steps,)"""
    weight_names: tuple[str, ...]
    """`<where>/<weight name>` of each trainable weight."""
    gradient_norms: np.ndarray
    """(steps, weights), unscaled."""
    loss_scales: np.ndarray
    """(steps,), ones without loss scaling."""
    skipped: np.ndarray
    """(steps,), true where the loss scaler dropped the update."""
    metrics: dict[str, float]
    """`final_loss`, `inference_loss` and `rescored_loss` (the weights scored in float32) on the training data,
    `step_seconds`, and where they apply `val_loss`, `val_rescored_loss`, `val_accuracy`, `peak_memory_bytes`."""


@dataclass(frozen=True)
class LayerDtypes:
    where: str
    kind: str
    """The layer's class name."""
    compute: str
    variable: str | None
    """None for a layer without weights of its own."""
    output: str | None
    """None for a layer that was never called."""


@dataclass(frozen=True)
class Replay:
    """One stage (a layer, `input` or `loss`) run alone on what float32 saw. Errors are in unit roundoffs."""

    where: str
    output_error: float
    gradient_error: float | None
    state_error: float | None
    largest: float
    """The largest magnitude among the float32 outputs."""
    smallest: float
    """The first percentile of their non-zero magnitudes."""
    underflow_share: float
    """The share of non-zero float32 outputs that the format rounds to zero."""


@dataclass(frozen=True)
class Evidence:
    policy: Policy
    baseline: Run
    candidate: Run | None
    """None when the model crashed under the policy. Under `float32` it is the baseline itself."""
    dtypes: tuple[LayerDtypes, ...] = ()
    replays: tuple[Replay, ...] = field(default=())
    """Each stage's worst replay, in the order the stages run."""
