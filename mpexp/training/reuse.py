"""What the jobs of a sweep share: a baseline as one .npz file, and compiled models."""

import json
import uuid
from collections.abc import Callable
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpexp.evidence import Run
from mpexp.settings import Execution, Policy

if TYPE_CHECKING:
    from mpexp.training.runner import Runner

Reuse = Callable[[str], dict[Policy, "Runner"]]
"""From a model's description to the runners that were compiled for it, which the caller may add to."""


class CompiledModels:
    """The latest configuration's models, so that its seeds compile once. They last as long as this does."""

    def __init__(self) -> None:
        self._id, self._key = uuid.uuid4().hex, ("", "")
        self._runners: dict[Policy, Runner] = {}

    def runners(self, configuration: str, description: str) -> dict[Policy, "Runner"]:
        """`configuration` must identify everything but the seed and the policy."""
        if self._key != (configuration, description):
            self._key, self._runners = (configuration, description), {}
        return self._runners

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled models cannot travel. All the jobs that a launcher sends to one worker share the worker's own."""
        return _of_this_worker, (self._id,)


@lru_cache(maxsize=1)
def _of_this_worker(owner: str) -> CompiledModels:
    return CompiledModels()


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
    return Run(**values | {"weight_names": tuple(values["weight_names"]), "execution": Execution(values["execution"])})
