"""Options of the built-in datasets and of `dataset=custom`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mpexp.app.config.schema.rules import require_file, require_function, require_number
from mpexp.data.clouds.cloud import UNITS, Grid, class_numbers
from mpexp.data.clouds.files import find_files
from mpexp.data.labels import LABEL_TYPES
from mpexp.data.roles import listed
from mpexp.errors import MpexpError
from mpexp.settings import require_choice, require_integer

TABLE_READERS = {".csv": "read_csv", ".tsv": "read_table", ".parquet": "read_parquet", ".pq": "read_parquet"}


@dataclass
class Synthetic:
    _target_: str
    seed: int
    rows: int
    classes: int

    def __post_init__(self) -> None:
        require_integer("dataset.seed", self.seed, 0)
        require_integer("dataset.classes", self.classes, 2)
        require_integer("dataset.rows", self.rows, self.classes)


@dataclass
class Vectors(Synthetic):
    features: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("dataset.features", self.features, 1)


@dataclass
class Images(Synthetic):
    size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("dataset.size", self.size, 1)


@dataclass
class Sequences(Vectors):
    length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("dataset.length", self.length, 1)


@dataclass
class Mnist:
    _target_: str
    path: str | None
    rows: int | None
    augment: bool

    def __post_init__(self) -> None:
        if self.path is not None:
            require_file("dataset.path", self.path)
        if self.rows is not None:
            require_integer("dataset.rows", self.rows, 1)


@dataclass
class Arrays:
    _target_: str
    path: str
    validation_share: float
    max_bytes: int
    features: Any = None
    labels: Any = None
    weights: str | None = None
    validation_features: Any = None
    validation_labels: Any = None
    validation_weights: str | None = None
    label_type: str = "auto"

    def __post_init__(self) -> None:
        require_file("dataset.path", self.path)
        _refuse_table(self.path)
        require_number("dataset.validation_share", self.validation_share, below=1)
        require_integer("dataset.max_bytes", self.max_bytes, 1)
        require_choice("dataset.label_type", self.label_type, LABEL_TYPES)
        for key in ("features", "labels", "validation_features", "validation_labels"):
            listed(key, getattr(self, key))


def _refuse_table(path: str) -> None:
    reader = TABLE_READERS.get(Path(path).suffix.lower())
    if reader:
        raise MpexpError(
            f"{path} is a table, and only you know its features and its label. Put this in data.py, below `import "
            "pandas`, and use dataset=custom dataset.source=data.py:data:\n"
            "  def data():\n"
            f"      table = pandas.{reader}({path!r})\n"
            '      return table.drop(columns="label"), table["label"]'
        )


@dataclass
class Folder:
    _target_: str
    path: str
    size: int
    batch_size: int

    def __post_init__(self) -> None:
        if not Path(self.path).expanduser().is_dir():
            raise MpexpError(f"dataset.path: there is no folder {Path(self.path).absolute()}.")
        require_integer("dataset.size", self.size, 1)


@dataclass
class Lines:
    _target_: str
    path: str

    def __post_init__(self) -> None:
        require_file("dataset.path", self.path)


@dataclass
class CustomDataset:
    _target_: str
    source: str
    args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_function("dataset.source", self.source, self.args)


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


SCHEMAS: dict[str, type] = {
    "vectors": Vectors,
    "images": Images,
    "sequences": Sequences,
    "mnist": Mnist,
    "arrays": Arrays,
    "folder": Folder,
    "lines": Lines,
    "scenes": Scenes,
    "las": Las,
    "custom_dataset": CustomDataset,
}
