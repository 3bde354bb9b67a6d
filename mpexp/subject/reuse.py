"""What the jobs of a sweep share: a baseline as one .npz file, and compiled models."""

import uuid
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpexp.evidence import Run
from mpexp.parts.archives import load_archive, save_archive
from mpexp.settings import Execution, Policy

if TYPE_CHECKING:
    from mpexp.subject.runner import Runner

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
    save_archive(vars(run), path)


def load_run(path: Path) -> Run:
    values = load_archive(path)
    return Run(**values | {"weight_names": tuple(values["weight_names"]), "execution": Execution(values["execution"])})
