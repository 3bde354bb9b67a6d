"""Options of the sparse-convolution model and of the point-cloud datasets."""

from dataclasses import dataclass

from mpexp.app.schema.rules import require_number
from mpexp.data.clouds.classes import class_numbers
from mpexp.data.clouds.cloud import UNITS, Grid
from mpexp.data.clouds.files import find_files
from mpexp.errors import MpexpError
from mpexp.settings import require_choice, require_integer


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
class Clouds:
    _target_: str
    seed: int
    batch_size: int
    cell_size: float
    patch_cells: int
    depths: int
    window: int

    def __post_init__(self) -> None:
        require_integer("dataset.seed", self.seed, 0)
        Grid(self.cell_size, self.patch_cells, self.depths, self.window)


@dataclass
class Scenes(Clouds):
    count: int
    validation_count: int
    size: float
    density: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("dataset.count", self.count, 1)
        require_integer("dataset.validation_count", self.validation_count, 1)
        require_number("dataset.size", self.size, 16)
        require_number("dataset.density", self.density, 0.1)


@dataclass
class Las(Clouds):
    path: str
    classes: dict[str, list[int]] | None
    ignore: list[int]
    noise: list[int]
    label: str
    unit: str
    holdout: float
    headings: int
    max_points: int
    max_extent: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("dataset.unit", self.unit, ("auto", *UNITS))
        require_number("dataset.holdout", self.holdout, below=1, zero=False)
        for key in ("headings", "max_points", "max_extent"):
            require_integer(f"dataset.{key}", getattr(self, key), 1)
        if self.classes is not None:
            class_numbers(self.classes)
        find_files(self.path)


SCHEMAS: dict[str, type] = {"spconv": Spconv, "scenes": Scenes, "las": Las}
