"""Checks that a LAS or LAZ file holds what its header promises.

laspy and lazrs trust those promises: a wrong count makes them loop or abort, and a cut-off record passes silently.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from mpexp.errors import DataError

RECORD_HEADER_BYTES, EXTENDED_RECORD_HEADER_BYTES = 54, 60


def require_records(path: Path) -> None:
    """Checks what parsing the header relies on."""
    with path.open("rb") as file:
        signature = file.read(4)
        if signature and not b"LASF".startswith(signature):
            raise DataError(f"{path} is not a LAS or LAZ file: it does not start with 'LASF'. Check dataset.path.")
        points_start, records = _read(file, 96, "<II")
    _require_size(path, points_start)
    if records * RECORD_HEADER_BYTES > points_start:
        raise DataError(f"{path} is damaged: its header cannot hold the {records:,} records it lists. Fetch it again.")


def require_body(path: Path, header: Any) -> None:
    """Checks the room for the points, and the extended records after them, which may hold the unit."""
    with path.open("rb") as file:
        if not header.are_points_compressed:
            _require_size(path, header.offset_to_point_data + header.point_count * header.point_format.size)
        # A writer that could not seek leaves no offset to the chunk table here.
        elif header.point_count and (table := _read(file, header.offset_to_point_data, "<q")[0]) > 0:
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
    if (size := path.stat().st_size) < needed:
        raise DataError(f"{path} is truncated: it has {size:,} bytes of at least {needed:,}. Fetch it again.")
