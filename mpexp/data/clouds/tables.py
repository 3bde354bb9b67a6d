"""Neighbour tables over a hierarchy of cells. Entries are 1-based rows, 0 is "no cell", and z runs fastest."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from mpexp.errors import DataError


@dataclass(frozen=True)
class Tables:
    submanifold: list[np.ndarray]
    """The cells in the window around each cell. The table at depth t is `(rows[t], (2 * window + 1) ** 3)`."""
    down: list[np.ndarray]
    """Each coarse cell's children. The table at depth t is `(rows[t + 1], 8)`."""
    up: list[np.ndarray]
    """Each cell's parent, in the column of its place among the children. The table at depth t is `(rows[t], 8)`."""

    @property
    def rows(self) -> list[int]:
        return [len(table) for table in self.submanifold]


def hierarchy(cells: np.ndarray, depths: int, window: int = 1) -> Tables:
    """Gives the tables of `(rows, 3)` distinct integer cells.

    Depth 0 keeps their order, and deeper cells are sorted.
    """
    tables = Tables([neighbours(cells, window)], [], [])
    for _ in range(depths - 1):
        place, children = (cells & 1) @ (4, 2, 1), np.arange(len(cells))
        cells, parent = distinct(cells >> 1)
        down, up = np.zeros((len(cells), 8), np.int32), np.zeros((len(children), 8), np.int32)
        down[parent, place] = children + 1
        up[children, place] = parent + 1
        tables.submanifold.append(neighbours(cells, window))
        tables.down.append(down)
        tables.up.append(up)
    return tables


def neighbours(cells: np.ndarray, window: int = 1) -> np.ndarray:
    """Gives the submanifold table of distinct integer cells, in any number of dimensions."""
    keys, strides = _keys(cells, margin=window)
    order = np.argsort(keys)
    ordered = keys[order]
    offsets = np.array(list(itertools.product(range(-window, window + 1), repeat=cells.shape[1])))
    wanted = (offsets @ strides)[:, None] + ordered
    found = np.minimum(np.searchsorted(ordered, wanted), len(keys) - 1)
    table = np.empty((len(keys), len(offsets)), np.int32)
    table[order] = np.where(ordered[found] == wanted, order[found] + 1, 0).T
    return table


def group(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the order that sorts the rows, and where in that order each run of equal rows starts."""
    keys = _keys(cells, margin=0)[0]
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits < 64:
        # Sorting keys with their row numbers attached stays in cache, where `argsort` jumps all over memory.
        packed = np.sort(keys << bits | np.arange(len(keys)))
        order, keys = packed & (2**bits - 1), packed >> bits
    else:
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
    return order, np.flatnonzero(np.diff(keys, prepend=-1))


def distinct(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the distinct rows, sorted, and each row's 0-based place among them."""
    order, starts = group(cells)
    place = np.empty(len(cells), np.intp)
    place[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(cells)))
    return cells[order[starts]], place


def _keys(cells: np.ndarray, margin: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives one integer a cell, and the step of each axis. The margin keeps a window from wrapping round the edge."""
    lows = [int(axis.min()) - margin for axis in cells.T]
    sizes = [int(axis.max()) + margin + 1 - low for axis, low in zip(cells.T, lows, strict=True)]
    if math.prod(sizes) >= 2**63:
        raise DataError(
            f"A grid of {' x '.join(f'{size:,}' for size in sizes)} cells cannot be indexed in 64 bits. "
            "Remove stray points, cut the cloud into tiles or raise dataset.cell_size."
        )
    strides = np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], np.int64)
    keys = np.zeros(len(cells), np.int64)
    for axis, low, stride in zip(cells.T, lows, strides, strict=True):
        keys += (axis.astype(np.int64) - low) * stride
    return keys, strides
