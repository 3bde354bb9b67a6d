"""Gathers the evidence on one policy, going deeper only where something looks suspect."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpexp import backend, keras_internals
from mpexp.building import Construction
from mpexp.checks import Check, ExecutionModes, LayerError, LossCurve, configured
from mpexp.checks.losses import needs_repeats, training_harmed
from mpexp.diagnosis.capture import Pass
from mpexp.diagnosis.dtypes import observe_dtypes
from mpexp.diagnosis.moments import Moment, choose_moments, moments_between
from mpexp.diagnosis.places import line_of, locate_crash, summarise
from mpexp.diagnosis.probing import replay_moments, worst_replays
from mpexp.errors import ModelError
from mpexp.evidence import Evidence, Run, State, Trials
from mpexp.progress import Observer, Silent
from mpexp.settings import Policy
from mpexp.training.bench import Bench
from mpexp.training.trainee import Trainee

REPEATS = 3
"""Jittered trainings that each side gains while the comparison of losses is undecided."""


class Examination:
    def __init__(self, bench: Bench, baseline: Run, checks: Sequence[Check], observer: Observer) -> None:
        self.bench, self.baseline, self.checks, self.observer = bench, baseline, checks, observer
        self.layer_error = configured(checks, LayerError) or LayerError()
        self.moments: list[Moment] = []
        """Where the first policy was replayed. Pins are screened there, before they cost a training."""
        self._first_policy: Policy | None = None
        self._baseline_repeats: list[dict[str, float]] = []

    def of_reference(self, policy: Policy) -> Evidence:
        self.bench.reference.load(self.baseline.initial_state)
        observed = observe_dtypes(Pass(self.bench.reference, self.bench.schedule[0], True))
        return Evidence(policy, self.baseline, self.baseline, **observed)  # type: ignore[arg-type]

    def examine(self, policy: Policy) -> Evidence:
        """A policy after the first is a repair: it reports no steps, and is not trained while a replay still fails."""
        bench, baseline, observer = self.bench, self.baseline, Silent() if self._first_policy else self.observer
        first = self._first_policy = self._first_policy or policy
        # The moments hold the first policy's loss scales, which say nothing about a policy that scales otherwise.
        screen = (policy.name, policy.loss_scale) == (first.name, first.loss_scale)
        step_source = line_of(type(bench.reference.model).train_step)
        evidence = Evidence(policy, baseline, None, paths=tuple(bench.reference.layers), step_source=step_source)
        construction = Construction(policy)
        path_of, phase = bench.path_finder(construction), "while building"
        try:
            candidate = bench.candidate(construction)
            phase = "in the forward pass"
            candidate.load(baseline.initial_state)
            evidence = replace(evidence, **observe_dtypes(Pass(candidate, bench.schedule[0], True)))  # type: ignore[arg-type]
            if screen and self.moments:
                screened = self._with_replays(evidence, candidate, self.moments)
                if self.layer_error.failures(screened):
                    return screened
            phase = "in the training step"
            observer.begin("candidate", len(bench.schedule))
            run = bench.train(candidate, baseline.initial_state, baseline.execution, observer)
        except Exception as error:
            if phase == "in the forward pass":
                self._require_replayable()
            return replace(evidence, crash=locate_crash(error, phase, path_of, bench.reference.model.name))
        observer.begin("replay", None)
        moments, broken = choose_moments(bench, candidate, baseline, run)
        trials = Trials(run.execution, (baseline.metrics,), (run.metrics,))
        evidence = replace(evidence, candidate=run, broken_weight=broken, trials=(trials,))
        evidence = self._with_replays(evidence, candidate, moments)
        if self.layer_error.failures(evidence) or not run.finite:
            return evidence
        if curve := configured(self.checks, LossCurve):
            evidence = self._with_trials(evidence, candidate, run, curve, observer)
        return self._with_modes(evidence, candidate, run)

    def _require_replayable(self) -> None:
        """A crash that float32 shares is not the policy's."""
        try:
            Pass(self.bench.reference, self.bench.schedule[0], True)
        except Exception as error:
            raise ModelError(
                "The model trains, but cannot be replayed even in float32. Its layers must run eagerly and keep their "
                f"state in Keras variables. {summarise(error)}"
            ) from error

    def _with_replays(self, evidence: Evidence, candidate: Trainee, moments: list[Moment]) -> Evidence:
        found, notes = replay_moments(self.bench, candidate, moments, evidence.format, self.baseline)
        measurements = (*evidence.measurements, *found)
        if self._first_policy == evidence.policy:
            self.moments += moments
        notes = list(dict.fromkeys([*evidence.notes, *notes]))
        return replace(evidence, measurements=measurements, replays=worst_replays(measurements), notes=tuple(notes))

    def _with_trials(
        self, evidence: Evidence, candidate: Trainee, run: Run, curve: LossCurve, observer: Observer
    ) -> Evidence:
        trials, worst = self._settle(evidence, candidate, run, curve, observer)
        evidence = replace(evidence, trials=(trials,))
        suspects = [grade for grade in self.layer_error.grades(evidence) if grade.replay.decisive]
        if run.execution == "xla" and suspects and not training_harmed(evidence, curve.margin):
            # XLA keeps extra precision inside a fusion, which can hide the harm that a suspect layer does elsewhere.
            observer.begin("noise floor", None)
            unfused = self.bench.train(candidate, run.initial_state, "unfused")
            more, worst = self._settle(evidence, candidate, unfused, curve, observer)
            evidence = replace(evidence, trials=(trials, more))
        if not worst.finite:
            moments, broken = choose_moments(self.bench, candidate, self.baseline, worst)
            return self._with_replays(replace(evidence, broken_weight=broken), candidate, moments[1:])
        if not suspects and training_harmed(evidence, curve.margin):
            return self._with_replays(evidence, candidate, moments_between(self.bench, candidate, worst))
        return evidence

    def _settle(
        self, evidence: Evidence, candidate: Trainee, run: Run, curve: LossCurve, observer: Observer
    ) -> tuple[Trials, Run]:
        """Repeats both trainings from weights jittered by one roundoff, until noise is told from harm.

        Also returns the candidate's worst training.
        """
        bench, baseline, known = self.bench, self.baseline, self._baseline_repeats
        trials, worst = Trials(run.execution, (baseline.metrics,), (run.metrics,)), run
        # Starting at the settled scale spares the routine first skips, which only delay a short run.
        scale = max(float(run.loss_scales.min()), 1.0)
        while needs_repeats(trials, baseline, curve.margin):
            observer.begin("noise floor", None)
            done = len(trials.candidate) - 1
            for index in range(done, done + REPEATS):
                start = _jitter(baseline, evidence.format.roundoff, index)
                if index == len(known):
                    known.append(bench.train(bench.reference, start, baseline.execution).metrics)
                repeat = bench.train(candidate, start, run.execution, loss_scale=scale)
                worst = max(worst, repeat, key=lambda one: (not one.finite, one.metrics["final_loss"]))
                trials = Trials(run.execution, (*trials.baseline, known[index]), (*trials.candidate, repeat.metrics))
        return trials, worst

    def _with_modes(self, evidence: Evidence, candidate: Trainee, run: Run) -> Evidence:
        check = configured(self.checks, ExecutionModes)
        if check is None or not keras_internals.has_loss(candidate.model):
            return evidence
        modes: dict[str, float | str] = {}
        for mode in backend.active().EXECUTIONS:
            if mode == "xla" and run.execution != "xla" and not candidate.supports_xla:
                continue
            outcome = self._loss_in(mode, candidate, run.final_state, check.steps)
            # A mode in which float32 fails too says nothing about the precision.
            if _works(outcome) or _works(self._loss_in(mode, self.bench.reference, run.final_state, check.steps)):
                modes[mode] = outcome
        return replace(evidence, modes=modes)

    def _loss_in(self, mode: str, trainee: Trainee, state: State, steps: int) -> float | str:
        schedule = self.bench.schedule
        try:
            if steps:
                return float(trainee.train(schedule.first(steps + 1), state, mode, Silent()).losses[-1])
            trainee.load(state)
            if mode == "eager":
                return Pass(trainee, schedule[0], False).loss
            return trainee.evaluate([schedule[0]], mode).logs["loss"]
        except Exception as error:
            return summarise(error)


def _works(outcome: Any) -> bool:
    return isinstance(outcome, float) and math.isfinite(outcome)


def _jitter(baseline: Run, roundoff: float, index: int) -> State:
    rng, state = np.random.default_rng(index), dict(baseline.initial_state)
    for name in baseline.weight_names:
        state[name] = state[name] * (1 + roundoff * rng.standard_normal(state[name].shape, np.float32))
    return state
