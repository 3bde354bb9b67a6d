"""The plain keys, the policy and the optimizers."""

from dataclasses import dataclass
from typing import Any

from mpexp.app.config.schema.rules import require_number
from mpexp.calibration.operators import OPERATORS
from mpexp.calibration.trials import Plan
from mpexp.errors import MpexpError
from mpexp.settings import (
    BACKENDS,
    DEVICES,
    SCAN_OF_FLOAT32,
    TASKS,
    Execution,
    Policy,
    chosen_execution,
    require_choice,
    require_integer,
)


@dataclass
class PolicyConfig:
    name: str
    loss_scale: Any
    keep_float32: Any

    def __post_init__(self) -> None:
        if not isinstance(self.keep_float32, str | list):
            raise MpexpError(f"policy.keep_float32={self.keep_float32!r} is not valid. Give a list of layer paths.")
        self.policy()

    def policy(self) -> Policy:
        return Policy(self.name, self.loss_scale, self.keep_float32)


@dataclass
class TrainConfig:
    epochs: int
    batch_size: int
    execution: str
    steps_per_epoch: int | None = None

    def __post_init__(self) -> None:
        require_integer("train.epochs", self.epochs, 1)
        require_integer("train.batch_size", self.batch_size, 1)
        if self.steps_per_epoch is not None:
            require_integer("train.steps_per_epoch", self.steps_per_epoch, 1)
        self.mode()

    def mode(self) -> Execution:
        return chosen_execution("train.execution", self.execution)


@dataclass
class TrackingConfig:
    uri: str | None
    experiment: str

    def __post_init__(self) -> None:
        if not 0 < len(self.experiment.strip()) <= 250:
            raise MpexpError(f"tracking.experiment={self.experiment!r} is not valid. Give 1 to 250 characters.")


@dataclass
class CompareConfig:
    sweeps: list[str]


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

    def __post_init__(self) -> None:
        require_choice("task", self.task, TASKS)
        require_integer("seed", self.seed, 0, 2**32 - 1)
        require_choice("device", self.device, DEVICES)
        require_choice("backend", self.backend, BACKENDS)
        require_number("margin", self.margin, zero=False)
        self.calibration_plan()
        if self.task == "calibrate":
            self._require_calibration()
            return
        if self.task == "scan" and self.policy.name == "float32":
            raise MpexpError(SCAN_OF_FLOAT32)
        for key in ("operator", "rtol", "atol", "replay"):
            if getattr(self, key) is not None:
                raise MpexpError(
                    f"{key} belongs to task=calibrate, and task={self.task} would ignore it. Add that task."
                )

    def calibration_plan(self) -> Plan:
        return Plan(self.trials, self.seed, self.rtol, self.atol, self.etol, self.replay, self.train.mode())

    def _require_calibration(self) -> None:
        if self.operator is None:
            raise MpexpError(f"task=calibrate needs operator=NAME. Choose from: {', '.join(OPERATORS)}.")
        if self.repair or self.policy.keep_float32 or self.policy.loss_scale != "auto":
            raise MpexpError(
                "task=calibrate runs one layer and trains nothing, so it takes no repair, policy.keep_float32 or "
                "policy.loss_scale. Leave them out."
            )


@dataclass
class Optimizer:
    _target_: str
    learning_rate: Any
    """A number, or a schedule with its own `_target_`."""
    weight_decay: float | None

    def __post_init__(self) -> None:
        if not (isinstance(self.learning_rate, dict) and "_target_" in self.learning_rate):
            try:
                self.learning_rate = float(str(self.learning_rate))
            except ValueError:
                raise MpexpError(
                    f"optimizer.learning_rate={self.learning_rate!r} is not valid. Give a number or a _target_."
                ) from None
            require_number("optimizer.learning_rate", self.learning_rate, zero=False)
        require_number("optimizer.weight_decay", self.weight_decay or 0)


@dataclass
class Adam(Optimizer):
    epsilon: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("optimizer.epsilon", self.epsilon, zero=False)


@dataclass
class Sgd(Optimizer):
    momentum: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("optimizer.momentum", self.momentum, below=1)


SCHEMAS: dict[str, type] = {"root": Config, "policy": PolicyConfig, "adam": Adam, "sgd": Sgd}
