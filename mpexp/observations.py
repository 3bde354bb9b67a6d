"""The one form that every measurement takes, and the record of one that was not made."""

import math
from dataclasses import dataclass
from enum import StrEnum

from mpexp.formats.floats import Format


class Kind(StrEnum):
    """The kinds of part that a model has."""

    DATA = "data"
    """The layers of an input pipeline."""
    INPUT = "input"
    """The cast of the data."""
    LAYER = "layer"
    BLOCK = "block"
    """A layer's own operations, between the layers that it calls."""
    MODEL = "model"
    """The model's own operations, likewise."""
    LOSS = "loss"
    STEP = "step"
    OPTIMIZER = "optimizer"
    STATE = "state"
    """A weight that is not trained."""
    PREDICT = "predict"
    METRIC = "metric"


STAGES = (Kind.INPUT, Kind.LAYER, Kind.BLOCK, Kind.MODEL, Kind.LOSS)
"""The kinds that can be replayed alone."""


@dataclass(frozen=True)
class Place:
    kind: Kind
    path: str
    """The `where` of a finding: a layer's path, `input`, `loss`, `train_step`, `metric/<name>` and so on."""
    part: str = ""
    """Which output, loss or execution mode is meant, where the place has several."""


DATA = Place(Kind.DATA, "data")
INPUT = Place(Kind.INPUT, "input")
LOSS = Place(Kind.LOSS, "loss")
TRAIN_STEP = Place(Kind.STEP, "train_step")
OPTIMIZER = Place(Kind.OPTIMIZER, "optimizer")
PREDICT = Place(Kind.PREDICT, "predict_step")


class Weights(StrEnum):
    """The weights at which something is measured. Both sides get the same."""

    FIRST = "the first weights"
    INCIDENT = "the incident"
    GIVEN = "the given weights"
    AT_A_STEP = "a step"
    TRAINED = "trained weights"
    TRAINED_IN_FLOAT32 = "float32's trained weights"


@dataclass(frozen=True)
class Snapshot:
    """The weights, the batch and the mode of a measurement. Its `str` is a phrase for messages."""

    weights: Weights
    training: bool = True
    step: int | None = None
    batch: int | None = None
    """Its number among the training and then the validation batches."""
    row: int | None = None

    def __str__(self) -> str:
        if self.row is not None:
            rows = f"in row {self.row} of batch {self.batch}"
        elif self.weights == Weights.GIVEN and self.batch is not None:
            rows = f"in batch {self.batch}"
        elif self.weights == Weights.AT_A_STEP:
            return f"at step {self.step}"
        elif self.training or self.weights == Weights.GIVEN:
            return f"at {self.weights}"
        else:
            rows = "in inference mode"
        return f"{rows} at {self.weights}" if self.weights == Weights.TRAINED_IN_FLOAT32 else rows


class Quantity(StrEnum):
    """What is compared. The comment on each names the yardstick of its error."""

    # Of a stage that is replayed alone.
    OUTPUT = "output"  # its size
    WEIGHTED_OUTPUT = "weighted output"  # the same, with each value weighted by the loss's gradient
    COLUMN = "column"  # the variation of the input's column that the cast harms most
    GRADIENT = "gradient"  # its size; also of a step
    STATE = "state update"  # the size of the update
    LOST_GRADIENT = "lost gradient"  # the whole gradient, of which this share rounds to zero
    GRADIENT_OVERFLOW = "gradient overflow"  # none: `candidate` is the loss scale at which it overflows
    KERNEL = "kernel"  # the size of the result, of which this share is the device's doing
    # Of a quantized layer.
    RANGE = "range"  # the size of the median row
    RANGE_IN_A_ROW = "range in a row"  # the size of the worst row
    VARIATION = "variation"  # how much the output varies over the rows
    QUANTIZED_GRADIENT = "quantized gradient"  # its size
    COARSE_OUTPUT = "coarse output"  # its size, its variation, or its size where the loss depends on it
    # Of inference.
    PREDICTION = "prediction"  # how much the output varies over the rows; the error is the median row's
    DISTRIBUTION = "distribution"  # the same, for an output that is sampled
    ROW = "row"  # the same, in the worst row
    LABEL = "label"  # none: a whole number differs in a row
    TEXT = "text"  # none: the chance that the next word is another than float32's
    METRIC = "metric"  # float32's value
    # Of inference in a coarse format.
    DISAGREEMENT = "disagreement"  # all the predictions, of which this share is plainly another than float32's
    DIVERGENCE = "divergence"  # float32's perplexity, on labels that follow its own probabilities
    SCANNED_LOSS = "scanned loss"  # float32's loss at the same weights, or for a cross-entropy its perplexity
    # Of the data that an input pipeline makes under the policy.
    PIPELINE = "pipeline"  # the float32 model's loss on float32's data, or in a scan its outputs' spread
    # Of training.
    STEP_LOSS = "loss"  # float32's first loss
    UPDATE = "update"  # the change in the trained weights
    OWN_UPDATE = "own update"  # the change in one weight, when both optimizers get the same gradients
    SCALE_GROWTH = "scale growth"  # none: the factor by which a quantized layer's scale changes at each step
    UPDATE_SIZE = "update size"  # float32's change, of which the candidate's is this multiple
    LOST_UPDATE = "lost update"  # float32's last update, of which this share rounds away
    GRADIENT_SIZE = "gradient size"  # none: the factor between the two sides' first gradients
    SCALING = "scaling"  # the change in the weights, between two loss scales
    SKIP = "skip"  # the same, with and without one skipped step
    WEIGHT_UPDATE = "weight update"  # the size of the update of one weight that is not trained
    DRIFT = "drift"  # the change in such a weight over the whole training
    FINITE_WEIGHT = "finite weight"  # none: the error is infinite if an update spoilt the weight
    FINAL_LOSS = "final loss"  # float32's loss, which the candidate's exceeds by this share
    MODE = "mode"  # the loss in the other execution modes


class Doubt(StrEnum):
    """The reasons for which an error can warn, but is no harm in itself."""

    UNSETTLED = "Float32's own inference is not yet usable either: train for longer."
    ONE_MEASURE = "It is that large by only one of the two measures, so training decides."
    VALUE_ALONE = "The gradient is sound, so this changes the loss that is logged, and not what is learnt."
    SENSITIVE_ROW = "No stage loses digits in that row: the model as a whole magnifies any rounding there."
    NOISY_RUNS = "The runs vary too much to tell this from noise: sweep over seeds."
    FEW_ROWS = "The rows are too few to tell this from near ties that flip: give more."
    OTHER_DATA = "The script makes other data at each run, in float32 too. Seed it, so that this can be told."
    DEVICE = "This device adds up in half precision outside XLA."


NO_CAUSE = "cause not found"
HIDDEN_LOGITS = "hidden logits"


@dataclass(frozen=True)
class Mechanism:
    """What an experiment showed to go wrong. If none did, the cause is `NO_CAUSE`."""

    cause: str
    detail: str
    source: str | None = None
    where: str | None = None
    """The layer in which it happens, if the experiment was on the code around the layers."""
    remedy: str | None = None
    """What to change, if that is not to compute in float32."""
    before: tuple[tuple[str, "Mechanism"], ...] = ()
    """The layers whose rounding it magnifies or comes from, each with the operation that rounds there."""
    overflowed: float | None = None
    """In an overflow, the largest value that float32 has there."""


@dataclass(frozen=True)
class Replay:
    """One stage that ran alone on what float32 saw: the values that it met, and a summary of its errors.

    The errors are in unit roundoffs, and infinite where only float32 is finite. A layer in a coarse format counts them
    in the roundoffs of that.
    """

    where: str
    output_error: float
    gradient_error: float | None
    state_error: float | None
    """It is relative to the size of the update."""
    largest: float
    """The largest magnitude among the float32 outputs."""
    smallest: float
    """The first percentile of their non-zero magnitudes."""
    underflow_share: float
    """The share of the non-zero float32 outputs that the format rounds to zero."""
    role: Kind = Kind.LAYER
    snapshot: Snapshot = Snapshot(Weights.FIRST)
    sources: tuple[str, ...] = ()
    """The stages that produced its inputs."""
    largest_input: float = 0.0
    """The largest magnitude among the inputs that reach it in half precision."""
    worst_channel: int | None = None
    worst_channel_error: float | None = None
    inside: tuple[str, ...] = ()
    """The layers that ran as a part of it, such as a recurrent layer's cell."""
    cost: float = 0.0
    """The sum of the squares of each output's error times the loss's gradient there. It ranks stages for a search."""

    @property
    def probe(self) -> str:
        """The snapshot, in words."""
        return str(self.snapshot)

    def headroom(self, format_: Format) -> float:
        """Gives the factor by which the outputs could grow before they overflow."""
        return format_.largest / self.largest if self.largest else math.inf


@dataclass(frozen=True)
class Observation:
    """How far the candidate is from float32, in one quantity at one place."""

    place: Place
    snapshot: Snapshot
    quantity: str
    """A `Quantity`, or a name of your own."""
    error: float
    """A share of the quantity's yardstick. It is infinite if only float32 is finite."""
    floor: float | None = None
    """How far float32 itself moves on rounded or jittered operands. None means that this was not measured."""
    unstable: bool = False
    """Whether float32 itself jumps as far under a jitter, as it does at a tie or a threshold."""
    matters: bool = True
    """Whether the loss, a prediction or a metric depends on it."""
    doubt: Doubt | None = None
    reference: float | None = None
    candidate: float | None = None
    """The two values, where the quantity is one number."""
    detail: str = ""
    """What else a message should say of the measurement."""
    origin: str | None = None
    """The place that was seen to cause the error, if that is another."""
    mechanism: Mechanism | None = None
    replay: Replay | None = None
    """The replay in which a stage was observed."""


@dataclass(frozen=True)
class Unexamined:
    """A part of the model that was not observed, or not in full."""

    where: str
    reason: str
