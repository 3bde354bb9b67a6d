"""A labelled point cloud, the grid it is laid on, and the class numbers that its codes become."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpexp.errors import DataError, MpexpError
from mpexp.settings import require_integer

UNITS = {"metre": 1.0, "foot": 0.3048, "us_survey_foot": 1200 / 3937}
"""The length of each unit in metres."""

IGNORED = -1
"""The label of a point that gives context but is neither trained on nor scored."""
MOST_CLASSES = 256
"""A LAS classification can hold this many classes."""
NOISE = (7, 18)
"""The LAS classifications of low and high noise."""


@dataclass(frozen=True)
class Cloud:
    name: str
    """What an error message calls it."""
    xyz: np.ndarray
    """`(points, 3)` float64 metres, z up."""
    attributes: np.ndarray
    """`(points, attributes)` float32 of order 1."""
    labels: np.ndarray
    """`(points,)` class numbers from 0, or `IGNORED`."""

    def select(self, points: np.ndarray) -> "Cloud":
        return Cloud(self.name, self.xyz[points], self.attributes[points], self.labels[points])

    def turned(self, angle: float) -> "Cloud":
        """Gives the cloud rotated about a vertical axis by `angle` radians."""
        cos, sin = math.cos(angle), math.sin(angle)
        rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        return Cloud(self.name, (self.xyz - self.xyz[0]) @ rotation, self.attributes, self.labels)


@dataclass(frozen=True)
class Grid:
    cell_size: float = 0.5
    """The edge of a cell at depth 0, in metres. It doubles with each depth."""
    patch_cells: int = 2048
    """The most cells in a patch."""
    depths: int = 3
    window: int = 1
    """The half-width of the submanifold window, in cells."""

    def __post_init__(self) -> None:
        if not 0 < self.cell_size < math.inf:
            raise MpexpError(f"dataset.cell_size={self.cell_size!r} is not valid. Give a positive size in metres.")
        require_integer("dataset.patch_cells", self.patch_cells, 64)
        require_integer("dataset.depths", self.depths, 2, 8)
        require_integer("dataset.window", self.window, 1, 3)


@dataclass(frozen=True)
class Recipe:
    """How the training clouds were read, which a model needs in order to label another."""

    grid: Grid
    codes: Sequence[int]
    """The code that stands for each class."""
    noise: Sequence[int] = NOISE
    """The classifications whose points are dropped."""
    label: str = "classification"
    unit: str = "auto"


def class_numbers(classes: Mapping[str, Sequence[int]]) -> dict[int, int]:
    """Turns `{name: codes}` into `{code: number}`, numbering the classes in order."""
    numbers: dict[int, int] = {}
    names = list(classes)
    for number, (name, codes) in enumerate(classes.items()):
        if not isinstance(codes, Sequence) or not codes or not all(isinstance(code, int) for code in codes):
            raise MpexpError(f"dataset.classes.{name}={codes!r} is not valid. Give a list of codes, such as [3,4,5].")
        for code in codes:
            if numbers.setdefault(code, number) != number:
                raise MpexpError(
                    f"dataset.classes puts code {code} in both {names[numbers[code]]} and {name}. Keep it in one."
                )
    if not 2 <= len(names) <= MOST_CLASSES:
        raise MpexpError(f"dataset.classes names {len(names)} classes. Give from 2 to {MOST_CLASSES}.")
    return numbers


def relabel(
    clouds: Sequence[Cloud], numbers: Mapping[int, int] | None, ignore: Sequence[Collection[int]]
) -> tuple[list[Cloud], list[int]]:
    """Gives the clouds with class numbers for codes, and each class's most frequent code, the first named on a tie.

    `ignore` holds the codes that are no class in each cloud. Without `numbers`, every other code that occurs is a
    class. With them, the codes that they lack are ignored too.
    """
    counts = [_count(cloud.labels) for cloud in clouds]
    found = [count.keys() - set(ignored) for count, ignored in zip(counts, ignore, strict=True)]
    everywhere = set().union(*found)
    subject = clouds[0].name + (f" with its {len(clouds) - 1} other tiles" if len(clouds) > 1 else "")
    if numbers is None:
        numbers = {code: number for number, code in enumerate(sorted(everywhere))}
        if len(numbers) > MOST_CLASSES:
            raise DataError(
                f"{subject} has {len(numbers):,} different labels, and the limit is {MOST_CLASSES}. "
                "Set dataset.label to class codes, or merge codes in dataset.classes."
            )
    for cloud, codes, count in zip(clouds, found, counts, strict=True):
        if not codes & numbers.keys():
            raise DataError(
                f"{cloud.name} is unlabelled: it has no classified points (all are class {_listed(set(count))}). "
                "Use a labelled tile, name its codes in dataset.classes, or set dataset.label to another dimension."
            )
    used = everywhere & numbers.keys()
    if len({numbers[code] for code in used}) < 2:
        raise DataError(
            f"{subject} has only one class (code {_listed(used)}), and a classifier needs two. "
            "Use a tile with more classes, or change dataset.classes or dataset.label."
        )

    relabelled = []
    for cloud, codes in zip(clouds, found, strict=True):
        labels = np.full(len(cloud.labels), IGNORED, np.int16)
        for code in codes & used:
            labels[cloud.labels == code] = numbers[code]
        relabelled.append(replace(cloud, labels=labels))
    total = sum(counts, Counter[int]())
    merged = [[code for code in numbers if numbers[code] == number] for number in range(max(numbers.values()) + 1)]
    return relabelled, [max(codes, key=total.__getitem__) for codes in merged]


def _count(codes: np.ndarray) -> Counter[int]:
    values, counts = np.unique(codes, return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))


def _listed(codes: set[int]) -> str:
    return ", ".join(map(str, sorted(codes)[:12])) + (", ..." if len(codes) > 12 else "")
