"""The top-level keys and groups, each declared once, and the rules that span several of them."""

# A declaration returns a `dataclasses.field`, so no default is shared.
# ruff: noqa: RUF009

from dataclasses import dataclass
from typing import Any

from mpexp.app.config.schema import recipes, sections
from mpexp.app.config.schema.declaration import Effect, all_but, group, key, require_ranges
from mpexp.app.config.schema.optimizers import require_callbacks
from mpexp.app.config.schema.ranges import Choice, Number, Share, WholeNumber
from mpexp.app.config.schema.sections import MODEL_TASKS
from mpexp.calibration.operators import OPERATORS
from mpexp.calibration.trials import MOST_TRIALS, Plan
from mpexp.errors import MpexpError
from mpexp.settings import BACKENDS, CALIBRATION_OF_QUANTIZED, DEVICES, SCAN_OF_FLOAT32, TASKS, Training


@dataclass
class Config:
    """The fields are in the order in which --cfg job prints them."""

    task: str = key(
        "audit",
        "Chooses what to do. scan does not train, train keeps the model, and diagnose explains an incident.",
        Choice(TASKS),
        effect=Effect.COMMAND,
        read_by=TASKS,
        required=True,
    )
    seed: int = key(
        0,
        "Draws the initial weights, the batches and all other random numbers.",
        WholeNumber(0, 2**32 - 1),
        effect=Effect.JOB,
        read_by=all_but("compare"),
        required=True,
    )
    device: str = key(
        "auto",
        "Chooses where to run. auto is a GPU if there is one.",
        Choice(DEVICES),
        effect=Effect.BASELINE,
        read_by=TASKS,
        required=True,
    )
    backend: str = key(
        "${oc.env:KERAS_BACKEND,tensorflow}",
        "Chooses the framework under Keras.",
        Choice(BACKENDS),
        effect=Effect.BASELINE,
        read_by=TASKS,
        required=True,
    )
    repair: bool = key(
        False,
        "Searches, after a failure, for the layers to keep wide.",
        effect=Effect.JOB,
        read_by=("audit", "scan", "diagnose"),
        required=True,
    )
    search_seconds: float | None = key(
        None,
        "Bounds the search for a culprit or a repair. By default it follows the time of the audit.",
        Number(),
        effect=Effect.JOB,
        read_by=("audit", "scan", "diagnose"),
    )
    model: Any = group("spconv", "Builds the model.", effect=Effect.BASELINE, read_by=MODEL_TASKS, required=True)
    dataset: Any = group(
        "vectors",
        "Loads the data. A model may pick its own.",
        effect=Effect.BASELINE,
        read_by=MODEL_TASKS,
        required=True,
    )
    policy: Any = group(
        "mixed_float16",
        "Sets the precision.",
        effect=Effect.MEASUREMENT,
        read_by=all_but("diagnose", "compare"),
        required=True,
    )
    optimizer: Any = group(
        "adam",
        "Updates the weights, unless the model comes compiled.",
        effect=Effect.BASELINE,
        read_by=("audit", "train", "diagnose"),
        required=True,
    )
    train: sections.TrainConfig = key(
        sections.TrainConfig, "Shapes the training.", effect=Effect.BASELINE, read_by=all_but("compare"), required=True
    )
    tracking: sections.TrackingConfig = key(
        sections.TrackingConfig,
        "Says where MLflow keeps the runs.",
        effect=Effect.COMMAND,
        read_by=TASKS,
        required=True,
    )
    margin: float = key(
        0.05,
        "Sets how far above float32's a loss may be over several seeds, as a share.",
        Number(may_be_zero=False),
        effect=Effect.COMMAND,
        read_by=("audit", "scan", "compare"),
        sweep_only_for=("audit", "scan"),
        required=True,
    )
    strict: bool = key(
        False,
        "Makes an inconclusive verdict exit 3.",
        effect=Effect.COMMAND,
        read_by=("audit", "scan", "compare"),
        sweep_only_for=("audit", "scan"),
        required=True,
    )
    compare: sections.CompareConfig = key(
        sections.CompareConfig, "Chooses the stored runs.", effect=Effect.COMMAND, read_by=("compare",), required=True
    )
    checks: Any = group(
        "standard", "Judges the evidence.", effect=Effect.MEASUREMENT, read_by=("audit", "scan"), required=True
    )
    trials: int = key(
        3000,
        "Sets how many trials validate the tolerance. A third as many others set it.",
        WholeNumber(1, MOST_TRIALS),
        effect=Effect.MEASUREMENT,
        read_by=("calibrate",),
        required=True,
    )
    rtol: float | None = key(
        None,
        "Gives the relative part of a tolerance of yours to judge.",
        Number(),
        effect=Effect.MEASUREMENT,
        read_by=("calibrate",),
    )
    atol: float | None = key(
        None,
        "Gives the absolute part of a tolerance of yours to judge.",
        Number(),
        effect=Effect.MEASUREMENT,
        read_by=("calibrate",),
    )
    etol: float | None = key(
        None,
        "Gives the share of elements that may be outside rtol and atol.",
        Share(),
        effect=Effect.MEASUREMENT,
        read_by=("calibrate",),
    )
    replay: int | None = key(
        None,
        "Runs the trial with this seed again, and saves its arrays.",
        WholeNumber(0, 2**64 - 1),
        effect=Effect.MEASUREMENT,
        read_by=("calibrate",),
    )
    operator: Any = group(None, "Chooses the layer to calibrate.", effect=Effect.MEASUREMENT, read_by=("calibrate",))
    schedule: Any = group(
        "constant", "Steers the learning rate.", effect=Effect.BASELINE, read_by=("audit", "train", "diagnose")
    )
    callbacks: Any = group("none", "Adds Keras callbacks.", effect=Effect.BASELINE, read_by=("audit", "train"))
    resume: bool = key(
        False,
        "Goes on with the sweep in hydra.sweep.dir, or the training in hydra.run.dir.",
        effect=Effect.COMMAND,
        read_by=all_but("compare"),
        sweep_only_for=all_but("train", "compare"),
    )
    checkpoint: sections.CheckpointConfig = key(
        sections.CheckpointConfig, "Lets a training be resumed.", effect=Effect.COMMAND, read_by=("train",)
    )
    rank: sections.RankConfig = key(
        sections.RankConfig,
        "Orders the configurations in a summary.",
        effect=Effect.COMMAND,
        read_by=("audit", "train", "compare"),
        sweep_only_for=("audit", "train"),
    )
    monitor: sections.MonitorConfig = key(
        sections.MonitorConfig, "Watches a training.", effect=Effect.JOB, read_by=("train",)
    )
    incident: str | None = key(
        None, "Names the folder that a monitor saved.", effect=Effect.MEASUREMENT, read_by=("diagnose",)
    )
    memory: bool = key(
        False,
        "Adds XLA's analysis of the step's memory on TensorFlow, which compiles the step once more.",
        effect=Effect.JOB,
        read_by=("audit",),
    )
    verbose: bool = key(
        False, "Prints every check and message, as the page has them.", effect=Effect.COMMAND, read_by=MODEL_TASKS
    )
    rerun: str | None = key(
        None,
        "Repeats the job with this MLflow run id, with the command's other overrides on top.",
        effect=Effect.COMMAND,
        read_by=all_but("compare"),
    )
    scan: sections.ScanConfig = key(sections.ScanConfig, "Shapes a scan.", effect=Effect.MEASUREMENT, read_by=("scan",))

    def __post_init__(self) -> None:
        require_ranges("", self)
        self.calibration_plan()
        if self.task == "diagnose" and not self.incident:
            raise MpexpError("task=diagnose needs the folder that a monitor saved, as in incident=incidents/step-307.")
        if self.task != "diagnose" and self.incident:
            raise MpexpError(f"incident belongs to task=diagnose, and task={self.task} would ignore it. Add that task.")
        if self.task == "calibrate":
            self._require_calibration()
            return
        require_callbacks(self.callbacks)
        if self.task == "scan" and self.policy.name == "float32":
            raise MpexpError(SCAN_OF_FLOAT32)
        if self.task in ("audit", "train"):
            self.policy.policy().require_trainable()
        for name in ("operator", "rtol", "atol", "replay"):
            if getattr(self, name) is not None:
                raise MpexpError(
                    f"{name} belongs to task=calibrate, and task={self.task} would ignore it. Add that task."
                )

    def training(self) -> Training:
        train = self.train
        return Training(self.seed, train.epochs, train.batch_size, train.mode(), train.steps_per_epoch)

    def calibration_plan(self) -> Plan:
        return Plan(self.trials, self.seed, self.rtol, self.atol, self.etol, self.replay, self.train.mode())

    def _require_calibration(self) -> None:
        if self.operator is None:
            raise MpexpError(f"task=calibrate needs operator=NAME. Choose from: {', '.join(OPERATORS)}.")
        if self.policy.policy().precision.quantization:
            raise MpexpError(CALIBRATION_OF_QUANTIZED)
        if self.repair or self.policy.keep_float32 or self.policy.loss_scale != "auto":
            raise MpexpError(
                "task=calibrate runs one layer and trains nothing, so it takes no repair, policy.keep_float32 or "
                "policy.loss_scale. Leave them out."
            )


SCHEMAS: dict[str, type] = {"root": Config, "policy": sections.PolicyConfig, "recipe": recipes.RecipeConfig}
