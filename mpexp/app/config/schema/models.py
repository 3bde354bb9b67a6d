"""Options of the built-in models and of `model=custom`."""

from dataclasses import dataclass

from mpexp.app.config.schema.rules import require_file, require_function, require_number, require_sizes
from mpexp.errors import MpexpError
from mpexp.settings import require_integer


@dataclass
class Mlp:
    _target_: str
    hidden: list[int]

    def __post_init__(self) -> None:
        require_sizes("model.hidden", self.hidden)


@dataclass
class Cnn(Mlp):
    filters: list[int]
    kernel_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes("model.filters", self.filters)
        require_integer("model.kernel_size", self.kernel_size, 1)


@dataclass
class RecurrentModel:
    _target_: str
    units: int

    def __post_init__(self) -> None:
        require_integer("model.units", self.units, 1)


@dataclass
class Transformer:
    _target_: str
    width: int
    heads: int
    blocks: int
    dropout: float

    def __post_init__(self) -> None:
        require_integer("model.width", self.width, 1)
        require_integer("model.heads", self.heads, 1, self.width)
        require_integer("model.blocks", self.blocks, 1)
        require_number("model.dropout", self.dropout, below=1)


@dataclass
class Spconv:
    _target_: str
    filters: int
    convolutions: int
    residual: bool
    momentum: float
    class_balance: float
    focal_gamma: float

    def __post_init__(self) -> None:
        require_integer("model.filters", self.filters, 1)
        require_integer("model.convolutions", self.convolutions, 1)
        require_number("model.momentum", self.momentum, below=1)
        require_number("model.focal_gamma", self.focal_gamma)
        if not 0 <= self.class_balance <= 1:
            raise MpexpError(f"model.class_balance={self.class_balance!r} is not valid. Give a number from 0 to 1.")


@dataclass
class Fixed:
    """A model without options."""

    _target_: str


@dataclass
class CustomModel:
    _target_: str
    source: str
    loss: str | None
    module: str | None

    def __post_init__(self) -> None:
        if self.source.lower().endswith(".keras"):
            require_file("model.source", self.source)
        elif ":" in self.source:
            require_function("model.source", self.source)
        else:
            raise MpexpError(
                f"model.source={self.source!r} is not valid. "
                "Give file.py:function, package.module:function or a .keras file."
            )
        if self.loss and ":" in self.loss:
            require_function("model.loss", self.loss)
        if self.module and self.module.endswith(".py"):
            require_file("model.module", self.module)


SCHEMAS: dict[str, type] = {
    "mlp": Mlp,
    "cnn": Cnn,
    "recurrent": RecurrentModel,
    "transformer": Transformer,
    "spconv": Spconv,
    "fixed": Fixed,
    "custom_model": CustomModel,
}
