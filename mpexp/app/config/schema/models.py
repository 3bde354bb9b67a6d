"""Options of the models and the operators."""

from dataclasses import dataclass, field, make_dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mpexp.app.config.schema.rules import require_file, require_function, require_number, require_sizes
from mpexp.calibration.operators import OPERATORS
from mpexp.calibration.operators.custom import Custom
from mpexp.errors import MpexpError
from mpexp.parts.sources import is_preset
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
    block_rows: Any = "auto"

    def __post_init__(self) -> None:
        require_integer("model.filters", self.filters, 1)
        require_integer("model.convolutions", self.convolutions, 1)
        require_number("model.momentum", self.momentum, below=1)
        require_number("model.focal_gamma", self.focal_gamma)
        if self.block_rows not in ("auto", None):
            require_integer("model.block_rows", self.block_rows, 1)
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
    args: dict[str, Any] = field(default_factory=dict)
    task: str | None = None

    def __post_init__(self) -> None:
        is_saved_model = self.source.lower().endswith(".keras")
        conversion = None if is_saved_model else _conversion(self.source)
        if is_saved_model:
            require_file("model.source", self.source)
            if self.args:
                raise MpexpError("model.args are for a function, and a .keras file takes none. Leave them out.")
        elif is_preset(self.source):
            if find_spec("keras_hub") is None:
                raise MpexpError(
                    f"model.source={self.source} is taken for a keras-hub preset, and keras-hub is not installed. "
                    "Install mpexp[hub], or give file.py:function, package.module:function or a .keras file."
                )
        elif conversion:
            raise MpexpError(f"model.source={self.source} {conversion}")
        elif ":" in self.source:
            require_function("model.source", self.source, self.args)
        else:
            raise MpexpError(
                f"model.source={self.source!r} is not valid. "
                "Give file.py:function, package.module:function or a .keras file."
            )
        if self.loss and ":" in self.loss:
            require_function("model.loss", self.loss)
        if self.module and self.module.endswith(".py"):
            require_file("model.module", self.module)


@dataclass
class Script:
    _target_: str
    source: str
    argv: list[Any]
    call: int

    def __post_init__(self) -> None:
        require_file("model.source", self.source)
        if not self.source.endswith(".py"):
            raise MpexpError(f"model.source={self.source} is no .py file. Convert a notebook with jupyter nbconvert.")
        require_integer("model.call", self.call, 1)


def _conversion(source: str) -> str | None:
    """Says how to bring in a model that was saved in another format."""
    path, name = Path(source).expanduser(), source.lower()
    if name.endswith(".py"):
        return f"names no function. Give {source}:function, or run the file as a script: mpexp {source}"
    if name.endswith((".pt", ".pth", ".ckpt", ".msgpack")):
        return (
            "holds another framework's weights. Load them into their module in a function, wrap that in a "
            "keras.layers.TorchModuleWrapper or FlaxLayer inside a Keras model, and use model.source=file.py:function."
        )
    if name.endswith((".weights.h5", ".weights.json")):
        return (
            "holds weights but no layers. Write a function that builds the model and calls "
            f"model.load_weights({source!r}), and use model.source=file.py:function."
        )
    if name.endswith((".h5", ".hdf5")):
        return (
            "is in the older HDF5 format. Convert it once, with "
            f"keras.saving.load_model({source!r}, compile=False).save('model.keras'), and use model.source=model.keras "
            "and model.loss. If it holds only weights, load them in a function that builds the model."
        )
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        return (
            "is a SavedModel: a graph with fixed dtypes, which Keras 3 cannot open as layers. Load it in Keras 2 "
            "(tf_keras.models.load_model), save that as .h5 and convert the file with keras.saving.load_model and "
            "save('model.keras'). Or build the model in a function, and give it the weights with set_weights."
        )
    return None


@dataclass(kw_only=True)
class CustomOperator(Custom):
    _target_: str

    def __post_init__(self) -> None:
        sources = [("source", self.source), ("reference", self.reference), *(("mutants", one) for one in self.mutants)]
        for key, source in sources:
            if source is not None or key != "reference":
                require_function(f"operator.{key}", str(source))
        super().__post_init__()


def _schema(operator: type) -> type:
    """An operator is a dataclass that checks its own options, so its schema only adds the target."""
    schema = make_dataclass(operator.__name__, [("_target_", str)], bases=(operator,), kw_only=True)
    # Launchers pickle a configuration, which finds its schema by module and name.
    schema.__module__ = __name__
    globals()[schema.__name__] = schema
    return schema


SCHEMAS: dict[str, type] = {
    "mlp": Mlp,
    "cnn": Cnn,
    "recurrent": RecurrentModel,
    "transformer": Transformer,
    "spconv": Spconv,
    "fixed": Fixed,
    "custom_model": CustomModel,
    "script": Script,
    "custom_operator": CustomOperator,
    **{f"{name}_operator": _schema(operator) for name, operator in OPERATORS.items() if operator is not Custom},
}
