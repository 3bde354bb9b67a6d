"""Finds the LAS and LAZ files that a path stands for."""

import glob
from pathlib import Path

from mpexp.errors import DataError

SUFFIXES = (".las", ".laz")


def find_files(path: str | Path) -> list[Path]:
    """Finds a file, or the LAS and LAZ files that a folder holds or a glob matches, sorted by name."""
    if not str(path):
        raise DataError("dataset.path is empty. Give a LAS or LAZ file, a folder of them or a glob.")
    given = Path(path).expanduser()
    try:
        if given.is_file():
            return [given]
        matches = given.iterdir() if given.is_dir() else map(Path, glob.glob(str(given), recursive=True))  # noqa: PTH207
        # Names that start with a dot are not tiles: macOS leaves a `._name.laz` beside each file it copies.
        files = [f for f in matches if f.suffix.lower() in SUFFIXES and not f.name.startswith(".") and not f.is_dir()]
    except OSError as error:
        raise DataError(f"{given} cannot be read: {error.strerror}. Check dataset.path and its permissions.") from None
    if not files:
        problem = "holds no .las or .laz file" if given.is_dir() else "does not exist and matches no .las or .laz file"
        raise DataError(f"{given} {problem}. Set dataset.path to a file, a folder of them or a glob.")
    return sorted(files, key=lambda file: (file.name, file))
