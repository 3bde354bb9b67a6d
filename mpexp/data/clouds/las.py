"""Classified LAS and LAZ tiles as a dataset."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpexp.data.clouds.assembly import assemble
from mpexp.data.clouds.cloud import NOISE, UNITS, Cloud, Grid, Recipe, class_numbers, relabel
from mpexp.data.clouds.files import find_files
from mpexp.data.clouds.lasfile import MARKERS, Tile, read_header, read_points
from mpexp.data.dataset import Dataset
from mpexp.errors import DataError, MpexpError
from mpexp.settings import require_choice, require_integer


def las(
    *,
    path: str | Path,
    seed: int,
    batch_size: int,
    classes: Mapping[str, Sequence[int]] | None = None,
    ignore: Sequence[int] = (0,),
    noise: Sequence[int] = NOISE,
    label: str = "classification",
    unit: str = "auto",
    holdout: float = 0.2,
    headings: int = 1,
    cell_size: float = 0.5,
    patch_cells: int = 2048,
    depths: int = 3,
    window: int = 1,
    max_points: int = 100_000_000,
    max_extent: int = 1_000_000,
) -> Dataset:
    """Reads classified tiles as a dataset. `path` is a file, a folder or a glob.

    `classes` maps names to the codes they merge, and ignores the rest. Without it, each code is a class unless it is
    in `ignore` or only marks overlap or key points. Ignored points stay as context. Withheld points are dropped, and
    so are `noise` codes that `classes` does not name.
    The share `holdout` is held out: whole tiles, the last by name, or a strip of a single tile.
    `max_points` covers all tiles at all headings, and `max_extent` is a tile's cells along one axis.
    """
    grid = Grid(cell_size, patch_cells, depths, window)
    require_choice("dataset.unit", unit, ("auto", *UNITS))
    for key, value in (("headings", headings), ("max_points", max_points), ("max_extent", max_extent)):
        require_integer(f"dataset.{key}", value, 1)
    if not 0 < holdout < 1:
        raise MpexpError(f"dataset.holdout={holdout!r} is not valid. Give a share between 0 and 1, such as 0.2.")
    numbers = None if classes is None else class_numbers(classes)

    tiles = [read_header(file, unit) for file in find_files(path)]
    _require_points(path, tiles, headings, max_points)
    for tile in tiles:
        if label not in tile.dimensions:
            choices = ", ".join(tile.dimensions)
            raise DataError(f"{tile.path} has no dimension {label!r}. Set dataset.label to one of: {choices}.")
        _require_extent(str(tile.path), tile.extent, cell_size, max_extent)

    dropped = sorted(set(noise) - set(numbers or ()))
    clouds = [read_points(tile, label, dropped).cloud for tile in tiles]
    ignored = [set(ignore) if numbers is None else set() for _ in tiles]
    if numbers is None and label == "classification":
        _warn_of_markers(path, tiles, clouds, ignore)
        ignored = [{*ignore, *tile.markers} for tile in tiles]
    clouds, codes = relabel(clouds, numbers, ignored)
    for cloud in clouds:
        # Some writers leave the header's bounds stale.
        _require_extent(cloud.name, _extent(cloud), cell_size, max_extent)
    if len(clouds) == 1:
        clouds = _split(clouds[0], holdout)
    first = len(clouds) - min(max(round(holdout * len(clouds)), 1), len(clouds) - 1)
    recipe = Recipe(grid, codes, dropped, label, unit)
    dataset = assemble(clouds[:first], clouds[first:], recipe, batch_size=batch_size, seed=seed, headings=headings)
    unused = {}
    if numbers is not None:
        unused["ignore"] = "dataset.classes names the classes, and every other code is ignored"
    if len(tiles) == 2:
        unused["holdout"] = "of two tiles, the second is held out whatever the share"
    return replace(dataset, unused=unused)


def _warn_of_markers(path: str | Path, tiles: list[Tile], clouds: list[Cloud], ignore: Collection[int]) -> None:
    marked = {
        code: sum(
            int((cloud.labels == code).sum()) for tile, cloud in zip(tiles, clouds, strict=True) if code in tile.markers
        )
        for code in MARKERS
        if code not in ignore
    }
    found = [f"{count:,} points of code {code} ({MARKERS[code]})" for code, count in marked.items() if count]
    if found:
        warnings.warn(
            f"{path} has {' and '.join(found)}. In point formats 0 to 5 such a code is a mark and no class, so those "
            "points are only context. Name the code in dataset.classes to train on it, or in dataset.ignore to "
            "confirm this.",
            stacklevel=3,
        )


def _split(cloud: Cloud, holdout: float) -> list[Cloud]:
    """Gives the cloud without its far strip, and that strip.

    Random points would share cells with the training points.
    """
    along = cloud.xyz[:, np.argmax(_extent(cloud)[:2])]
    if along.min() == along.max():
        raise DataError(f"{cloud.name} has all its points at one place on the map. Use a tile that covers an area.")
    near = along < np.quantile(along, 1 - holdout)
    if not near.any():
        near = along == along.min()
    return [cloud.select(near), cloud.select(~near)]


def _extent(cloud: Cloud) -> np.ndarray:
    return np.array([np.ptp(axis) for axis in cloud.xyz.T])


def _require_points(path: str | Path, tiles: list[Tile], headings: int, max_points: int) -> None:
    points = sum(tile.points for tile in tiles)
    if points * headings > max_points:
        turns = f" at each of {headings} headings" if headings > 1 else ""
        raise DataError(
            f"{path} has {points:,} points{turns}, and the limit is {max_points:,} in all. "
            "Use fewer or smaller tiles, or raise dataset.max_points."
        )


def _require_extent(name: str, extent: np.ndarray, cell_size: float, max_extent: int) -> None:
    for axis, metres in zip("xyz", extent, strict=True):
        if metres / cell_size > max_extent:
            raise DataError(
                f"{name} spans {metres:,.0f} m along {axis}, or {metres / cell_size:,.0f} cells of {cell_size:g} m, "
                f"and the limit is {max_extent:,}. "
                "Remove stray points, or raise dataset.cell_size or dataset.max_extent."
            )
