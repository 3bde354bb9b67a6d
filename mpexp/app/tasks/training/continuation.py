"""Decides where a training starts: at the beginning, or from which of its folder's checkpoints. It changes nothing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mpexp.app.config.fingerprint import files_digest
from mpexp.app.config.request import Request
from mpexp.app.tasks.job import SETUP_FILES
from mpexp.app.tasks.training import changes
from mpexp.app.tasks.training.record import INCIDENTS, MODEL_FILES, RESULTS, Record
from mpexp.errors import CannotResumeError
from mpexp.formats.recipes import is_of_the_recipe
from mpexp.parts.digests import HIDDEN
from mpexp.sweeps.matching import Stored, differing_keys
from mpexp.training.checkpoints import CHECKPOINT_FILE, EARLIER_FILE, Checkpoint
from mpexp.watching.incident import SUSPECT, Incident

EVERYTHING = (*RESULTS, CHECKPOINT_FILE, EARLIER_FILE, INCIDENTS, *SETUP_FILES)


@dataclass(frozen=True)
class Beginning:
    reason: str | None = None
    """The reason why a training that was to be resumed starts from the beginning."""


@dataclass(frozen=True)
class Continuation:
    file: Path
    checkpoint: Checkpoint
    """The checkpoint to go on from, without its arrays."""
    record: Record | None
    """The record of the attempt before, if that came to an end."""
    changes: list[dict[str, Any]]
    """The changes that this command makes to the training."""

    @property
    def after_failure(self) -> bool:
        return self.record is not None and self.record.report.verdict == "fail"

    @property
    def is_edited(self) -> bool:
        return any(one["key"] == changes.FILES for one in self.changes)

    @property
    def changes_precision(self) -> bool:
        return any(changes.is_of_the_policy(one["key"]) for one in self.changes)

    @property
    def run_id(self) -> str | None:
        """Gives the MLflow run to go on in.

        A failure stays on record, and a run's params hold for all of its own steps.
        """
        return None if self.after_failure or self.changes_precision else self.checkpoint.owner["run_id"]

    def finished(self, epochs: int) -> Record | None:
        """Gives the stored result, if this command would only arrive at it again."""
        record, folder = self.record, self.file.parent
        if record is None or record.report.error or self.changes or not self.checkpoint.ends(epochs):
            return None
        return record if all((folder / name).exists() for name in (record.model, record.last_good) if name) else None

    def outdated(self) -> list[str]:
        """Gives the folder's files that are of steps after the checkpoint, or of an end that is no longer one."""
        folder, incident = self.file.parent, self.checkpoint.callbacks[0].get("_incident_name")
        names = [name for name in RESULTS if (folder / name).exists()]
        names += [f"{INCIDENTS}/{path.name}" for path in (folder / INCIDENTS).glob("step-*") if path.name != incident]
        if self.file.name != CHECKPOINT_FILE:
            names.append(CHECKPOINT_FILE)
        return [*names, *SETUP_FILES] if names or self.changes_precision else []

    def load(self) -> Checkpoint:
        checkpoint = Checkpoint.load(self.file)
        return self._from_version_1(checkpoint) if checkpoint.first_rates is None else checkpoint

    def _from_version_1(self, checkpoint: Checkpoint) -> Checkpoint:
        """Completes a checkpoint of version 1.

        That lacks the step that may have done harm, which its folder has, and the learning rate, which its logs have.
        """
        if self.record and self.record.incident:
            folder = self.file.parent / self.record.incident
            if folder.exists():
                incident = Incident.load(folder)
                if incident.reason == SUSPECT and incident.step < checkpoint.steps:
                    checkpoint.callbacks[0]["unsaved"] = incident.to_dict()
        first_logs = next(iter(checkpoint.epochs), checkpoint.callbacks[-1]["_rate"])
        if self.is_edited and "learning_rate" in first_logs:
            return replace(checkpoint, first_rates=[float(np.float32(first_logs["learning_rate"]))])
        return checkpoint


def holds_a_training(folder: Path) -> bool:
    """Tells whether the folder holds a training, which a command must not disturb unless it runs."""
    record = Record.read(folder)
    has_verdict = record is not None and not record.report.error
    return has_verdict or any((folder / name).exists() for name in (CHECKPOINT_FILE, EARLIER_FILE, *MODEL_FILES))


def find_start(request: Request, sweep_id: str | None, folder: Path) -> Beginning | Continuation:
    """A sweep's job goes on from its own checkpoint, also when a scheduler has queued it again."""
    if not (request.config.resume or sweep_id):
        return Beginning()
    files = [folder / name for name in (CHECKPOINT_FILE, EARLIER_FILE) if (folder / name).exists()]
    if not files:
        return Beginning(None if sweep_id else f"There is no checkpoint in {folder}.")
    try:
        latest = Checkpoint.load(files[0], arrays=False)
        if sweep_id and latest.owner["sweep_id"] != sweep_id:
            return Beginning()
        return _start_from(files, latest, request, is_swept=bool(sweep_id))
    except CannotResumeError as error:
        if sweep_id is None:
            raise
        return Beginning(error.reason)


def _start_from(files: list[Path], latest: Checkpoint, request: Request, is_swept: bool) -> Beginning | Continuation:
    record = Record.read(files[0].parent)
    start = Continuation(files[0], latest, record, _changes_since(latest, request))
    _require_allowed(start, request)
    if is_swept and record and not record.report.error and latest.owner["files"] != files_digest(request):
        return Beginning()  # Its sweep has said that finished jobs run again.
    if not (record and start.after_failure and record.good_steps is not None):
        return start
    too_late = [one for one in latest.owner.get("changes", ()) if one["step"] > record.good_steps]
    if not (start.changes or too_late):
        return start
    for file in files:
        checkpoint = Checkpoint.load(file, arrays=False)
        if checkpoint.finite and checkpoint.steps <= record.good_steps:
            return Continuation(file, checkpoint, record, _changes_since(checkpoint, request))
    return Beginning(f"No checkpoint in {files[0].parent} is known to precede the failure.")


def _changes_since(checkpoint: Checkpoint, request: Request) -> list[dict[str, Any]]:
    owner, now = checkpoint.owner, request.identity
    differing = differing_keys(Stored(owner["params"], owner.get("overridden")), Stored(now, request.overridden))
    keys = [key for key in differing if key not in changes.FREE_KEYS]
    found = [changes.change(checkpoint.steps, key, _shown(owner["params"], key), _shown(now, key)) for key in keys]
    for one in found:
        if "a hidden value" in (one["before"], one["after"]):  # Version 1 may hold it in the open.
            one |= {"before": "a hidden value", "after": "another"}
    if owner["files"] != files_digest(request) or changes.is_edited(owner.get("code", {})):
        found.append(changes.change(checkpoint.steps, changes.FILES))
    return found


def _shown(settings: dict[str, str], key: str) -> str:
    value = settings.get(key, "its default")
    return "a hidden value" if value.startswith(HIDDEN) else value


def _require_allowed(start: Continuation, request: Request) -> None:
    checkpoint, folder, epochs = start.checkpoint, start.file.parent, request.config.train.epochs
    policy = request.config.policy.policy()
    has_other_recipe = policy.recipe and any(is_of_the_recipe(one["key"]) for one in start.changes)
    is_wider = not has_other_recipe and changes.is_no_narrower(policy, checkpoint.owner["params"])
    may_change = is_wider or start.after_failure
    for one in start.changes:
        key = one["key"]
        if key != changes.FILES and not (may_change and changes.is_of_the_policy(key)):
            raise CannotResumeError(
                f"The checkpoint in {folder} is of a training with {key}={one['before']}, and this one has "
                f"{key}={one['after']}.",
                "Resume with the same settings, to which you may add pins or a wider policy, or choose another "
                "hydra.run.dir.",
            )
    if checkpoint.epoch >= epochs:
        raise CannotResumeError(
            f"The checkpoint in {folder} is of epoch {checkpoint.epoch + 1}.", "Raise train.epochs."
        )
    if start.changes_precision and start.record and start.record.report.passed and checkpoint.ends(epochs):
        way_out = "Choose another hydra.run.dir." if checkpoint.stopped else "Raise train.epochs to train on under it."
        raise CannotResumeError(f"The training in {folder} has ended, so no step would use the new precision.", way_out)
