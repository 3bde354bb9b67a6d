"""Options of the Keras optimizers."""

from dataclasses import dataclass

from mpexp.app.schema.rules import require_number


@dataclass
class Optimizer:
    _target_: str
    learning_rate: float
    weight_decay: float | None

    def __post_init__(self) -> None:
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


SCHEMAS: dict[str, type] = {"adam": Adam, "sgd": Sgd}
