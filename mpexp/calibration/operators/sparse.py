"""The three sparse convolutions. The reference finds neighbours in a dense grid, and never reads the layers' tables."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mpexp.calibration.operators.operator import (
    SMALL,
    STANDARD,
    Arrays,
    Operator,
    Pullback,
    Shapes,
    as_rows,
    transposed,
)
from mpexp.data.clouds.tables import hierarchy
from mpexp.settings import require_integer

WINDOW = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
CHILDREN = np.array(list(itertools.product((0, 1), repeat=3)))


def _rows_at(cells: np.ndarray, wanted: np.ndarray, side: int) -> np.ndarray:
    """Gives the 1-based row of the cell at each wanted place, or 0."""
    grid = np.zeros((side + 2,) * 3, np.int32)
    grid[tuple((cells + 1).T)] = np.arange(1, len(cells) + 1)
    return grid[tuple(np.moveaxis(wanted + 1, -1, 0))]


def _padded(table: np.ndarray, rows: int) -> np.ndarray:
    """Every trial must have one shape, so rows without links fill the table."""
    return np.concatenate([table, np.zeros((rows - len(table), table.shape[1]), table.dtype)])


@dataclass(kw_only=True)
class SparseConv(Operator):
    """On `cells` active cells, drawn anew in each trial from a cube of `side` cells a side."""

    cells: int = 48
    side: int = 6
    channels: int = 4
    filters: int = 4

    distributions: ClassVar = {"x": STANDARD, "kernel": SMALL}
    layer_name: ClassVar[str]
    tables: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("operator.side", self.side, 2, 256)
        require_integer("operator.cells", self.cells, 2, self.side**3)
        require_integer("operator.channels", self.channels, 1)
        require_integer("operator.filters", self.filters, 1)

    @abstractmethod
    def links(self, cells: np.ndarray) -> np.ndarray:
        """Gives the input row that each output reads at each position of the kernel, as `(outputs, positions)`."""

    def coarse_rows(self) -> int:
        return min(self.cells, ((self.side + 1) // 2) ** 3)

    def layer(self) -> Any:
        from mpexp.models.spconv import convolutions

        return getattr(convolutions, self.layer_name)(self.filters)

    def shapes(self) -> Shapes:
        positions = len(WINDOW if self.tables == ("submanifold",) else CHILDREN)
        rows = self.coarse_rows() if self.tables[0] == "up" else self.cells
        return {"kernel": (positions, self.channels, self.filters), "x": (1 + rows, self.channels)}

    def arguments(self) -> tuple[str, ...]:
        return ("x", *self.tables)

    def draw(self, rng: np.random.Generator) -> Arrays:
        arrays = super().draw(rng)
        arrays["x"][0] = 0
        cells = np.stack(np.unravel_index(rng.choice(self.side**3, self.cells, replace=False), (self.side,) * 3), 1)
        made = hierarchy(cells, depths=2)
        tables = {
            "submanifold": made.submanifold[0],
            "down": _padded(made.down[0], self.coarse_rows()),
            "up": made.up[0],
        }
        return {**arrays, **{name: tables[name] for name in self.tables}, "cells": cells, "links": self.links(cells)}

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return ("kernel_flipped", "axes_swapped", "absent_cell_reads_first_row"), ("gradient_kernel_flipped",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        x, kernel, links = arrays["x"], arrays["kernel"], arrays["links"]
        if mutant == "kernel_flipped":
            kernel = kernel[:, ::-1]
        if mutant == "axes_swapped":
            width = round(kernel.shape[1] ** (1 / 3))
            kernel = kernel.reshape(len(x), width, width, width, -1).swapaxes(1, 3).reshape(kernel.shape)
        if mutant == "absent_cell_reads_first_row":
            links = np.maximum(links, 1)
        places = np.arange(len(x))[:, None, None], links
        neighbours = x[places].reshape(*links.shape[:2], -1)

        def pullback(incoming: np.ndarray) -> Arrays:
            matrix = as_rows(kernel[:, ::-1] if mutant == "gradient_kernel_flipped" else kernel)
            to_x = np.zeros_like(x)
            np.add.at(to_x, places, (incoming[:, 1:] @ transposed(matrix)).reshape(*links.shape, -1))
            # The ground row is a constant.
            to_x[:, 0] = 0
            return {"x": to_x, "kernel": (transposed(neighbours) @ incoming[:, 1:]).reshape(kernel.shape)}

        return np.pad(neighbours @ as_rows(kernel), ((0, 0), (1, 0), (0, 0))), pullback


class SubmanifoldConv(SparseConv):
    layer_name = "SubmanifoldSpConv3DLayer"
    tables = ("submanifold",)

    def links(self, cells: np.ndarray) -> np.ndarray:
        return _rows_at(cells, cells[:, None] + WINDOW, self.side)


class DownsamplingConv(SparseConv):
    layer_name = "DownsamplingSpConv3DLayer"
    tables = ("down", "up")

    def links(self, cells: np.ndarray) -> np.ndarray:
        coarse = np.unique(cells // 2, axis=0)
        return _padded(_rows_at(cells, 2 * coarse[:, None] + CHILDREN, self.side), self.coarse_rows())


class UpsamplingConv(SparseConv):
    layer_name = "UpsamplingSpConv3DLayer"
    tables = ("up", "down")

    def links(self, cells: np.ndarray) -> np.ndarray:
        parents = _rows_at(np.unique(cells // 2, axis=0), cells // 2, self.side)
        return parents[:, None] * (cells[:, None] % 2 == CHILDREN).all(-1)
