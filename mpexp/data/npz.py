"""Reads named arrays from an .npz file, refusing from the headers what should not be loaded."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mpexp.errors import DataError

MAX_BYTES = 8 * 2**30


def array_names(path: Path) -> list[str]:
    with _archive(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_arrays(path: Path, names: list[str], max_bytes: int = MAX_BYTES) -> list[np.ndarray]:
    with _archive(path) as archive:
        size = sum(_declared_bytes(path, archive, name) for name in names)
        if size > max_bytes:
            raise DataError(
                f"{path} unpacks to {size:,} bytes, over the limit of {max_bytes:,}. "
                "An audit needs only a sample: save fewer rows, or raise dataset.max_bytes."
            )
        arrays = [np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False) for name in names]
    # Arrays converted from FITS or IDX files are big-endian, and the frameworks take only the machine's own order.
    return [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]


def _declared_bytes(path: Path, archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(f"{name}.npy") as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)
    if dtype.hasobject:
        raise DataError(
            f"{path} holds {name!r} as pickled objects, which could run code when loaded. "
            "Save it as one numeric array, with rows of equal length."
        )
    return int(np.prod(shape, dtype=object)) * dtype.itemsize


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
