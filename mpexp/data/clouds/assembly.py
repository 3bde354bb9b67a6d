"""Turns training and held-out clouds into a `Dataset`, refusing those that a convolution cannot learn from."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from mpexp.data.clouds.cloud import IGNORED, Cloud, Grid, Recipe
from mpexp.data.clouds.preprocessor import Patch, preprocess
from mpexp.data.dataset import Dataset
from mpexp.errors import DataError
from mpexp.settings import require_integer

LEAST_CONNECTED = 0.5
"""The share of cells that must have a neighbour. Below it, the typical cell only meets the kernel's centre."""


def assemble(
    train: Sequence[Cloud],
    validation: Sequence[Cloud],
    recipe: Recipe,
    *,
    batch_size: int,
    seed: int,
    headings: int = 1,
) -> Dataset:
    """Each training cloud is voxelised at `headings` evenly spaced rotations. `seed` deals patches into batches."""
    require_integer("train.batch_size", batch_size, 1)
    require_integer("dataset.headings", headings, 1)
    grid, classes = recipe.grid, len(recipe.codes)
    views = (cloud.turned(math.tau * turn / headings) if turn else cloud for cloud in train for turn in range(headings))
    training = [patch for cloud in views for patch in preprocess(cloud, grid)]
    _require_neighbours(training, grid, _names(train))
    training = _labelled(training)
    found = {label for patch in training for label in np.unique(patch.labels).tolist()} - {IGNORED}
    if len(found) < 2:
        raise DataError(
            f"The training cells of {_names(train)} have {'only one class' if found else 'no label'}, and a "
            "classifier needs two classes. Add tiles, lower dataset.cell_size or hold out less with dataset.holdout."
        )
    held_out = _labelled([patch for cloud in validation for patch in preprocess(cloud, grid)])
    if not held_out:
        raise DataError(
            f"The held-out part of {_names(validation)} has no labelled point to score. Raise dataset.holdout."
        )

    # Keras takes seconds to import, so it loads only once the data is known to be usable.
    from mpexp.data.clouds.sequencer import Sequencer, rows_needed, score_points

    shuffled = [training[index] for index in np.random.default_rng(seed).permutation(len(training))]
    train_groups, validation_groups = deal(shuffled, batch_size), deal(held_out, batch_size)
    rows = rows_needed(train_groups + validation_groups)
    batches = Sequencer(validation_groups, rows)
    score = partial(score_points, batches=batches, classes=classes)
    return Dataset(Sequencer(train_groups, rows, recipe), batches, classes, score)


def deal(patches: list[Patch], batch_size: int) -> list[list[Patch]]:
    """Deals the patches into groups whose sizes differ by at most one.

    A small last batch would skew the moving statistics.
    """
    count = math.ceil(len(patches) / batch_size)
    return [patches[first::count] for first in range(count)]


def _labelled(patches: list[Patch]) -> list[Patch]:
    return [patch for patch in patches if (patch.labels != IGNORED).any()]


def _names(clouds: Sequence[Cloud]) -> str:
    return clouds[0].name + (f" and {len(clouds) - 1} more" if len(clouds) > 1 else "")


def connected_share(patches: list[Patch]) -> float:
    """Gives the share of the cells that have a neighbour."""
    connected = sum(int((np.count_nonzero(patch.tables.submanifold[0], axis=1) > 1).sum()) for patch in patches)
    return connected / sum(len(patch.cells) for patch in patches)


def _require_neighbours(patches: list[Patch], grid: Grid, names: str) -> None:
    share = connected_share(patches)
    if share >= LEAST_CONNECTED:
        return
    cells = max((patch.cells for patch in patches), key=len)
    if len(cells) == 1:
        raise DataError(
            f"The training points of {names} fit in one cell of {grid.cell_size:g} m. "
            "Use a larger tile, or lower dataset.cell_size."
        )
    spacing = float(np.median(KDTree(cells).query(cells, k=2)[0][:, 1])) * grid.cell_size
    raise DataError(
        f"{names} is too sparse for cells of {grid.cell_size:g} m: {share:.0%} of the cells have a neighbour, and "
        f"at least {LEAST_CONNECTED:.0%} must. Points lie about {spacing:.3g} m apart, "
        f"so try dataset.cell_size={2 * spacing:.3g}."
    )
