"""What training and replay observed, as plain NumPy. Checks and reports read nothing else."""

from dataclasses import dataclass, field, replace

import numpy as np

from mpexp.numerics.formats import E4M3, Format, format_of
from mpexp.settings import LOSS_MARGIN, Execution, Policy

State = dict[str, np.ndarray]
"""Every weight and seed of a model, by `<where>/<name>`, and the states of stateful recurrent layers."""

FLOOR_FACTOR = 4.0
"""An error is more than rounding once it is this many times its floor. Sound arithmetic reaches about 2."""


@dataclass(frozen=True)
class Run:
    """One training. The baseline of a scan has no steps."""

    execution: Execution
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
    dynamic_scale: bool = False
    updates: list[list[int]] = field(default_factory=list)
    """The indices of the weights in each call of an optimizer. A custom step may make several."""
    initial_state: State = field(default_factory=dict, repr=False)
    final_state: State = field(default_factory=dict, repr=False)
    last_update: State = field(default_factory=dict, repr=False)
    """What the last step added to each trainable weight."""
    worst_batch: int = 0
    """Of the training and then the validation batches, the one whose inference loss is furthest from float32's."""
    epochs: list[dict[str, float]] = field(default_factory=list)
    """Each epoch's logs, as `fit` names them. Only the command line's audits keep them."""

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.losses).all())

    @property
    def first_applied(self) -> int | None:
        """The first step that the loss scaler did not skip."""
        applied = np.flatnonzero(~self.skipped)
        return int(applied[0]) if len(applied) else None

    @property
    def first_broken(self) -> int | None:
        """The first step whose loss, or whose applied gradient, is not finite."""
        broken = ~np.isfinite(self.losses) | (~np.isfinite(self.gradient_norms).all(axis=1) & ~self.skipped)
        return int(broken.argmax()) if broken.any() else None

    @property
    def inference_settled(self) -> bool:
        """Whether inference has made half the progress of training. Moving statistics lag far behind in a short run."""
        if not len(self.losses):  # A scan takes the statistics as they are given.
            return True
        first, final = float(self.losses[0]), self.metrics["final_loss"]
        allowed = max((first + final) / 2, final + abs(final) / 2)
        return self.metrics.get("inference_loss", np.nan) <= allowed

    def epoch_loss(self, epoch: int) -> float:
        """The mean loss of an epoch, counted from 1, or of the last if there are fewer."""
        end = min(epoch * self.steps_per_epoch, len(self.losses))
        with np.errstate(invalid="ignore"):
            return float(self.losses[max(end - self.steps_per_epoch, 0) : end].mean())


@dataclass(frozen=True)
class LayerDtypes:
    where: str
    kind: str
    """The layer's class name."""
    compute: str
    """`float8` for a quantized layer, which computes in bfloat16 around its product."""
    variable: str | None
    """None for a layer without weights of its own."""
    output: str | None
    """None for a layer that was never called."""
    leaf: bool = True
    """Whether it has no sublayers."""


@dataclass(frozen=True)
class Mechanism:
    """What goes wrong inside a stage."""

    cause: str
    detail: str
    source: str | None = None


@dataclass(frozen=True)
class Split:
    """An error, divided by running float32 once more on inputs and weights rounded as the candidate rounds them."""

    own: float
    """The candidate against that run: the stage's own arithmetic."""
    floor: float
    """That run against the reference: how much the stage magnifies the rounding of what it is given."""


@dataclass(frozen=True)
class Float8Loss:
    """What a quantized layer loses, as shares. A row is a vector along the output's last axis."""

    typical: float
    """Of the median row, to the range of its scales alone: values that are flushed to zero, or clipped."""
    worst: float
    """The same of the worst row. Zero if that cannot move the loss."""
    variation: float
    """Of how much the output varies over the rows, to range and rounding together."""


@dataclass(frozen=True)
class Replay:
    """One stage (a layer, `input` or `loss`) run alone on what float32 saw.

    Errors are in unit roundoffs, and infinite where the candidate is not finite.
    """

    where: str
    output_error: float
    gradient_error: float | None
    state_error: float | None
    """Relative to the size of the update."""
    largest: float
    """The largest magnitude among the float32 outputs."""
    smallest: float
    """The first percentile of their non-zero magnitudes."""
    underflow_share: float
    """The share of non-zero float32 outputs that the format rounds to zero."""
    role: str = "layer"
    """`input`, `layer`, `loss`; or `block` or `model`, for the operations between the layers that it calls."""
    probe: str = "at the first weights"
    decisive: bool = True
    """False in inference mode while float32's own moving statistics have not settled."""
    sources: tuple[str, ...] = ()
    """The stages that produced its inputs."""
    largest_input: float = 0.0
    """Among the inputs that reach it in half precision."""
    worst_channel: int | None = None
    worst_channel_error: float | None = None
    weighted_error: float | None = None
    """The output error, with each value weighted by how much the loss depends on it."""
    negligible: bool = False
    """Whether the output error moves the loss by less than one roundoff."""
    output_split: Split | None = None
    """None where the error is too small to look into."""
    gradient_split: Split | None = None
    kernel_error: float | None = None
    """An error that went away without the CPU's half-precision accumulators."""
    lost_gradient: float | None = None
    """The share of float32's gradient that rounds to zero at the live loss scale."""
    overflow_scale: float | None = None
    """A loss scale at which the backward pass overflows, although it does not at a lower one."""
    mechanism: Mechanism | None = None
    float8: Float8Loss | None = None
    """Set for a quantized layer, which is judged by this instead of its errors."""

    def headroom(self, format_: Format) -> float:
        """The factor by which the outputs could grow before they overflow."""
        return format_.largest / self.largest if self.largest else np.inf


@dataclass(frozen=True)
class Crash:
    where: str
    """A layer's path, `loss`, `optimizer`, `metric/<name>`, one of the model's own steps, or its name."""
    phase: str
    error: str
    source: str | None = None


@dataclass(frozen=True)
class Trials:
    """Trainings to judge a loss by. The first of each side starts from the exact weights, the rest from jittered."""

    execution: Execution
    baseline: tuple[dict[str, float], ...]
    candidate: tuple[dict[str, float], ...]


@dataclass(frozen=True)
class Gap:
    """How far the candidate is from float32, as a share of float32's value."""

    error: float
    floor: float = 0.0
    """How far float32 itself moves under a jitter like rounding. Zero where the error is too small to ask."""

    def exceeds(self, limit: float, floor_factor: float = FLOOR_FACTOR) -> bool:
        return self.error > max(limit, floor_factor * self.floor)


@dataclass(frozen=True)
class Prediction:
    """One output of `predict`, with the same weights on both sides. Errors are shares of its spread over the rows."""

    name: str
    rows: int
    typical: Gap
    """The median row's. For an output that is sampled, the distance between the two distributions."""
    size_error: float = 0.0
    """The median row's error over its size, in roundoffs."""
    worst_error: float = 0.0
    """Of the rows that stand out, the worst that no jitter of float32 moves as far."""
    worst_row: tuple[int, int] | None = None
    """Its batch, of the training and then the validation batches, and its place in that."""
    wrong_label: bool = False
    """Whether a whole number differs in that row, which counts as an error of 1."""
    sampled: bool = False
    informative: bool = True
    """False where the loss hardly rises when the rows swap labels, so that the spread means nothing yet."""
    step: Mechanism | None = None
    """Set where the error arises in the model's own `predict_step`, and not in its `call`."""
    worst_batch: int = 0
    """The one with the largest error in a row, whether or not that stands out."""
    steep: bool = False
    """Whether the worst row moves about as far in float32 when its inputs are off by a roundoff."""


@dataclass(frozen=True)
class MetricGap:
    """One metric of `evaluate`, with the same weights on both sides."""

    name: str
    reference: float
    candidate: float
    gap: Gap
    inherited: bool = False
    """Whether float32's metric is as far off when it is given the candidate's outputs."""
    mechanism: Mechanism | None = None


@dataclass(frozen=True)
class ShortRun:
    """A few training steps on both sides, from the same weights."""

    probe: str
    loss: Gap
    """Of the first step."""
    gradient: Gap
    """Of the norms with which the first step's gradients reach the optimizer."""
    update: Gap
    """Of the change in all the trainable weights."""
    update_ratio: float
    """The size of the candidate's change over that of float32's."""
    states: dict[str, Gap]
    """Of the change in each weight that is not trained."""


@dataclass(frozen=True)
class ScalerTrial:
    """The model's own `train_step` under the loss scaler, computing in float32. Errors are of the weights' change."""

    scaled: Gap
    """At a loss scale of 2**15 against 1. The floor is a second run at 1."""
    skipped: Gap
    """After a step that overflows, against no such step. The floor is what half as many steps would miss."""
    scales_loss: bool
    """Whether the step calls `scale_loss` on every optimizer that unscales."""


@dataclass(frozen=True)
class Misfit:
    """A heavy layer whose sizes do not suit tensor cores."""

    where: str
    sizes: tuple[int, ...]
    """The channels that it takes and gives."""
    multiple: int
    """Of which each should be one."""
    share: float
    """Of the multiply-adds."""


@dataclass(frozen=True)
class Work:
    """The multiply-adds of the products and convolutions in one forward pass."""

    total: int
    low: int
    """Those in the policy's dtype."""
    left: dict[str, int]
    """The others, by the innermost layer that runs them. Gathered only where they are the larger part."""
    misfits: tuple[Misfit, ...] = ()
    casts: int = 0
    """The tensors that are cast because of a pin."""
    cast_values: int = 0


@dataclass(frozen=True)
class Unexamined:
    where: str
    reason: str


@dataclass(frozen=True)
class Evidence:
    policy: Policy
    baseline: Run
    candidate: Run | None
    """None when the model crashed under the policy, and in a scan. Under `float32` it is the baseline itself."""
    dtypes: tuple[LayerDtypes, ...] = ()
    replays: tuple[Replay, ...] = ()
    """Each stage's worst replay, in the order the stages run."""
    measurements: tuple[Replay, ...] = ()
    """Every replay, probe by probe."""
    paths: tuple[str, ...] = ()
    """Of the float32 model's layers, so known even after a crash."""
    crash: Crash | None = None
    heads: dict[str, str] = field(default_factory=dict)
    """The dtype of each model output, by the layer that produces it."""
    weight_dtypes: dict[str, str] = field(default_factory=dict)
    non_finite_outputs: float | None = None
    """The share of the first forward pass's outputs."""
    broken_weight: str | None = None
    """A weight that an update made non-finite, although the loss and gradients were finite until then."""
    step_source: str | None = None
    """`file:line` of the model's `train_step`, if the user wrote it."""
    modes: dict[Execution, float | str] = field(default_factory=dict)
    """The candidate's loss on one batch in each execution mode, or the error it raised there. Needs `modes`."""
    trials: tuple[Trials, ...] = ()
    """One pair of trainings, unless a check needs `repeats`."""
    notes: tuple[str, ...] = ()
    """`unexamined`, as text."""
    loss_margin: float = LOSS_MARGIN
    """How far above float32's a loss may end. `checks.loss_curve.margin` sets it for every check."""
    predictions: tuple[Prediction, ...] = ()
    """Needs `predictions`."""
    metrics: tuple[MetricGap, ...] = ()
    """Needs `metrics`."""
    own_step: bool = False
    """Whether the model has a `train_step` of its own."""
    short_runs: tuple[ShortRun, ...] = ()
    """From the first weights and the trained ones. Needs `steps`, and an own step or half-precision weights."""
    drifts: dict[str, Gap] = field(default_factory=dict)
    """How each weight that is not trained ends, against its change in float32. The floor is the trained weights'."""
    scaler_trial: ScalerTrial | None = None
    """Needs `steps`, and an own step under a loss scale."""
    step_mechanism: Mechanism | None = None
    """What goes wrong in the `train_step`'s own operations, if anything is seen to."""
    gradient_noise: np.ndarray | None = None
    """(weights,): float32's first gradient norms at jittered weights. Gathered where the two sides' differ."""
    work: Work | None = None
    """Needs `work`."""
    unexamined: tuple[Unexamined, ...] = ()
    first_loss: float = np.nan
    """Of the first forward pass."""
    tensor_float32: bool = False
    """Whether the candidate's float32 products kept only 10 bits."""
    feels_tensor_float32: bool = False
    """Where they did not: whether they might on a GPU, and could then do harm."""

    @property
    def kinds(self) -> dict[str, str]:
        """Each layer's class name, by its path."""
        return {layer.where: layer.kind for layer in self.dtypes}

    @property
    def format(self) -> Format:
        return format_of(self.policy.compute_dtype)

    @property
    def quantized(self) -> bool:
        """Whether a layer runs in float8, by the policy or by the builder's own doing."""
        return any(layer.compute == "float8" for layer in self.dtypes)

    @property
    def coarsest(self) -> Format:
        """What the model as a whole is held to: with a float8 layer, e4m3's digits in the range of `format`."""
        return replace(self.format, roundoff=format_of(E4M3).roundoff) if self.quantized else self.format

    @property
    def is_reference(self) -> bool:
        return self.policy.name == "float32"

    @property
    def is_scan(self) -> bool:
        return not len(self.baseline.losses)

    def without(self, where: str, reason: str) -> "Evidence":
        """Records that something was not examined."""
        if any(known.where == where for known in self.unexamined):
            return self
        unexamined = (*self.unexamined, Unexamined(where, reason))
        return replace(self, unexamined=unexamined, notes=(*self.notes, f"{where}: {reason}"))
