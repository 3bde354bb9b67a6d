"""A `Run` as one .npz file, so that the jobs of a sweep can share a baseline."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from mpexp.evidence import Run


def save_run(run: Run, path: Path) -> None:
    arrays: dict[str, Any] = {}

    def stash(array: np.ndarray) -> dict[str, str]:
        key = f"array_{len(arrays)}"
        arrays[key] = array
        return {"/array": key}

    manifest = json.dumps({field.name: getattr(run, field.name) for field in fields(run)}, default=stash)
    with Path(path).open("wb") as file:
        np.savez(file, manifest=manifest, **arrays)


def load_run(path: Path) -> Run:
    with np.load(path) as archive:
        values = json.loads(
            archive["manifest"].item(), object_hook=lambda d: archive[d["/array"]] if "/array" in d else d
        )
    return Run(**{**values, "weight_names": tuple(values["weight_names"])})
