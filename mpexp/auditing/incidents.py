"""Diagnoses an incident: an audit that starts where the run stood, and trains on the batch that it failed on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.auditing.procedure import run_audit
from mpexp.backend import Device
from mpexp.backend.gradients import optimizers_of, slots_of
from mpexp.checks.check import select
from mpexp.checks.stage_words import OF_THE_OUTPUT, describe, roundoffs_of
from mpexp.data.dataset import Dataset, check_finite
from mpexp.engine.limits import HARM, StageLimits
from mpexp.engine.observing import OF_AN_INCIDENT
from mpexp.engine.progress import Progress, Silent
from mpexp.errors import DataError, ModelError
from mpexp.evidence import Evidence, Run, State
from mpexp.formats.floats import HALF
from mpexp.keras_support.building import Builder
from mpexp.keras_support.quantization import without_scales
from mpexp.observations import Weights
from mpexp.report import INCIDENT, Culprit, Finding, Repair, Report
from mpexp.settings import Execution, Policy, Training
from mpexp.subject.keras_subject import KerasSubject
from mpexp.subject.runner import UNSEEDED, Habits, Runner
from mpexp.training.batches import Batch, Epoch, by_name, to_arrays
from mpexp.training.feed import Feed
from mpexp.training.states import state_of
from mpexp.watching.incident import Incident

STEPS = 16
"""On the one batch: enough for a loss scale of 2**15 to come down to 1, should a pin need that."""
CHECKS = ("dtypes", "layer_error", "finite_loss", "skipped_steps", "gradient_scale", "step_scaling", "step_error")
"""Those that mean something without a fresh start or a whole epoch."""
NOT_THE_CAUSE = "so the precision is not the cause"
SAME_MODEL = "Give the builder that the run used, with the same arguments and optimizer."


def diagnose_incident(
    build: Builder,
    incident: Incident,
    device: Device,
    repair: bool,
    progress: Progress,
    search_seconds: float | None = None,
) -> Report:
    """Never a pass: the run did fail."""
    policy, event = incident.policy, f"The run had a {incident.reason} at step {incident.step:,}"
    unexplained = Report("error", policy.name, 0, device.name, keras.backend.backend())
    unexplained = unexplained.under(policy)
    if policy.name == "float32":
        return replace(unexplained, error=f"{event}. It was in float32, {NOT_THE_CAUSE}.")
    batch = to_arrays((incident.batch,) if incident.bare else incident.batch)
    try:
        for name, array in by_name(batch).items():
            check_finite(name, array)
        trainer = IncidentTrainer(build, incident, batch, device)
        report = run_audit(
            trainer,
            policy,
            select([*CHECKS, error_with_harm]),
            repair,
            progress,
            observers=OF_AN_INCIDENT,
            search_seconds=search_seconds,
        )
    except DataError as error:
        return replace(unexplained, error=f"{event}. Its batch fails in float32 too, {NOT_THE_CAUSE}. {error}")
    if report.evidence is None:
        advice = "Lower the learning rate, or check the data and the loss."
        return replace(report, error=f"{event}. From there float32 fails too, {NOT_THE_CAUSE}. {advice}")
    report = replace(report, coverage=None, cost=None)  # Of one batch, it would say nothing.
    replayed = f"The steps here count from it, and all {STEPS} train on its batch."
    if report.verdict == "fail":
        return replace(report, findings=(Finding(INCIDENT, "fail", f"{event}. {replayed}"), *report.findings))
    unseen = f"{event}, but its replay shows no harm. That may depend on the device, the backend or a random draw."
    if incident.overflowed is None:
        advice = f"Diagnose it with {' and '.join(map(' '.join, incident.versions.items()))}, on the run's device."
        return replace(report, verdict="error", error=f"{unseen} {advice}")
    where = trainer.path_of(incident.overflowed["where"])
    message = f"In the run, {incident.overflowed['what']} was the first value not to be finite."
    findings = Finding(INCIDENT, "fail", unseen, where=where), *report.findings
    culprits = (Culprit(where, "overflow", message, created_at=trainer.outline.created.get(where)),)
    pin = Repair((), False, advice=(f'Build {where} with dtype="float32", or pin it with keep_float32.',))
    report = replace(report, verdict="fail", error=None, findings=findings, culprits=culprits)
    return replace(report, repair=pin) if repair else report


def error_with_harm(evidence: Evidence) -> list[Finding]:
    """Late in a run float32's gradient is near zero, so weighing an error by it can hide one that the loss shows."""
    suspects, run = StageLimits().suspects(evidence), evidence.candidate
    outputs = [one for one in suspects if one.is_own and one.observation.quantity in OF_THE_OUTPUT]
    large = [one for one in outputs if one.observation.error > one.limit.fail]
    if run is None or not large or any(one.fails for one in suspects):
        return []
    exact, loss = float(evidence.baseline.losses.mean()), float(run.losses.mean())
    if loss - exact <= evidence.loss_margin * abs(exact):
        return []
    message = f"{describe(large[0], evidence)} The loss is {loss:.4g}, against {exact:.4g} in float32."
    return [
        Finding("layer_error", "fail", message, roundoffs_of(large[0], evidence), HARM, large[0].observation.place.path)
    ]


class RecordedFeed(Feed):
    """A batch as the step got it, so it must not pass through the model's own `fit` again."""

    def __init__(self, batch: Batch, bare: bool, training: Training) -> None:
        self._epoch = Epoch([batch], bare)
        super().__init__(Dataset(batch), training)
        self.prepared = True

    def prepare(self, model: keras.Model) -> None:
        pass

    def fit(self, model: keras.Model, data: Any, **options: Any) -> None:
        keras.Model.fit(model, data, **options)

    def _read(self, data: Any, steps: int | None, key: str) -> Epoch:
        return self._epoch


class IncidentTrainer(KerasSubject):
    """Variables and layers are matched by their order, since Keras numbers unnamed layers anew in each process."""

    start_name = Weights.INCIDENT

    def __init__(self, build: Builder, incident: Incident, batch: Batch, device: Device) -> None:
        mode = Execution(incident.execution)
        training = Training(epochs=STEPS, execution=mode if mode in backend.active().executions else Execution.AUTO)
        feed = RecordedFeed(batch, incident.bare, training)
        super().__init__(build, Dataset(batch), training, device, feed=feed)
        self._incident, self._holds_weights = incident, False

    def prepare(self, policy: Policy) -> None:
        """Once the reference has been seen to be float32, both sides get the dropout masks that the run drew."""
        super().prepare(policy)
        self.masks_in = policy.compute_dtype

    def train_baseline(self, progress: Progress) -> Run:
        """Many steps on one wild batch may diverge, which the run never did. Then each step starts anew."""
        run = super().train_baseline(progress)
        self._holds_weights = not (run.losses <= run.losses[0] + abs(run.losses[0])).all()
        return super().train_baseline(Silent()) if self._holds_weights else run

    def _between(self, runner: Runner, start: State) -> Callable[[int], None] | None:
        def go_back(taken: int) -> None:
            # An update that spoils the weights must show in the next loss.
            if taken and all(np.isfinite(value).all() for value in state_of(runner.weights).values()):
                runner.load({name: start[name] for name in runner.weights}, taken)

        return go_back if self._holds_weights else None

    def path_of(self, where: str) -> str:
        return dict(zip(self._incident.layers, self.reference.layers, strict=False)).get(where, where)

    def _runner(self, model: keras.Model, arithmetic: backend.Arithmetic, habits: Habits) -> Runner:
        runner, incident = super()._runner(model, arithmetic, habits), self._incident
        _matched(without_scales(incident.variables), without_scales(runner.variables))
        own, saved = _numbered([*map(slots_of, optimizers_of(model))]), _numbered(incident.optimizers)
        runner.start_from(list(zip(own.values(), _matched(saved, own), strict=True)), incident.loss_scale)
        return runner

    def _first_state(self, fresh: Runner) -> State:
        state = state_in_order(fresh, self._incident.layers, self._incident.variables)
        return state if self._incident.unseeded is None else state | {UNSEEDED: self._incident.unseeded}


def state_in_order(fresh: Runner, layers: list[str], variables: Mapping[str, np.ndarray | None]) -> State:
    """The state of `fresh` with the variables of another build of its model, whose layers had those paths."""
    paths, shared = dict(zip(layers, fresh.layers, strict=False)), without_scales(variables)
    saved = list(zip(without_scales(fresh.variables), shared.values(), strict=True))
    # Only the layers that are quantized have scales, so those go by name.
    for name in variables.keys() - shared.keys():
        where, _, scale = name.rpartition("/")
        saved.append((f"{paths.get(where, where)}/{scale}", variables[name]))
    return fresh.state() | {name: _widened(value) for name, value in saved if value is not None}


def _widened(value: np.ndarray) -> np.ndarray:
    return np.asarray(value, np.float32 if value.dtype.name in HALF else None)


def _numbered(optimizers: list[list[Any]]) -> dict[str, Any]:
    return {
        f"variable {index} of optimizer {number}": slot
        for number, slots in enumerate(optimizers)
        for index, slot in enumerate(slots)
    }


def _matched(saved: Mapping[str, np.ndarray | None], own: Mapping[str, keras.Variable]) -> list[np.ndarray | None]:
    for (name, value), variable in zip(saved.items(), own.values(), strict=False):
        if value is not None and np.shape(value) != tuple(variable.shape):
            sizes = f"has the shape {np.shape(value)} in the incident, and {tuple(variable.shape)} here"
            raise ModelError(f"The model is not the incident's: {name} {sizes}. {SAME_MODEL}")
    if len(saved) != len(own):
        extra, *_ = *list(saved)[len(own) :], *list(own)[len(saved) :]
        raise ModelError(f"The model is not the incident's: only one of the two has {extra}. {SAME_MODEL}")
    return list(saved.values())
