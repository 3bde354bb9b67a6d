"""Options of the array datasets and of `dataset=custom`."""

from dataclasses import dataclass

from mpexp.app.schema.rules import require_file, require_function, require_number
from mpexp.settings import require_integer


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

    def __post_init__(self) -> None:
        require_file("dataset.path", self.path)
        require_number("dataset.validation_share", self.validation_share, below=1)
        require_integer("dataset.max_bytes", self.max_bytes, 1)


@dataclass
class CustomDataset:
    _target_: str
    source: str

    def __post_init__(self) -> None:
        require_function("dataset.source", self.source)


SCHEMAS: dict[str, type] = {
    "vectors": Vectors,
    "images": Images,
    "sequences": Sequences,
    "mnist": Mnist,
    "arrays": Arrays,
    "custom_dataset": CustomDataset,
}
