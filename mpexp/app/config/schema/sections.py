"""The keys inside the sections and the policy. Each has its section's effect and tasks unless it names its own."""

# A declaration returns a `dataclasses.field`, so no default is shared.
# ruff: noqa: RUF009

from dataclasses import dataclass
from typing import Any

from mpexp.app.config.schema.declaration import all_but, key, require_ranges
from mpexp.app.config.schema.ranges import Choice, Metrics, Number, Pins, Text, WholeNumber
from mpexp.settings import Execution, Policy, chosen_execution

COMPARED_TASKS = ("audit", "train", "scan")
MODEL_TASKS = all_but("calibrate", "compare")
PINNED_TASKS = ("audit", "scan", "train")


@dataclass
class PolicyConfig:
    """Each file in conf/policy gives its own values."""

    name: str
    loss_scale: Any = key(
        "auto", "Sets the loss scale: auto (what compile chose), dynamic, none or a number.", read_by=PINNED_TASKS
    )
    keep_float32: Any = key(
        list, "Keeps these layers in float32. It also takes input, loss and data.", Pins(), read_by=PINNED_TASKS
    )
    keep_bfloat16: Any = key(list, "Keeps these layers from being quantized.", Pins(), read_by=PINNED_TASKS)

    def __post_init__(self) -> None:
        require_ranges("policy.", self)
        self.policy()

    def policy(self) -> Policy:
        return Policy(self.name, self.loss_scale, self.keep_float32, self.keep_bfloat16)


@dataclass
class TrainConfig:
    epochs: int = key(8, "Sets the number of passes over the data.", WholeNumber(1), read_by=("audit", "train"))
    batch_size: int = key(32, "Sets the rows in a batch.", WholeNumber(1), read_by=MODEL_TASKS)
    execution: str = key(
        "auto",
        "Chooses how a step runs. auto is XLA wherever the model compiles, else graph.",
        Choice(tuple(mode for mode in Execution if mode != Execution.UNFUSED)),
        read_by=all_but("diagnose", "compare"),
    )
    steps_per_epoch: int | None = key(
        None, "Sets the batches to take from the data. An endless source needs it.", WholeNumber(1), read_by=MODEL_TASKS
    )
    metrics: list[Any] = key(list, "Adds metrics to the model's own.", Metrics(), read_by=MODEL_TASKS)
    shuffle: bool = key(True, "Puts the rows in a new order in each epoch.", read_by=("train",))
    distribute: bool = key(False, "Shares each batch between all the local devices.", read_by=("train",))

    def mode(self) -> Execution:
        return chosen_execution("train.execution", self.execution)


@dataclass
class ScanConfig:
    method: str = key("predict", "Names the model's method to examine, such as generate. It takes a batch of inputs.")


@dataclass
class TrackingConfig:
    uri: str | None = key(None, "Names the store. null is MLFLOW_TRACKING_URI, or else ./mlflow.db.")
    experiment: str | None = key(
        None, "Names the experiment. null is MLFLOW_EXPERIMENT_NAME, or else mpexp.", Text(longest=250)
    )


@dataclass
class CompareConfig:
    sweeps: list[str] = key(list, "Lists the ids of the sweeps to summarise. [] is the whole experiment.")
    task: str | None = key(
        None, "Chooses whose runs to summarise. null is the first task that has any.", Choice(COMPARED_TASKS)
    )


@dataclass
class CheckpointConfig:
    seconds: float = key(60, "Sets the most time between two checkpoints.", Number())
    exact: bool = key(True, "Reads past all earlier batches on resuming, so that the data comes as in an unbroken run.")


@dataclass
class MonitorConfig:
    headroom: bool = key(True, "Follows each layer's largest magnitude, and warns before it overflows.")
    per_layer: bool = key(False, "Logs each layer's headroom and underflow, and not only the worst.")
    incidents: bool = key(True, "Saves the step that goes wrong, and ends a failed run with its diagnosis.")
    scan: bool = key(True, "Ends with a scan of the trained weights, on a sample of the training and validation rows.")


@dataclass
class RankConfig:
    metric: str | None = key(
        None, "Names the metric. null is the first that every run has of val_accuracy, val_loss and the training loss."
    )
    mode: str = key(
        "auto", "Says which end is best. auto asks Keras, and then goes by the name.", Choice(("auto", "min", "max"))
    )
