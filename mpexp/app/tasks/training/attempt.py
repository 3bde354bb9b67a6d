"""One attempt at a training, from wherever it starts to its verdict and its model."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mpexp.app.tasks import data, scripts
from mpexp.app.tasks.job import Job
from mpexp.app.tasks.origin import CONFIG_FILE
from mpexp.app.tasks.parts import Parts
from mpexp.app.tasks.training import changes, verdict
from mpexp.app.tasks.training.continuation import EVERYTHING, Continuation
from mpexp.app.tasks.training.log import TrainingLog
from mpexp.app.tasks.training.record import LAST_GOOD, MODEL, RECORD_FILE, Record
from mpexp.app.tasks.training.verdict import Verdict
from mpexp.auditing.trained import TrainedScan
from mpexp.data.dataset import Dataset
from mpexp.data.splits import is_stream
from mpexp.errors import CannotResumeError, DataError
from mpexp.report import Finding, Report
from mpexp.reports import messages
from mpexp.tracking import history
from mpexp.training import fitting, saving
from mpexp.training.checkpointing import CheckpointOptions
from mpexp.training.checkpoints import CHECKPOINT_FILE, EARLIER_FILE, Checkpoint
from mpexp.training.fitting import Fitted, Fitting
from mpexp.training.resuming import Resumption
from mpexp.training.training_state import TrainingState

FINITE = Finding("finite_loss", "pass", "Every loss and every weight is finite.")


class Attempt:
    """`start` is None for one that starts at the beginning. It leaves its `Record` in `job.training`."""

    def __init__(self, job: Job, start: Continuation | None) -> None:
        self._job, self._start = job, start
        self._config, self._policy = job.request.config, job.request.config.policy.policy()
        self._changes = [*start.checkpoint.owner.get("changes", ()), *start.changes] if start else []

    def run(self) -> Report:
        job, config = self._job, self._config
        with fitting.isolated(job.device), ExitStack() as distribution:
            dataset = data.load_dataset(job)
            self._fitting, self._parts = Fitting(dataset, config.training(), config.train.shuffle), Parts(job, dataset)
            self._prints = self._checked_data(dataset)
            finished = self._finished()
            if finished:
                return finished
            job.begin("building", None)
            if job.script:
                scripts.announce_training(job.script, self._policy)
            self._parts.steps = self._fitting.steps
            if config.train.distribute:
                self._distribute(distribution)
            model = self._fitting.build(self._parts.model, self._policy)
            state, fitted = self._fit(model)
            job.save_dtypes(saving.dtypes_of(model))
            file = None if fitted.failure else self._save(model, MODEL)
        judged = self._judge(model, state, fitted)
        if judged.report.passed and file is None:
            raise job.files.refused.pop(f"the {MODEL} file")
        if judged.report.passed:
            (job.folder / EARLIER_FILE).unlink(missing_ok=True)
            self._record(judged, file, None)
        elif judged.good_steps == state.watcher.steps:
            self._record(judged, file, file or self._save_last_good(model, saving.weights_of(model)))
        else:
            self._record(judged, file, self._save_last_good(model, self._weights_before_the_harm(judged)))
        return judged.report

    def _checked_data(self, dataset: Dataset) -> dict[str, str]:
        """Returns its fingerprints."""
        train, validation = self._fitting.train, self._fitting.validation
        prints = data.fingerprints(dataset, [train.first], [validation.first] if validation else [])
        # The first batch of a stream may differ by its order or its augmentation alone.
        is_certain = not (is_stream(dataset.train) or is_stream(dataset.validation))
        if self._start and self._start.checkpoint.owner["data"] != prints:
            reason = f"The data differs from that of the checkpoint in {self._job.folder}."
            if is_certain:
                raise CannotResumeError(reason, data.SEED_IT)
            messages.warn(f"{reason} {data.SEED_IT}")
        complaint = data.unlike_others(self._job, prints)
        if complaint:
            if is_certain:
                raise DataError(complaint)
            messages.warn(complaint)
        return prints

    def _finished(self) -> Report | None:
        """Gives the stored verdict, if nothing is left to do."""
        job, record = self._job, self._start and self._start.finished(self._config.train.epochs)
        if not (record and record.report.run_id and history.has_finished(job.launch.store, record.report.run_id)):
            return None
        messages.say(f"{job.name}: the training has ended already, and this is its result")
        job.training["record"] = record
        # An earlier release's record lacks the pins. They are this command's, or the training would have gone on.
        return record.report.under(self._policy)

    def _distribute(self, distribution: ExitStack) -> None:
        devices = distribution.enter_context(self._fitting.on_every_device(self._job.device))
        self._job.run.set_tags({"devices": str(devices)})
        if devices == 1:
            messages.warn_once("train.distribute has no effect: there is only one device.")

    def _fit(self, model: keras.Model) -> tuple[TrainingState, Fitted]:
        job, log = self._job, TrainingLog(self._job, self._fitting.steps)
        state = self._fitting.state(model, *self._parts.monitor_and_callbacks(), log)
        options = CheckpointOptions(job.folder, self._owner, self._config.checkpoint.seconds, job.stop_if_interrupted)
        resumption = self._resumption(self._start, state, log) if self._start else None
        if not (resumption or job.is_recording):
            job.start_recording(EVERYTHING)
        job.begin("training", self._fitting.steps)
        with job.deferring_interrupts():
            fitted = self._fitting.fit(model, state, options, resumption)
        job.run.log_metrics(fitted.metrics)
        self._parts.warn_of_unlogged_metrics(fitted.metrics)
        job.training["drawn"] = log.drawn
        job.training["record"] = Record(self._report(fitted), fitted.epochs, changes=tuple(self._changes))
        return state, fitted

    def _resumption(self, start: Continuation, state: TrainingState, log: TrainingLog) -> Resumption:
        checkpoint = start.load()
        for before, after in state.edited_rates(checkpoint).values():
            rates = (float(f"{rate:.7g}") for rate in (before, after))
            self._changes.append(changes.change(checkpoint.steps, "optimizer.learning_rate", *rates))

        def accept() -> None:
            self._go_on_in_the_folder(start)
            log.restore(checkpoint)

        is_repair = start.after_failure and bool(start.changes)  # The failure may have brought the loss scale down.
        changed = start.run_id is None or self._changes != checkpoint.owner.get("changes", [])
        same_precision = not (start.changes_precision or is_repair)
        return Resumption(checkpoint, accept, self._config.checkpoint.exact, same_precision, changed)

    def _go_on_in_the_folder(self, start: Continuation) -> None:
        job, checkpoint = self._job, start.checkpoint
        aside = job.start_recording(start.outdated(), start.run_id)
        if start.run_id is None:
            job.run.set_tags({"resumed_from": checkpoint.owner["run_id"]})
        elif aside:  # The run is about to get new files of these names.
            for file in (aside / name for name in (RECORD_FILE, history.OUTCOME_FILE, CONFIG_FILE)):
                if file.exists():
                    job.run.attach(file, aside.name)
        place = "after" if checkpoint.batch is None else f"after batch {checkpoint.batch + 1:,} of"
        messages.say(f"{job.name}: resuming {place} epoch {checkpoint.epoch + 1}")
        for one in self._changes[len(checkpoint.owner.get("changes", ())) :]:
            if one["key"] == changes.FILES:
                messages.warn("The files of the model or the dataset have changed since the checkpoint.")
            else:
                messages.say(f"The training goes on with {changes.described(one)}.")
        job.run.set_tags({"changes": "; ".join(map(changes.described, self._changes)) or None})
        # Such a training is no sample of the settings that it ends with.
        keys = sorted({one["key"] for one in self._changes} - {changes.FILES})
        if keys:
            job.conditions["changed"] = ",".join(keys)

    def _owner(self) -> dict[str, Any]:
        """Gives what a checkpoint says of its training."""
        job = self._job
        return {
            "params": job.request.identity,
            "overridden": job.request.overridden,
            "sweep_id": job.launch.sweep_id,
            "run_id": job.run.id,
            "data": self._prints,
            "changes": self._changes,
            **self._sources,
        }

    @cached_property
    def _sources(self) -> dict[str, Any]:
        return {"files": self._job.conditions["files"], "code": changes.imported_code()}

    def _report(self, fitted: Fitted) -> Report:
        return Report(
            verdict="fail" if fitted.failure else "pass",
            policy=self._policy.name,
            seed=self._config.seed,
            device=self._job.device.name,
            backend=self._config.backend,
            execution=fitted.execution,
            metrics={"candidate": fitted.metrics},
            findings=(fitted.failure or FINITE,),
        ).under(self._policy)

    def _judge(self, model: keras.Model, state: TrainingState, fitted: Fitted) -> Verdict:
        job, build = self._job, self._parts.model
        judged = Verdict(self._report(fitted), fitted.good_steps, fitted.has_sound_weights)
        judged = verdict.with_diagnosis(job, judged, state.monitor, build)
        if judged.has_sound_weights and self._config.monitor.scan and self._policy.name != "float32":
            scan = TrainedScan(build, model, self._policy, self._fitting, self._config.training(), job.device)
            judged = verdict.with_scan(job, judged, scan)
        return verdict.with_advice(judged)

    def _save(self, model: keras.Model, stem: str, with_optimizer: bool = True) -> Path | None:
        """Saves the model and gives its file. Gives None if the disk refused it, since that must not hide a failure."""
        self._job.begin("saving", None)
        try:
            batch = self._fitting.train.first
            file, caution = saving.save_model(model, self._policy, self._job.folder / stem, batch, with_optimizer)
        except OSError as error:
            self._job.files.refused[f"the {stem} file"] = error
            return None
        if caution:
            messages.warn(caution)
        return file

    def _save_last_good(self, model: keras.Model, weights: dict[str, Any] | None) -> Path | None:
        if weights is None:
            return None
        with fitting.isolated(self._job.device):
            saving.set_weights(model, weights)
            return self._save(model, LAST_GOOD, with_optimizer=False)

    def _weights_before_the_harm(self, judged: Verdict) -> dict[str, Any] | None:
        """Gives the weights that the incident started from, or else those of the last checkpoint before it."""
        if judged.good_steps == 0:
            return None
        if judged.incident and _is_finite(judged.incident.variables):
            return judged.incident.variables
        for file in (self._job.folder / name for name in (CHECKPOINT_FILE, EARLIER_FILE)):
            checkpoint = Checkpoint.load(file) if file.exists() else None
            if checkpoint and checkpoint.finite and checkpoint.steps <= judged.good_steps:
                return checkpoint.variables
        return None

    def _record(self, judged: Verdict, model: Path | None, last_good: Path | None) -> None:
        job, folder = self._job, judged.incident_folder
        job.run.set_tags({"incident": str(folder) if folder else None})
        job.training["record"] = replace(
            job.training["record"],
            model=model and model.name,
            incident=folder and os.path.relpath(folder, job.folder),
            good_steps=None if judged.report.passed else judged.good_steps,
            last_good=last_good and last_good.name,
        )


def _is_finite(values: dict[str, Any]) -> bool:
    """Tells whether every value is present and free of NaN. A constant may be infinite on purpose, as in a mask."""
    return all(value is not None and not np.isnan(np.asarray(value, np.float32)).any() for value in values.values())
