"""What an audit or a scan leaves for the user to use: a patch, and a model."""

from dataclasses import replace

from mpexp.app.config.request import Request
from mpexp.app.tasks.folder import set_aside
from mpexp.app.tasks.job import PATCH_FILE, Job
from mpexp.app.tasks.parts import CUSTOM
from mpexp.app.tasks.results import write
from mpexp.parts.edits import Patch
from mpexp.parts.sources import is_preset, load_function
from mpexp.pins import FEW
from mpexp.report import Report
from mpexp.reports import messages, wording
from mpexp.script.programs import FunctionProgram
from mpexp.settings import Policy
from mpexp.subject.keras_subject import KerasSubject
from mpexp.training import saving

MODEL_FILES = ("model.keras", "model.weights.h5")


def function_program(request: Request) -> FunctionProgram | None:
    options = request.resolved["model"]
    source = str(options.get("source"))
    is_function = options["_target_"] == CUSTOM and not source.lower().endswith(".keras") and not is_preset(source)
    return FunctionProgram.of(load_function(source)) if is_function and request.config.repair else None


def deliver(job: Job, trainer: KerasSubject, report: Report) -> Report:
    """Neither file goes to MLflow: one quotes the user's code, and the other may be large."""
    safe = report.safe
    if safe is None or report.verdict == "error":
        return report
    if not trainer.trains:
        _save_model(job, trainer, safe.policy)
    command = _save_patch(job, safe.patch) if safe.patch else None
    if command:
        purpose = "apply the repair" if report.repair else f"switch {safe.policy.name} on"
        job.closing_lines.append(f"To {purpose}: {command}")
    return replace(report, safe=None)


def _save_patch(job: Job, patch: Patch) -> str | None:
    """Gives the command that applies it."""
    file = job.folder.absolute() / PATCH_FILE
    try:
        write(file, patch.diff())
    except OSError as error:
        job.files.refused[PATCH_FILE] = error
        return None
    job.patch = {"file": str(file), "folder": str(patch.folder())}
    return wording.apply_command(**job.patch)


def _save_model(job: Job, trainer: KerasSubject, policy: Policy) -> None:
    job.begin("saving", None)
    try:
        with trainer.isolated():
            model = trainer.for_serving(policy)
            set_aside(job.folder, MODEL_FILES)  # Only now, since one of them may be the source.
            file, caution = saving.save_model(model, policy, job.folder / "model", trainer.feed.given[0], False)
    except OSError as error:
        job.files.refused[MODEL_FILES[0]] = error
        return
    if caution:
        messages.warn(caution)
    count = len(policy.keep_float32) + len(policy.keep_bfloat16)
    pins = wording.pins_text(policy.name, policy.keep_float32, policy.keep_bfloat16)
    pinned = wording.with_pins(policy.name, pins if count <= FEW else f"{count} pins")
    if policy.precision.is_for_serving:
        pinned = f"{pinned} ({wording.metric_text('weight_bytes', file.stat().st_size)})"
    told = f"The model without the emulation of {policy.name}" if policy.recipe else f"The model under {pinned}"
    job.closing_lines.append(f"{told}: {wording.nearby(str(file))}")
