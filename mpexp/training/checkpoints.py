"""The file from which a training goes on. Reading it needs no framework."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from mpexp.errors import CannotResumeError
from mpexp.evidence import State
from mpexp.parts.archives import load_archive, save_archive

CHECKPOINT_FILE = "checkpoint.npz"
EARLIER_FILE = "checkpoint.earlier.npz"
"""The last checkpoint before a step that may have done harm."""
VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    """The fields that have a default are those that version 1 lacks."""

    owner: dict[str, Any]
    """The values by which the caller tells that the checkpoint is of the same training."""
    epoch: int
    batch: int | None
    """The batch of `epoch` after which it was taken, or None if after the epoch's validation. Both count from 0."""
    stopped: bool
    """Whether a callback had ended the training."""
    variables: State
    """The variables of the model, its optimizers, metrics and random streams."""
    callbacks: list[dict[str, Any]]
    """The numbers and arrays that each keeps: the monitor, then the user's, then the watcher."""
    logs: dict[str, Any] | None = None
    """What the latest step returned."""
    finite: bool = True
    """Whether the model's state is free of NaN."""
    first_rates: list[float | None] | None = None
    """The learning rate with which the builder made each optimizer. None for a schedule."""
    first_numbers: list[dict[str, Any]] | None = None
    """The numbers with which each of the user's callbacks was made."""
    files: list[dict[str, Any]] | None = None
    """The content of the files that each of the user's callbacks has open."""
    generators: dict[str, Any] | None = None
    """The states of Python's and NumPy's global generators."""
    observer: dict[str, Any] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """Tells how many steps were taken."""
        return int(self.callbacks[-1]["steps"])

    @property
    def epochs(self) -> list[dict[str, float]]:
        """Gives the logs of the epochs that had ended."""
        return self.callbacks[-1]["epochs"]

    def ends(self, epochs: int) -> bool:
        """Tells whether a training of so many epochs has no step left."""
        return self.stopped or (self.batch is None and self.epoch == epochs - 1)

    def save(self, path: Path) -> None:
        save_archive({"schema_version": VERSION, **vars(self)}, path)

    @staticmethod
    def load(path: Path, *, arrays: bool = True) -> "Checkpoint":
        try:
            content = load_archive(path, arrays=arrays)
            version = content.pop("schema_version")
            if version > VERSION:
                raise CannotResumeError(f"{path} has schema_version {version}.", "Upgrade mpexp to resume from it.")
            return Checkpoint(**content)
        except (ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
            way_out = "Leave out resume=true to start again."
            raise CannotResumeError(f"{path} cannot be read ({error}).", way_out) from None
