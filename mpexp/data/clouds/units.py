"""Reads the unit of a LAS file's coordinates from its header."""

from typing import Any

import numpy as np
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from mpexp.data.clouds.cloud import UNITS
from mpexp.errors import DataError

# GeoTIFF keys, whose values are EPSG codes.
_MODEL_TYPE, _PROJECTED_SYSTEM, _HORIZONTAL_UNIT, _VERTICAL_SYSTEM, _VERTICAL_UNIT = 1024, 3072, 3076, 4096, 4099
_GEOGRAPHIC, _GEOCENTRIC = 2, 3
_UNIT_CODES = {9001: UNITS["metre"], 9002: UNITS["foot"], 9003: UNITS["us_survey_foot"]}

_WAY_OUT = "Reproject it to a projected system, as with `pdal translate`, or set dataset.unit if the header is wrong."


def metres_per_unit(header: Any, name: str) -> np.ndarray:
    """Factors for x, y and z. With no stated unit, x and y are metres and z follows them."""
    records = [*header.vlrs, *(header.evlrs or [])]
    keys = {key.id: key.value_offset for r in records if isinstance(r, GeoKeyDirectoryVlr) for key in r.geo_keys}
    texts = [r.string for r in records if isinstance(r, WktCoordinateSystemVlr) and r.string.strip("'\" \0")]
    described = _parse(texts[0]) if texts else None
    if texts and described is None and not keys:
        raise DataError(
            f"{name} has a coordinate system that cannot be read, so its unit is unknown. "
            f"Set dataset.unit to one of: {', '.join(UNITS)}."
        )
    system = described or _parse(keys.get(_PROJECTED_SYSTEM))
    if system is not None:
        degrees, geocentric = system.is_geographic, system.is_geocentric
    else:
        degrees = keys.get(_MODEL_TYPE) == _GEOGRAPHIC or _looks_like_degrees(header)
        geocentric = keys.get(_MODEL_TYPE) == _GEOCENTRIC
    if degrees:
        raise DataError(f"{name} has coordinates in degrees, and cells need one length unit on every axis. {_WAY_OUT}")
    if geocentric:
        raise DataError(f"{name} has geocentric coordinates, whose z does not point up. {_WAY_OUT}")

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
    """A system from well-known text or an EPSG code. None if there is none, or it is unknown."""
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
    """Longitudes and latitudes: in range, finely quantised, and 20 times narrower than the cloud is tall."""
    extent = header.maxs - header.mins
    in_range = (np.abs([header.mins[:2], header.maxs[:2]]) <= (360, 90)).all()
    return bool(in_range and header.scales[:2].max() <= 1e-5 and 0 < 20 * extent[:2].max() < extent[2])
