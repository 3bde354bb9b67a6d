"""The file from which a training goes on. Reading it needs no framework."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from mpexp.errors import MpexpError
from mpexp.evidence import State
from mpexp.parts.archives import load_archive, save_archive

CHECKPOINT_FILE = "checkpoint.npz"
VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    owner: dict[str, Any]
    """Whatever tells the caller that it is of the same training."""
    epoch: int
    batch: int | None
    """It was taken after this batch of `epoch`, or with None after the epoch's validation. Both count from 0."""
    stopped: bool
    """Whether a callback had ended the training."""
    variables: State
    """Of the model, its optimizers, metrics and random streams."""
    callbacks: list[dict[str, Any]]
    """The numbers and arrays that each keeps."""

    def save(self, path: Path) -> None:
        save_archive({"schema_version": VERSION, **vars(self)}, path)

    @staticmethod
    def load(path: Path, *, arrays: bool = True) -> "Checkpoint":
        try:
            content = load_archive(path, arrays=arrays)
            if (version := content.pop("schema_version")) != VERSION:
                raise ValueError(f"its schema_version is {version}, not {VERSION}")
            return Checkpoint(**content)
        except (ValueError, KeyError, EOFError, BadZipFile) as error:
            raise MpexpError(f"{path} cannot be read ({error}). Leave out resume=true to start again.") from None
