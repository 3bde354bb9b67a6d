"""A labelled point cloud, and the grid it is laid on."""

import math
from dataclasses import dataclass

import numpy as np

from mpexp.errors import MpexpError
from mpexp.settings import require_integer

UNITS = {"metre": 1.0, "foot": 0.3048, "us_survey_foot": 1200 / 3937}
"""In metres."""

IGNORED = -1
"""The label of a point that gives context but is neither trained on nor scored."""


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
        """The cloud rotated about a vertical axis by `angle` radians."""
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
