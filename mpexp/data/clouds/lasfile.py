"""Reads LAS and LAZ files. Whatever a header can reveal is refused before a point is read."""

import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import laspy
import lazrs
import numpy as np

from mpexp.data.clouds.cloud import UNITS, Cloud
from mpexp.data.clouds.integrity import require_body, require_records
from mpexp.data.clouds.units import metres_per_unit
from mpexp.errors import DataError

CHUNK_POINTS = 500_000
PARSING_ERRORS = (laspy.LaspyException, lazrs.LazrsError, ValueError, EOFError, OverflowError, struct.error)


@dataclass(frozen=True)
class Tile:
    """What a file's header says."""

    path: Path
    points: int
    metres: np.ndarray
    """Metres in a unit of x, y and z."""
    extent: np.ndarray
    """Metres along x, y and z."""


def read_header(path: Path, label: str, unit: str) -> Tile:
    with _opened(path) as reader:
        header = reader.header
    if header.point_count < 2:
        problem = "only one point" if header.point_count else "no points"
        raise DataError(f"{path} has {problem}. Use a tile with a labelled cloud.")
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise DataError(f"{path} is damaged: its scales are {header.scales} and its offsets {header.offsets}.")
    dimensions = list(header.point_format.dimension_names)
    if label not in dimensions:
        raise DataError(f"{path} has no dimension {label!r}. Set dataset.label to one of: {', '.join(dimensions)}.")
    metres = metres_per_unit(header, str(path)) if unit == "auto" else np.full(3, UNITS[unit])
    return Tile(path, header.point_count, metres, (header.maxs - header.mins) * metres)


def read_points(tile: Tile, label: str, noise: Collection[int]) -> Cloud:
    """The points that are neither withheld nor noise, labelled with the file's own codes.

    The attributes are intensity, scaled to the file's 99th percentile, and whether the pulse had several returns.
    """
    xyz, attributes = np.empty((tile.points, 3)), np.empty((tile.points, 2), np.float32)
    codes = np.empty(tile.points, np.int64)
    read = kept = 0
    with _opened(tile.path) as reader:
        for chunk in reader.chunk_iterator(CHUNK_POINTS):
            keep = ~np.asarray(chunk.withheld, bool) & ~np.isin(np.asarray(chunk.classification), list(noise))
            rows = slice(kept, kept + int(keep.sum()))
            xyz[rows] = np.column_stack([chunk.x, chunk.y, chunk.z])[keep] * tile.metres
            attributes[rows] = np.column_stack([chunk.intensity, np.asarray(chunk.number_of_returns) > 1])[keep]
            codes[rows] = _codes(np.asarray(chunk[label])[keep], tile.path, label)
            read, kept = read + len(chunk), rows.stop
    if read < tile.points:
        raise DataError(f"{tile.path} is truncated: it holds {read:,} of {tile.points:,} points. Fetch it again.")
    if kept < 2:
        raise DataError(
            f"{tile.path} has {'only one point' if kept else 'no points'} left: the others are withheld or noise "
            f"(classes {sorted(noise)}). Use another tile, or change dataset.noise."
        )
    # Sensors use anything from 8 to 16 bits, and 65,535 is beyond float16's largest value.
    intensity = attributes[:kept, 0]
    intensity[:] = np.minimum(intensity / max(float(np.percentile(intensity, 99)), 1.0), 1.0)
    return Cloud(str(tile.path), xyz[:kept], attributes[:kept], codes[:kept])


def _codes(values: np.ndarray, path: Path, label: str) -> np.ndarray:
    fractional = values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.round(values))).all()
    if values.ndim != 1 or fractional:
        raise DataError(f"{label!r} in {path} is not one whole number a point. Set dataset.label to class codes.")
    return values


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        require_records(path)
        with laspy.open(path, read_evlrs=False) as reader:
            require_body(path, reader.header)
            reader.read_evlrs()
            yield reader
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}. Check the file and its access.") from None
    except BaseException as error:
        # lazrs also reports damage by a Rust panic, whose class is no `Exception` and cannot be imported.
        if not isinstance(error, PARSING_ERRORS) and type(error).__name__ != "PanicException":
            raise
        raise DataError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None
