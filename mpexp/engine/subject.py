"""All that the engine knows of a model. `mpexp.subject` implements it for Keras."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mpexp.engine.causes.trace import Trace
from mpexp.engine.progress import Progress
from mpexp.engine.stages import PairedPass
from mpexp.evidence import Crash, Evidence, LayerDtypes, Run, State, Work
from mpexp.observations import Unexamined, Weights
from mpexp.parts.edits import Patch
from mpexp.settings import Execution, Policy

Batch = tuple
"""`(x,)`, `(x, y)` or `(x, y, sample_weight)` of NumPy arrays, or of dicts and tuples of them."""


@dataclass(frozen=True)
class Outline:
    """The parts that a model has, and so what a pass must account for."""

    name: str
    paths: tuple[str, ...]
    """The paths of all its layers, and then of those inside its metrics."""
    layers: tuple[str, ...]
    """The innermost layers, each of which needs a replay or a reason."""
    metrics: tuple[str, ...] = ()
    own_step: bool = False
    step_source: str | None = None
    own_test_step: bool = False
    own_metrics: bool = False
    """Whether the user wrote one of its metrics."""
    own_predict: bool = False
    """Whether `predict` runs code of the model's own around its `call`."""
    own_predict_step: bool = False
    """Whether the outputs that are compared may be others than those that the loss gets."""
    predict_source: str | None = None
    method: str | None = None
    """The method that a scan examines in the place of `predict`."""
    text_method: str | None = None
    """The method that it examines beside `predict`, because that one writes text."""
    gives_logits: bool | None = None
    """Whether its loss takes the outputs for logits. None if it has no loss."""
    gives_class_logits: bool = False
    """Whether the loss of every output takes it for the logits of classes that exclude each other."""
    has_cross_entropy: bool = False
    """Whether its loss is a cross-entropy, and so the logarithm of a perplexity."""
    can_predict: bool = True
    can_evaluate: bool = True
    has_loss: bool = True
    """Whether a forward pass in inference mode can be replayed, with a loss or a stand-in for one."""
    scores_outputs: bool = True
    """Whether it has a compiled loss, which holds its outputs against labels."""
    unexamined: tuple[Unexamined, ...] = ()
    """What no audit of this model examines."""
    created: dict[str, str] = field(default_factory=dict)
    """The user's `file:line` that made each layer, the `loss` and the `optimizer`."""


@dataclass(frozen=True)
class FirstPass:
    """What one forward pass settles."""

    dtypes: tuple[LayerDtypes, ...]
    loss: float
    heads: dict[str, str]
    outputs: list[tuple[str, np.ndarray]]
    """The values of each output, with its head."""
    weight_dtypes: dict[str, str]
    work: Work | None


@dataclass(frozen=True)
class ScalerRuns:
    """Short trainings of the model's own step on one batch, under its loss scaler but computing in float32."""

    plain: Run
    """Its loss scale is 1."""
    again: Run
    scaled: Run
    """Its loss scale is large."""
    skipping: Run
    """It begins with one more step, which overflows."""
    shortened: Run
    """It has only a quarter of the steps."""
    scales_loss: bool
    """Whether the step calls `scale_loss` on every optimizer that unscales."""
    scale: float
    """The large scale."""
    trace: Callable[[float], Trace]
    """Traces the gradients of the first step, at this scale."""


class Side(Protocol):
    """One built model: the float32 reference, or a candidate."""

    @property
    def seeds(self) -> set[str]:
        """The names of the variables that hold the state of a random stream."""

    @property
    def variable_bytes(self) -> int: ...

    def load(self, state: State, seed: int = 0) -> None: ...

    def carried(self) -> State:
        """Gives what its stateful layers bring to the next batch."""

    def carry(self, carried: State) -> None: ...

    def predict(self, batch: Batch, execution: Execution) -> dict[str, np.ndarray]:
        """Gives the numeric outputs of the model's own `predict`, by their place in what it returns."""

    def texts(self, execution: Execution) -> list[list[str]]:
        """Gives the words that the `text_method` adds to each row."""

    def loss(self, batches: list[Batch], execution: Execution) -> float:
        """Gives the loss of the model's own `evaluate`."""

    def metrics(self, batches: list[Batch], execution: Execution) -> dict[str, np.ndarray]:
        """Gives its other results."""

    def scores(self, batches: list[Batch], execution: Execution) -> dict[str, np.ndarray]:
        """Gives those results, and the loss under `loss` if there is one."""


@dataclass(frozen=True)
class PipelineLayer:
    kind: str
    line: str | None
    """The user's `file:line` that made it."""


class InputPipeline(Protocol):
    """The layers that process a script's data, and the data that they give. Reading that may raise."""

    layers: list[PipelineLayer]

    def data_of(self, candidate: Any, policy: Policy) -> Any:
        """Gives the data of the run that built the candidate."""

    def data_with(self, policy: Policy, narrow: int | None) -> Any:
        """Gives the data of a new run, in which only the layer of this number takes the policy."""

    def batches(self, data: Any) -> list[Batch]: ...

    def train_reference(self, data: Any, start: State, mode: Execution) -> dict[str, float]:
        """Gives the metrics of the float32 model, trained and scored on that data."""


class Subject(Protocol):
    """A builder, its data and a seed. Each method that takes a side takes one that this subject built."""

    start_name: Weights
    """The name of the weights that it starts from."""

    @property
    def outline(self) -> Outline: ...

    @property
    def reference(self) -> Any: ...

    @property
    def batches(self) -> list[Batch]:
        """The training batches, then the validation batches."""

    @property
    def scored_batches(self) -> list[Batch]:
        """Those of `batches` that `evaluate` takes."""

    def pipeline(self) -> InputPipeline | None:
        """Gives None unless layers are known to process the data."""

    def batch_at(self, step: int) -> Batch:
        """Gives what a training gets at that step."""

    def candidate(self, policy: Policy, tensor_float32: bool) -> Any:
        """Builds a `Side` under the policy."""

    def locate(self, error: Exception, phase: str) -> Crash:
        """Finds the place of an error in the latest candidate. Raises if the error is not the policy's."""

    def first_pass(self, side: Any, policy: Policy) -> FirstPass: ...

    def train(
        self,
        side: Any,
        start: State,
        mode: Execution,
        progress: Progress | None = None,
        scale: float | None = None,
        undone: frozenset[int] = frozenset(),
    ) -> Run:
        """Trains and scores. `scale` is the first loss scale, and the updates in `undone` are taken back."""

    def baseline_from(self, start: State, mode: Execution, undone: frozenset[int], key: Hashable) -> dict[str, float]:
        """Gives the metrics of such a training in float32. It is kept under `key`, which must identify `start`."""

    def train_briefly(self, side: Any, start: State, mode: Execution, steps: int, scale: float | None = None) -> Run:
        """Takes the first steps of that training, and scores nothing."""

    def state_at(self, side: Any, run: Run, step: int) -> tuple[int, State]:
        """Gives that step of a training, or an earlier one that breaks this time, and the weights that it saw."""

    def scaler_runs(self, policy: Policy, mode: Execution) -> ScalerRuns: ...

    def with_scales(self, side: Any, state: State, batches: Sequence[Batch], training: bool) -> State:
        """Adds the scales that the side's quantized layers would have learnt from these batches."""

    def without_scales(self, state: State) -> State: ...

    def paired_pass(self, candidate: Any, state: State, batch: Batch, training: bool) -> PairedPass:
        """Runs one batch eagerly through both sides, so that their stages can be replayed."""

    def drawing_as(self, mode: Execution) -> AbstractContextManager[None]:
        """Inside it, an eager pass draws from a seed the numbers that a step in this mode does."""

    def eager_loss(self, side: Any, batch: Batch, training: bool) -> float: ...

    def eager_steps(self) -> list[tuple[str, Callable[[Any], Any]]]:
        """Gives the model's steps that float32 can take eagerly, each with its phase and as a function of a side."""

    def step_figures(self, side: Any, batch: Batch, scale: float) -> tuple[float, np.ndarray]:
        """Gives the loss and the norms of the unscaled gradients of one eager step, which has no lasting effect."""

    def eager_outputs(self, side: Any, batch: Batch) -> list[np.ndarray]:
        """Gives the outputs of the model's `call` in inference mode."""

    def trace_predict_step(self, side: Any, batch: Batch) -> Trace: ...

    def trace_train_step(self, side: Any, batch: Batch, result: str, scale: float) -> Trace:
        """`result` is `Quantity.STEP_LOSS`, `Quantity.GRADIENT`, or the name of a weight whose change is wanted."""

    def optimizer_trial(self, candidate: Any, state: State) -> "OptimizerTrial": ...

    def scale_growths(self, start: State, run: Run) -> dict[str, float]:
        """Gives the factor by which each quantized layer's scale changed at each step, beyond what its kernel did."""

    def metrics_at(self, side: Any, state: State, mode: Execution) -> dict[str, np.ndarray]:
        """Loads the state, and gives its metrics on the `scored_batches`."""

    def metric_directions(self) -> dict[str, str | None]:
        """Tells by each metric's own name whether its `min` or its `max` is best, as far as that is known."""

    def trace_metric(self, candidate: Any, name: str) -> "MetricTrace": ...

    def quickest(self, mode: Execution) -> Execution:
        """Gives the mode in which float32 evaluates soonest. No fusion matters to float32."""

    def executions(self, side: Any) -> list[Execution]:
        """Lists the modes in which the side could run."""


@dataclass(frozen=True)
class MetricTrace:
    source: str | None
    """The line at which the metric is defined."""
    in_float32: Callable[[], tuple[np.ndarray, np.ndarray]]
    """Gives float32's metric of its own outputs, and of the candidate's."""
    trace: Callable[[bool], Trace]
    """Traces the candidate's metric, if given True, or else float32's."""


@dataclass(frozen=True)
class Withheld:
    """A setting that the builder gave to the loss scaler, and not to the optimizer inside it."""

    setting: str
    source: str | None
    changes: State
    """The changes in the weights once the optimizer has it too."""


class OptimizerTrial(Protocol):
    """A few updates of both sides' optimizers, from the same weights and on float32's gradients."""

    start: State
    steps: int

    @property
    def settings(self) -> dict[str, float]: ...

    def changes(self, of_candidate: bool) -> State: ...

    def trace(self, weight: str, of_candidate: bool) -> Trace:
        """Its result is the change in this weight."""

    def withheld(self) -> Withheld | None: ...


@dataclass(frozen=True)
class Written:
    """Pins in the form in which the user is told to make them."""

    lines: tuple[str, ...]
    candidate: Any = None
    """The `Side` that results from following those lines. None stands for the usual build under the policy."""
    patch: Patch | None = None
    """The same change in the user's files, which also switches the policy on."""


class AuditedSubject(Subject, Protocol):
    """What the course of a whole audit needs besides."""

    origin: str | None
    """The call of a script that is examined."""
    is_before_training: bool
    """Whether the weights are those with which a script begins its first training."""

    @property
    def trains(self) -> bool:
        """False in a scan."""

    @property
    def setting(self) -> tuple[int, str, str]:
        """The seed, and the names of the device and the backend."""

    @property
    def tensor_float32(self) -> bool:
        """Whether the user's float32 products keep only 10 bits here."""

    @property
    def tensor_float32_off(self) -> str | None:
        """The code that turns TensorFloat-32 off. None if the user's settings already do."""

    @property
    def widened(self) -> str | None:
        """What the model narrows itself, which the reference keeps in float32 instead."""

    def isolated(self) -> AbstractContextManager[None]:
        """Puts back everything global that an audit sets."""

    def prepare(self, policy: Policy) -> None:
        """Builds the reference and sees that it is float32. Raises for a model or a policy that cannot be audited."""

    def train_baseline(self, progress: Progress) -> Run:
        """Trains the reference. In a scan, the run has no steps."""

    def follow(self, baseline: Run) -> None:
        """Makes later trainings end where the callbacks ended this one."""

    def cautions(self, policy: Policy) -> list[str]:
        """Lists what the user should know of the device."""

    def require_repeatable(self, evidence: Evidence) -> None:
        """Raises if a failure may be the builder's, because it makes another model each time."""

    def feels_tensor_float32(self, candidate: Any, state: State, evidence: Evidence, pins: Sequence[str]) -> bool:
        """Tells whether products with 10 bits might harm the candidate. Any product under these `pins` might."""

    def compiled_memory(self, side: Any, asked: bool) -> int | None:
        """Gives the bytes of a step by XLA's analysis. Unless it is `asked` for, only where that costs nothing."""

    def written(self, given: Policy, pinned: Evidence) -> Written:
        """Chooses how to make, in the user's own code, the pins that the `pinned` model has beyond the `given` ones."""

    def read_by_crash(self, policy: Policy) -> list[str]:
        """Lists the layers whose half-precision outputs the operation that crashes may read, the likeliest first."""
