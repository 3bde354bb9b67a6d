"""Voxelises a cloud and cuts it into patches of nearly equal numbers of cells."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpexp.data.clouds.cloud import IGNORED, Cloud, Grid
from mpexp.data.clouds.tables import Tables, distinct, group, hierarchy, neighbours

COLUMN_CELLS = 16
"""Height is measured from the lowest cell in the 3 x 3 columns of this width around a point."""


@dataclass(frozen=True)
class Patch:
    cells: np.ndarray
    """`(rows, 3)` integer positions on the cloud's grid."""
    features: np.ndarray
    """`(rows, 2 + attributes)` float32 means over each cell's points: log height, height in the cell, attributes."""
    labels: np.ndarray
    """`(rows,)`: the most frequent label, the lowest on a tie. `IGNORED` only if every point is."""
    tables: Tables
    points: np.ndarray
    """The patch's points, as indices into the cloud."""
    point_cells: np.ndarray
    """The 0-based row of each of those points."""
    point_labels: np.ndarray


def preprocess(cloud: Cloud, grid: Grid) -> list[Patch]:
    """Every point lands in exactly one patch, and every cell too."""
    # Northings near 6.3e6 m lie 0.5 m apart in float32, so move to the origin while still in float64.
    origin = np.array([axis.min() for axis in cloud.xyz.T], np.float64)
    cells = ((cloud.xyz - origin) / grid.cell_size).astype(np.int64)
    by_cell, starts = group(cells)
    cells, counts = cells.take(by_cell[starts], axis=0), np.diff(starts, append=len(by_cell))
    floors = _floors(cells)

    patches = []
    for members in _cut(cells, np.arange(len(cells)), math.ceil(len(cells) / grid.patch_cells)):
        sizes = counts[members]
        firsts = np.cumsum(sizes) - sizes
        rows = np.repeat(np.arange(len(members), dtype=np.int32), sizes)
        points = by_cell[np.arange(len(rows)) + (starts[members] - firsts)[rows]]
        z = (cloud.xyz[points, 2] - origin[2]) / grid.cell_size
        # The logarithm keeps even a stray point kilometres up far inside float16's range.
        features = np.column_stack(
            [np.log1p(z - floors[members][rows]) / 2, z % 1, cloud.attributes.take(points, axis=0)]
        )
        means = (np.add.reduceat(features, firsts) / sizes[:, None]).astype(np.float32)
        own, labels = cells[members], cloud.labels[points]
        tables = hierarchy(own, grid.depths, grid.window)
        patches.append(Patch(own, means, _majority(rows, labels, len(members)), tables, points, rows, labels))
    return patches


def _cut(cells: np.ndarray, members: np.ndarray, patches: int) -> Iterator[np.ndarray]:
    """Splits across the longer horizontal side until each part is one patch. Equal patches need little padding."""
    if patches == 1:
        yield np.sort(members)
        return
    along, across = sorted((cells[members, 0], cells[members, 1]), key=np.ptp, reverse=True)
    first = patches // 2
    boundary = len(members) * first // patches
    order = np.argpartition(along * (across.max() + 1) + across, boundary)
    yield from _cut(cells, members[order[:boundary]], first)
    yield from _cut(cells, members[order[boundary:]], patches - first)


def _floors(cells: np.ndarray) -> np.ndarray:
    """Gives the lowest z near each cell, which stands in for the terrain without reading a label."""
    columns, column = distinct(cells[:, :2] // COLUMN_CELLS)
    lowest = np.full(1 + len(columns), cells[:, 2].max())
    np.minimum.at(lowest, column + 1, cells[:, 2])
    return lowest[neighbours(columns)].min(axis=1)[column]


def _majority(rows: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    known = labels != IGNORED
    classes = max(int(labels.max()) + 1, 1)
    votes = np.bincount(rows[known].astype(np.int64) * classes + labels[known], minlength=count * classes)
    votes = votes.reshape(count, classes)
    return np.where(votes.any(axis=1), votes.argmax(axis=1), IGNORED).astype(np.int32)
