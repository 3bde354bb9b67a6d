"""The plain keys and the policy."""

from dataclasses import dataclass, field
from typing import Any

from mpexp.app.config.schema.optimizers import require_callbacks
from mpexp.app.config.schema.rules import require_number
from mpexp.calibration.operators import OPERATORS
from mpexp.calibration.trials import Plan
from mpexp.errors import MpexpError
from mpexp.settings import (
    BACKENDS,
    CALIBRATION_OF_QUANTIZED,
    DEVICES,
    SCAN_OF_FLOAT32,
    TASKS,
    Execution,
    Policy,
    Training,
    chosen_execution,
    require_choice,
    require_integer,
)

COMPARED_TASKS = ("audit", "train", "scan")


@dataclass
class PolicyConfig:
    name: str
    loss_scale: Any
    keep_float32: Any
    keep_bfloat16: Any = field(default_factory=list)

    def __post_init__(self) -> None:
        for key in ("keep_float32", "keep_bfloat16"):
            if not isinstance(pins := getattr(self, key), str | list):
                raise MpexpError(f"policy.{key}={pins!r} is not valid. Give a list of layer paths.")
        self.policy()

    def policy(self) -> Policy:
        return Policy(self.name, self.loss_scale, self.keep_float32, self.keep_bfloat16)


@dataclass
class TrainConfig:
    epochs: int
    batch_size: int
    execution: str
    steps_per_epoch: int | None = None
    metrics: list[Any] = field(default_factory=list)
    shuffle: bool = True
    distribute: bool = False

    def __post_init__(self) -> None:
        require_integer("train.epochs", self.epochs, 1)
        require_integer("train.batch_size", self.batch_size, 1)
        if self.steps_per_epoch is not None:
            require_integer("train.steps_per_epoch", self.steps_per_epoch, 1)
        for metric in self.metrics:
            if not isinstance(metric, str) and not (isinstance(metric, dict) and "_target_" in metric):
                raise MpexpError(f"train.metrics holds {metric!r}. Give Keras names, or objects with a _target_.")
        self.mode()

    def mode(self) -> Execution:
        return chosen_execution("train.execution", self.execution)


@dataclass
class TrackingConfig:
    uri: str | None
    experiment: str | None

    def __post_init__(self) -> None:
        if self.experiment is not None and not 0 < len(self.experiment.strip()) <= 250:
            raise MpexpError(f"tracking.experiment={self.experiment!r} is not valid. Give 1 to 250 characters.")


@dataclass
class CompareConfig:
    sweeps: list[str]
    task: str | None = None

    def __post_init__(self) -> None:
        if self.task is not None:
            require_choice("compare.task", self.task, COMPARED_TASKS)


@dataclass
class CheckpointConfig:
    seconds: float = 60
    exact: bool = True

    def __post_init__(self) -> None:
        require_number("checkpoint.seconds", self.seconds)


@dataclass
class MonitorConfig:
    headroom: bool = True
    per_layer: bool = False
    incidents: bool = True
    scan: bool = True


@dataclass
class RankConfig:
    metric: str | None = None
    mode: str = "auto"

    def __post_init__(self) -> None:
        require_choice("rank.mode", self.mode, ("auto", "min", "max"))


@dataclass
class Config:
    task: str
    seed: int
    device: str
    backend: str
    repair: bool
    model: Any
    dataset: Any
    policy: Any
    optimizer: Any
    train: TrainConfig
    tracking: TrackingConfig
    margin: float
    strict: bool
    compare: CompareConfig
    checks: Any
    trials: int
    rtol: float | None
    atol: float | None
    etol: float | None
    replay: int | None
    operator: Any = None
    schedule: Any = None
    callbacks: Any = None
    resume: bool = False
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    rank: RankConfig = field(default_factory=RankConfig)
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
    incident: str | None = None
    memory: bool = False

    def __post_init__(self) -> None:
        require_choice("task", self.task, TASKS)
        require_integer("seed", self.seed, 0, 2**32 - 1)
        require_choice("device", self.device, DEVICES)
        require_choice("backend", self.backend, BACKENDS)
        require_number("margin", self.margin, zero=False)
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
        for key in ("operator", "rtol", "atol", "replay"):
            if getattr(self, key) is not None:
                raise MpexpError(
                    f"{key} belongs to task=calibrate, and task={self.task} would ignore it. Add that task."
                )

    def training(self) -> Training:
        train = self.train
        return Training(self.seed, train.epochs, train.batch_size, train.mode(), train.steps_per_epoch)

    def calibration_plan(self) -> Plan:
        return Plan(self.trials, self.seed, self.rtol, self.atol, self.etol, self.replay, self.train.mode())

    def _require_calibration(self) -> None:
        if self.operator is None:
            raise MpexpError(f"task=calibrate needs operator=NAME. Choose from: {', '.join(OPERATORS)}.")
        if self.policy.name == "float8":
            raise MpexpError(CALIBRATION_OF_QUANTIZED)
        if self.repair or self.policy.keep_float32 or self.policy.loss_scale != "auto":
            raise MpexpError(
                "task=calibrate runs one layer and trains nothing, so it takes no repair, policy.keep_float32 or "
                "policy.loss_scale. Leave them out."
            )


SCHEMAS: dict[str, type] = {"root": Config, "policy": PolicyConfig}
