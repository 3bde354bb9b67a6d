"""The step at which a run went wrong, as a folder that holds no code."""

import itertools
import json
import re
import tempfile
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from mpexp.errors import MpexpError
from mpexp.parts.archives import load_archive, save_archive
from mpexp.report import plain
from mpexp.settings import Policy

SCHEMA_VERSION = 2
"""Version 1 has no recipe in its policy."""
SUMMARY, ARRAYS = "incident.json", "arrays.npz"
FOLDER_NAME = re.compile(r"step-(\d+)(-\d+)?")
IN_ARRAYS = ("batch", "variables", "optimizers", "unseeded")
NON_FINITE_LOSS, NON_FINITE_GRADIENT, COLLAPSE = "non-finite loss", "non-finite gradient", "collapsed loss scale"
OVERFLOW = "silent overflow"
"""The reason given when a layer that was warned of overflows, while the loss is still finite."""
SUSPECT = "non-finite value"
"""The reason given for any other non-finite value inside a layer.

Only a replay tells whether it is a mask, harmless or a fault.
"""


@dataclass(frozen=True)
class Incident:
    step: int
    """The step's number, counted from 0 at the start of `fit`."""
    reason: str
    policy: Policy
    execution: str
    loss_scale: float
    planned_steps: int | None
    """The number of steps of the whole `fit`, which a schedule may depend on."""
    versions: dict[str, str]
    layers: list[str]
    overflowed: dict[str, str] | None
    """`where` and `what`, of the first value that was seen not to be finite."""
    history: list[dict[str, float]]
    """The logs of the latest steps."""
    batch: Any
    """The batch as the step got it, with lists in the place of tuples."""
    bare: bool
    """Whether the step got `x` itself, and not `(x,)`."""
    variables: dict[str, np.ndarray | None]
    """The weights and seeds before the step, in the model's order. None for one that the step created and spoilt."""
    optimizers: list[list[np.ndarray | None]]
    """The variables of each, without those of a loss scaler around it."""
    unseeded: np.ndarray | None
    """The state of Keras's global random stream."""

    def to_dict(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)} | {"policy": self.policy.to_dict()}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Incident":
        values = {one.name: content[one.name] for one in fields(cls)}
        values["policy"] = Policy.from_dict(content["policy"])
        return cls(**values)

    def save(self, parent: Path) -> Path:
        """The folder appears whole or not at all, and never in the place of another."""
        content = self.to_dict()
        arrays = {name: content.pop(name) for name in IN_ARRAYS}
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as scratch:
            partial = Path(scratch, "incident")
            partial.mkdir()
            (partial / SUMMARY).write_text(json.dumps(plain({"schema_version": SCHEMA_VERSION, **content}), indent=1))
            save_archive(arrays, partial / ARRAYS)
            names = (f"step-{self.step}-{count}" if count > 1 else f"step-{self.step}" for count in itertools.count(1))
            return partial.rename(next(parent / name for name in names if not (parent / name).exists()))

    @classmethod
    def load(cls, folder: Path) -> "Incident":
        if not (folder / SUMMARY).is_file():
            inside = ", ".join(sorted(str(file.parent) for file in folder.glob(f"*/{SUMMARY}")))
            way_out = f"Name one of: {inside}." if inside else "Give the folder that monitor.incident names."
            raise MpexpError(f"{folder} is no incident, since it has no {SUMMARY}. {way_out}")
        try:
            content = json.loads((folder / SUMMARY).read_bytes())
            version = content["schema_version"]
            if version > SCHEMA_VERSION:
                raise MpexpError(f"The incident {folder} has schema_version {version}. Upgrade mpexp to read it.")
            return cls.from_dict(content | load_archive(folder / ARRAYS))
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise MpexpError(f"The incident {folder} is damaged ({error}). Copy the whole folder again.") from None
