"""Reads LAS and LAZ files. Whatever a header can reveal is refused before a point is read."""

import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import laspy
import lazrs
import numpy as np
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from mpexp.data.clouds.cloud import UNITS, Cloud
from mpexp.errors import DataError

CHUNK_POINTS = 500_000
PARSING_ERRORS = (laspy.LaspyException, lazrs.LazrsError, ValueError, EOFError, OverflowError, struct.error)
MARKERS = {8: "key points", 12: "overlap"}
"""Classifications that say nothing of what a point lies on. From point format 6 they are flags, and the codes free."""
FIRST_FORMAT_WITH_FLAGS = 6
RECORD_HEADER_BYTES, EXTENDED_RECORD_HEADER_BYTES = 54, 60
# GeoTIFF keys, whose values are EPSG codes.
_MODEL_TYPE, _PROJECTED_SYSTEM, _HORIZONTAL_UNIT, _VERTICAL_SYSTEM, _VERTICAL_UNIT = 1024, 3072, 3076, 4096, 4099
_GEOGRAPHIC, _GEOCENTRIC = 2, 3
_UNIT_CODES = {9001: UNITS["metre"], 9002: UNITS["foot"], 9003: UNITS["us_survey_foot"]}


@dataclass(frozen=True)
class Tile:
    """What a file's header says."""

    path: Path
    points: int
    metres: np.ndarray
    """The length in metres of the file's unit of x, of y and of z."""
    extent: np.ndarray
    """The tile's size along x, y and z, in metres."""
    dimensions: list[str]
    markers: set[int]
    """The classifications among `MARKERS` that are no class in this point format."""


def read_header(path: Path, unit: str, unit_key: str = "dataset.unit") -> Tile:
    """Reads and checks a file's header. `unit_key` is what a message tells the user to set."""
    with _opened(path) as reader:
        header = reader.header
    if header.point_count < 2:
        problem = "only one point" if header.point_count else "no points"
        raise DataError(f"{path} has {problem}. Use a tile that holds a cloud.")
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise DataError(f"{path} is damaged: its scales are {header.scales} and its offsets {header.offsets}.")
    metres = metres_per_unit(header, str(path), unit_key) if unit == "auto" else np.full(3, UNITS[unit])
    extent, layout = (header.maxs - header.mins) * metres, header.point_format
    markers = set(MARKERS) if layout.id < FIRST_FORMAT_WITH_FLAGS else set()
    return Tile(path, header.point_count, metres, extent, list(layout.dimension_names), markers)


class Points(NamedTuple):
    cloud: Cloud
    """The points that are neither withheld nor noise, labelled with the file's own codes."""
    kept: np.ndarray
    """Whether the cloud has the point, for each point of the file."""
    dropped_codes: np.ndarray
    """The codes of the others."""


def read_points(tile: Tile, label: str, noise: Collection[int]) -> Points:
    """Codes come from the dimension `label`, and are 0 in a file that lacks it.

    The attributes are intensity, scaled to the file's 99th percentile, and whether the pulse had several returns.
    """
    xyz, attributes = np.empty((tile.points, 3)), np.empty((tile.points, 2), np.float32)
    codes, kept = np.empty(tile.points, np.int64), np.empty(tile.points, bool)
    dropped = []
    read = count = 0
    with _opened(tile.path) as reader:
        for chunk in reader.chunk_iterator(CHUNK_POINTS):
            keep = ~np.asarray(chunk.withheld, bool) & ~np.isin(np.asarray(chunk.classification), list(noise))
            rows = slice(count, count + int(keep.sum()))
            xyz[rows] = np.column_stack([chunk.x, chunk.y, chunk.z])[keep] * tile.metres
            attributes[rows] = np.column_stack([chunk.intensity, np.asarray(chunk.number_of_returns) > 1])[keep]
            values = np.asarray(chunk[label]) if label in tile.dimensions else np.zeros(len(chunk), np.uint8)
            codes[rows] = _codes(values[keep], tile.path, label)
            dropped.append(values[~keep])
            kept[read : read + len(chunk)] = keep
            read, count = read + len(chunk), rows.stop
    if read < tile.points:
        raise DataError(f"{tile.path} is truncated: it holds {read:,} of {tile.points:,} points. Fetch it again.")
    if count < 2:
        raise DataError(
            f"{tile.path} has {'only one point' if count else 'no points'} left: the others are withheld or noise "
            f"(classes {sorted(noise)}). Use another tile, or change dataset.noise."
        )
    # Sensors use anything from 8 to 16 bits, and 65,535 is beyond float16's largest value.
    intensity = attributes[:count, 0]
    intensity[:] = np.minimum(intensity / max(float(np.percentile(intensity, 99)), 1.0), 1.0)
    return Points(Cloud(str(tile.path), xyz[:count], attributes[:count], codes[:count]), kept, np.concatenate(dropped))


def _codes(values: np.ndarray, path: Path, label: str) -> np.ndarray:
    fractional = values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.round(values))).all()
    if values.ndim != 1 or fractional:
        raise DataError(f"{label!r} in {path} is not one whole number a point. Set dataset.label to class codes.")
    return values


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        _require_records(path)
        with laspy.open(path, read_evlrs=False) as reader:
            _require_body(path, reader.header)
            reader.read_evlrs()
            yield reader
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}. Check the file and its access.") from None
    except BaseException as error:
        # lazrs also reports damage by a Rust panic, whose class is no `Exception` and cannot be imported.
        if not isinstance(error, PARSING_ERRORS) and type(error).__name__ != "PanicException":
            raise
        raise DataError(f"{path} is truncated or damaged ({error}). Fetch it again.") from None


def _require_records(path: Path) -> None:
    """laspy and lazrs trust a header: a wrong count makes them loop or abort, and a cut-off record passes silently."""
    with path.open("rb") as file:
        signature = file.read(4)
        if signature and not b"LASF".startswith(signature):
            raise DataError(f"{path} is not a LAS or LAZ file: it does not start with 'LASF'. Check dataset.path.")
        points_start, records = _read(file, 96, "<II")
    _require_size(path, points_start)
    if records * RECORD_HEADER_BYTES > points_start:
        raise DataError(f"{path} is damaged: its header cannot hold the {records:,} records it lists. Fetch it again.")


def _require_body(path: Path, header: Any) -> None:
    """Checks the room for the points, and the extended records after them, which may hold the unit."""
    with path.open("rb") as file:
        if not header.are_points_compressed:
            _require_size(path, header.offset_to_point_data + header.point_count * header.point_format.size)
        elif header.point_count:
            table = _read(file, header.offset_to_point_data, "<q")[0]
            # A writer that could not seek leaves no offset to the chunk table here.
            if table > 0:
                version, chunks = _read(file, table, "<II")
                if version != 0 or chunks > header.point_count + 1:
                    raise DataError(f"{path} is damaged: its table of compressed chunks is unreadable. Fetch it again.")
        end = header.start_of_first_evlr
        for _ in range(header.number_of_evlrs):
            end += EXTENDED_RECORD_HEADER_BYTES + _read(file, end + 20, "<Q")[0]
            _require_size(path, end)


def _read(file: BinaryIO, offset: int, layout: str) -> tuple[int, ...]:
    length = struct.calcsize(layout)
    _require_size(Path(file.name), offset + length)
    file.seek(offset)
    return struct.unpack(layout, file.read(length))


def _require_size(path: Path, needed: int) -> None:
    size = path.stat().st_size
    if size < needed:
        raise DataError(f"{path} is truncated: it has {size:,} bytes of at least {needed:,}. Fetch it again.")


def metres_per_unit(header: Any, name: str, unit_key: str = "dataset.unit") -> np.ndarray:
    """Gives the metres in a unit of x, y and z. With no stated unit, x and y are metres and z follows them."""
    records = [*header.vlrs, *(header.evlrs or [])]
    keys = {key.id: key.value_offset for r in records if isinstance(r, GeoKeyDirectoryVlr) for key in r.geo_keys}
    texts = [r.string for r in records if isinstance(r, WktCoordinateSystemVlr) and r.string.strip("'\" \0")]
    described = _parse(texts[0]) if texts else None
    if texts and described is None and not keys:
        raise DataError(
            f"{name} has a coordinate system that cannot be read, so its unit is unknown. "
            f"Set {unit_key} to one of: {', '.join(UNITS)}."
        )
    system = described or _parse(keys.get(_PROJECTED_SYSTEM))
    if system is not None:
        degrees, geocentric = system.is_geographic, system.is_geocentric
    else:
        degrees = keys.get(_MODEL_TYPE) == _GEOGRAPHIC or _looks_like_degrees(header)
        geocentric = keys.get(_MODEL_TYPE) == _GEOCENTRIC
    way_out = f"Reproject it to a projected system, as with `pdal translate`, or set {unit_key} if the header is wrong."
    if degrees:
        raise DataError(f"{name} has coordinates in degrees, and cells need one length unit on every axis. {way_out}")
    if geocentric:
        raise DataError(f"{name} has geocentric coordinates, whose z does not point up. {way_out}")

    # Surveys in feet often name the metric version of their projection, so a unit key outranks the system's code.
    horizontal = (
        _factor(described, vertical=False)
        or _UNIT_CODES.get(keys.get(_HORIZONTAL_UNIT, 0))
        or _factor(system, vertical=False)
        or 1.0
    )
    vertical = (
        _factor(described, vertical=True)
        or _UNIT_CODES.get(keys.get(_VERTICAL_UNIT, 0))
        or _factor(_parse(keys.get(_VERTICAL_SYSTEM)), vertical=True)
        or horizontal
    )
    return np.array([horizontal, horizontal, vertical])


def _parse(description: str | int | None) -> pyproj.CRS | None:
    """Parses a coordinate system from well-known text or an EPSG code.

    Gives None if there is none, or it is unknown.
    """
    try:
        if isinstance(description, str):
            return pyproj.CRS.from_wkt(description)
        return pyproj.CRS.from_epsg(description) if description else None
    except pyproj.exceptions.CRSError:
        return None


def _factor(system: pyproj.CRS | None, vertical: bool) -> float | None:
    axes = [] if system is None else system.axis_info
    return next((axis.unit_conversion_factor for axis in axes if (axis.direction == "up") == vertical), None)


def _looks_like_degrees(header: Any) -> bool:
    """Tells whether x and y look like longitudes and latitudes.

    They are then in range, finely quantised, and 20 times narrower than the cloud is tall.
    """
    extent = header.maxs - header.mins
    in_range = (np.abs([header.mins[:2], header.maxs[:2]]) <= (360, 90)).all()
    return bool(in_range and header.scales[:2].max() <= 1e-5 and 0 < 20 * extent[:2].max() < extent[2])
