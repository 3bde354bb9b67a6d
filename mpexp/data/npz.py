"""Reads .npz files, refusing from their headers what should not be loaded."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpexp.errors import DataError

MAX_BYTES = 8 * 2**30


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def numeric(self) -> bool:
        return self.dtype.kind in "biuf"


def read_headers(path: Path) -> dict[str, Header]:
    """Reads the header of every array, by its name."""
    with _archive(path) as archive:
        return {
            name.removesuffix(".npy"): _header(archive, name) for name in archive.namelist() if name.endswith(".npy")
        }


def read_arrays(path: Path, names: list[str], max_bytes: int = MAX_BYTES) -> list[np.ndarray]:
    with _archive(path) as archive:
        headers = {name: _header(archive, f"{name}.npy") for name in names}
        for name, header in headers.items():
            if header.dtype.hasobject:
                raise DataError(
                    f"{path} holds {name!r} as pickled objects, which could run code when loaded. "
                    "Save it as one numeric array, with rows of equal length."
                )
        size = sum(math.prod(header.shape) * header.dtype.itemsize for header in headers.values())
        if size > max_bytes:
            raise DataError(
                f"{path} unpacks to {size:,} bytes, over the limit of {max_bytes:,}. "
                "An audit needs only a sample: save fewer rows, or raise dataset.max_bytes."
            )
        arrays = [np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False) for name in names]
    # Arrays converted from FITS or IDX files are big-endian, and the frameworks take only the machine's own order.
    return [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]


def _header(archive: zipfile.ZipFile, name: str) -> Header:
    with archive.open(name) as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)
    return Header(shape, dtype)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise DataError(f"{path} is not a file. Set dataset.path to an .npz file; paths are relative to {Path.cwd()}.")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError) as error:
        raise DataError(
            f"{path} is truncated or not an .npz file ({error}). Write it with numpy.savez(path, x=x, y=y)."
        ) from None
