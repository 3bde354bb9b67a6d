"""Nested plain values and arrays as one .npz file, which holds no code."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

ARRAY = "/array"


def save_archive(content: Any, path: Path) -> None:
    """The file is either whole or as it was, however the process ends."""
    arrays: dict[str, Any] = {}

    def stash(array: np.ndarray) -> dict[str, str]:
        key = f"array_{len(arrays)}"
        # The format has no bfloat16, and float32 holds all its values.
        arrays[key] = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        return {ARRAY: key}

    manifest, partial = json.dumps(content, default=stash), path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            np.savez(file, manifest=manifest, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_archive(path: Path, *, arrays: bool = True) -> Any:
    with np.load(path) as archive:

        def fetch(item: dict[str, Any]) -> Any:
            return archive[item[ARRAY]][()] if arrays and ARRAY in item else item

        return json.loads(archive["manifest"].item(), object_hook=fetch)
