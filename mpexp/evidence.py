"""All that an audit observed, as plain values. Checks, blame and reports read nothing else."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from mpexp.formats.closeness import SAME
from mpexp.formats.finiteness import breaks_loss, breaks_update
from mpexp.formats.floats import HALF, Format, format_of
from mpexp.formats.precisions import FLOAT8, INTEGER_MODES, Quantization
from mpexp.observations import Mechanism, Observation, Replay, Unexamined
from mpexp.settings import LOSS_MARGIN, Execution, Policy

__all__ = ["Crash", "Evidence", "LayerDtypes", "Mechanism", "Misfit", "Replay", "Run", "State", "Unexamined", "Work"]

State = dict[str, np.ndarray]
"""Every weight and seed of a model, by `<where>/<name>`, and the states of stateful recurrent layers."""

RECURRENT = "/recurrent/"
"""The names of those recurrent states begin with this."""

CURVE_POINTS = 100


def stretch_starts(steps: int) -> np.ndarray:
    """Cuts a training into at most `CURVE_POINTS` stretches of steps, and gives the first step of each."""
    return np.arange(0, steps, math.ceil(steps / CURVE_POINTS))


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
    """The metrics that docs/results.md lists under report.json, as far as the model has them."""
    dynamic_scale: bool = False
    updates: list[list[int]] = field(default_factory=list)
    """The indices of the weights in each call of an optimizer. A custom step may make several."""
    initial_state: State = field(default_factory=dict, repr=False)
    final_state: State = field(default_factory=dict, repr=False)
    """The state that the last step left, and not an optimizer's moving average of it."""
    last_update: State = field(default_factory=dict, repr=False)
    """What the last update added to each trainable weight."""
    worst_batch: int = 0
    """The batch whose inference loss is furthest from float32's, among the training and then the validation ones."""
    epochs: list[dict[str, float]] = field(default_factory=list)
    """Each epoch's logs, as `fit` names them. Only the command line's audits keep them."""

    @property
    def finite(self) -> bool:
        return not breaks_loss(self.losses).any()

    @property
    def loss_curve(self) -> list[float]:
        """The mean loss of each stretch of steps."""
        starts = stretch_starts(len(self.losses))
        return (np.add.reduceat(self.losses, starts) / np.diff(starts, append=len(self.losses))).tolist()

    @property
    def first_applied(self) -> int | None:
        """The first step that the loss scaler did not skip."""
        applied = np.flatnonzero(~self.skipped)
        return int(applied[0]) if len(applied) else None

    @property
    def first_broken(self) -> int | None:
        """The first step whose loss, or whose applied gradient, is not finite."""
        broken = breaks_loss(self.losses) | breaks_update(self.gradient_norms.sum(axis=1), self.skipped)
        return int(broken.argmax()) if broken.any() else None

    @property
    def state_names(self) -> list[str]:
        """The floating-point weights that are not trained."""
        trained = set(self.weight_names)
        floats = [name for name, value in self.final_state.items() if value.dtype.kind == "f"]
        return [name for name in floats if name not in trained and not name.startswith(RECURRENT)]

    @property
    def inference_settled(self) -> bool:
        """Whether inference has made half the progress of training. Moving statistics lag far behind in a short run."""
        if not len(self.losses):  # A scan takes the statistics as they are given.
            return True
        if "inference_loss" not in self.metrics:
            return not any(map(self.changed, self.state_names))
        first, final = float(self.losses[0]), self.metrics["final_loss"]
        allowed = max((first + final) / 2, final + abs(final) / 2)
        return self.metrics["inference_loss"] <= allowed

    def changed(self, name: str) -> bool:
        before, after = self.initial_state[name], self.final_state[name]
        return after is not before and not np.array_equal(before, after, equal_nan=True)

    def epoch_loss(self, epoch: int) -> float:
        """Gives the mean loss of an epoch, counted from 1, or of the last if there are fewer."""
        end = min(epoch * self.steps_per_epoch, len(self.losses))
        with np.errstate(invalid="ignore"):
            return float(self.losses[max(end - self.steps_per_epoch, 0) : end].mean())


@dataclass(frozen=True)
class LayerDtypes:
    where: str
    kind: str
    """The layer's class name."""
    compute: str
    """A dtype, or for a quantized layer the name of its quantization."""
    variable: str | None
    """None for a layer without weights of its own."""
    output: str | None
    """None for a layer that was never called."""
    leaf: bool = True
    """Whether it has no sublayers."""


@dataclass(frozen=True)
class Crash:
    where: str
    """A layer's path, `loss`, `optimizer`, `metric/<name>`, one of the model's own steps, or its name."""
    phase: str
    error: str
    source: str | None = None


@dataclass(frozen=True)
class Misfit:
    """A heavy layer whose sizes do not suit tensor cores."""

    where: str
    sizes: tuple[int, ...]
    """The channels that it takes and gives."""
    multiple: int
    """Channel counts should be multiples of this."""
    share: float
    """Its share of the multiply-adds."""


@dataclass(frozen=True)
class Work:
    """The multiply-adds of the products and convolutions in one forward pass."""

    total: int
    low: int
    """Those in the policy's dtype."""
    left: dict[str, int]
    """The others, by the innermost layer that runs them. They are listed only where they are the larger part."""
    misfits: tuple[Misfit, ...] = ()
    casts: int = 0
    """The tensors that are cast because of a pin."""
    cast_values: int = 0
    is_unreached: bool = False
    """Whether the model has products beyond its float32 heads, and yet applies no weight in the policy's dtype."""
    quantized: dict[str, int] = field(default_factory=dict)
    """The multiply-adds of each quantized layer."""


@dataclass(frozen=True)
class Evidence:
    policy: Policy
    baseline: Run
    candidate: Run | None
    """None in a scan, and if the model crashed before its training ended. Under `float32` it is the baseline."""
    dtypes: tuple[LayerDtypes, ...] = ()
    replays: tuple[Replay, ...] = ()
    """Each stage's worst replay, in the order the stages run."""
    measurements: tuple[Replay, ...] = ()
    """Every replay, snapshot by snapshot."""
    paths: tuple[str, ...] = ()
    """The paths of the float32 model's layers, which are known even after a crash."""
    crash: Crash | None = None
    heads: dict[str, str] = field(default_factory=dict)
    """The dtype of each model output, by the layer that produces it."""
    weight_dtypes: dict[str, str] = field(default_factory=dict)
    non_finite_outputs: float | None = None
    """Their share among the outputs of the first forward pass."""
    observations: tuple[Observation, ...] = ()
    unexamined: tuple[Unexamined, ...] = ()
    loss_margin: float = LOSS_MARGIN
    """How far above float32's a loss may end. `checks.loss_curve.margin` sets it for every check."""
    spoils_first_outputs: bool = False
    """Whether one of those that are not finite is finite in float32, and is no mask."""
    probabilities: tuple[str, ...] = ()
    """The heads whose outputs are probabilities."""
    first_loss: float = np.nan
    """The loss of the first forward pass."""
    work: Work | None = None
    own_step: bool = False
    """Whether the model has a `train_step` of its own."""
    step_source: str | None = None
    """`file:line` of that step, if the user wrote it."""
    rows: int = 0
    """How many rows of `predict` were compared."""
    tensor_float32: bool = False
    """Whether the candidate's float32 products kept only 10 bits."""
    created: dict[str, str] = field(default_factory=dict)
    """The user's `file:line` that made each layer, the `loss` and the `optimizer`."""
    method: str = "predict"
    """The method whose outputs were compared."""

    def observed(self, *quantities: str) -> list[Observation]:
        """Gives the observations of these quantities, in the order in which they were made."""
        return [one for one in self.observations if one.quantity in quantities]

    def why_not(self, where: str) -> str | None:
        """Gives the reason for which this place, or one inside it, was not examined."""
        return next((one.reason for one in self.unexamined if f"{one.where}/".startswith(f"{where}/")), None)

    @property
    def kinds(self) -> dict[str, str]:
        """Each layer's class name, by its path."""
        return {layer.where: layer.kind for layer in self.dtypes}

    @property
    def format(self) -> Format:
        """The format that the layers which are not quantized are held to."""
        if not self.policy.precision.is_for_serving:
            return format_of(self.policy.compute_dtype)
        half = next((layer.compute for layer in self.dtypes if layer.compute in HALF), None)
        # Float32 is compared with itself there, so its own roundoff would count the order of a sum as an error.
        return format_of(half) if half else replace(format_of("float32"), roundoff=SAME)

    @property
    def quantized_layers(self) -> list[str]:
        """The paths of the layers that are quantized, by the policy or by the builder's own doing."""
        precision = self.policy.precision
        names = (
            INTEGER_MODES if precision.is_for_serving else (FLOAT8.name, precision.name if precision.is_coarse else "")
        )
        return [layer.where for layer in self.dtypes if layer.compute in names]

    @property
    def quantization(self) -> Quantization | None:
        """How those layers are quantized, if there are any."""
        return (self.policy.precision.quantization or FLOAT8) if self.quantized_layers else None

    @property
    def learns_scales(self) -> bool:
        return self.quantization is not None and self.quantization.learns_scales

    @property
    def is_coarse(self) -> bool:
        return self.policy.precision.is_coarse

    @property
    def coarsest(self) -> Format:
        """The format that the whole model is held to: a quantized layer's digits, in the range of `format`."""
        if self.quantization is None:
            return self.format
        return replace(self.format, roundoff=self.quantization.roundoff)

    @property
    def is_reference(self) -> bool:
        return self.policy.name == "float32"

    @property
    def is_scan(self) -> bool:
        return not len(self.baseline.losses)
