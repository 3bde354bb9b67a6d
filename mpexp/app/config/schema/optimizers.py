"""Options of the optimizers, the learning-rate schedules and the callbacks."""

from dataclasses import dataclass
from typing import Any

from mpexp.app.config.schema.rules import require_number
from mpexp.errors import MpexpError


@dataclass
class Optimizer:
    """An optimizer's schema also takes keys that it does not declare. The job checks those against the Keras class."""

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


@dataclass
class RmsProp(Adam, Sgd):
    rho: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("optimizer.rho", self.rho, below=1)


@dataclass
class Cosine:
    _target_: str
    warmup: float
    floor: float

    def __post_init__(self) -> None:
        require_number("schedule.warmup", self.warmup, below=1)
        require_number("schedule.floor", self.floor, below=1)


@dataclass
class Step:
    _target_: str
    milestones: list[float]
    factor: float

    def __post_init__(self) -> None:
        if not self.milestones or not all(0 < share < 1 for share in self.milestones):
            raise MpexpError(
                f"schedule.milestones={self.milestones} is not valid. Give shares of the run, as in [0.5]."
            )
        require_number("schedule.factor", self.factor, below=1, zero=False)


def require_callbacks(callbacks: Any) -> None:
    if callbacks and (not isinstance(callbacks, dict) or "_target_" in callbacks):
        raise MpexpError("Each callback needs a name above its keys, as in +callbacks.NAME._target_=package.Class.")
    for name, options in (callbacks or {}).items():
        if options is not None and not (isinstance(options, dict) and "_target_" in options):
            raise MpexpError(
                f"callbacks.{name} has no _target_. Choose it first, with callbacks={name}, or add "
                f"+callbacks.{name}._target_=package.Class."
            )


SCHEMAS: dict[str, type] = {"adam": Adam, "sgd": Sgd, "rmsprop": RmsProp, "cosine": Cosine, "step": Step}
