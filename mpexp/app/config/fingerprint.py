"""Digests that tell whether two jobs read the same model and data."""

import glob
import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from mpexp.app.config.request import Request
from mpexp.app.config.schema.rules import module_file

DATA_SUFFIXES = (".las", ".laz", ".npz", ".bmp", ".gif", ".jpeg", ".jpg", ".png")
LARGEST_READ = 2**28
"""A larger file is known by its size and time of change instead of its content."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def files_digest(request: Request) -> str:
    """Gives a digest of the files that the model and dataset options name.

    What those files import or open is out of sight.
    """
    files = []
    for group in ("model", "dataset"):
        options = request.resolved[group]
        path = options.get("path")
        if isinstance(path, str):
            files += _data_files(path)
        for key in ("source", "module", "_target_"):
            source = options.get(key)
            if isinstance(source, str) and not source.startswith("mpexp."):
                files += _source_files(source.rpartition(".")[0] if key == "_target_" else source)
    return digest(*(file_digest(file.absolute()) for file in files if file.is_file()))[:12]


def file_digest(file: Path) -> str:
    # Python imports a module once, so a process goes on running the version of the code that it first saw.
    return (
        _content(file, 0, 0) if file.suffix == ".py" else _content(file, file.stat().st_size, file.stat().st_mtime_ns)
    )


def _data_files(path: str) -> list[Path]:
    place = Path(path).expanduser()
    if place.is_dir():
        return sorted(file for file in place.rglob("*") if file.suffix.lower() in DATA_SUFFIXES)
    return [place] if place.exists() else sorted(map(Path, glob.glob(str(place), recursive=True)))  # noqa: PTH207


def _source_files(source: str) -> list[Path]:
    if source.lower().endswith(".keras"):
        return [Path(source).expanduser()]
    file = module_file(source.rpartition(":")[0] or source)
    return [file] if file else []


@lru_cache(maxsize=4096)
def _content(file: Path, size: int, changed: int) -> str:
    if size > LARGEST_READ:
        return f"{size} bytes at {changed}"
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
