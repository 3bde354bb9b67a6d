"""Gathers the evidence on one policy, going deeper only where something looks suspect."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpexp import backend, keras_internals
from mpexp.building import Construction
from mpexp.checks import Check, ExecutionModes, LayerError, LossCurve, configured
from mpexp.checks.losses import needs_repeats
from mpexp.diagnosis.capture import Pass
from mpexp.diagnosis.places import locate_crash, summarise
from mpexp.diagnosis.probing import Moment, choose_moments, observe_dtypes, replay_moments, worst_replays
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
        """Where the first policy was replayed. Repairs are screened there, before they cost a training."""
        self._baseline_repeats: list[dict[str, float]] = []

    def of_reference(self, policy: Policy) -> Evidence:
        self.bench.reference.load(self.baseline.initial_state)
        observed = observe_dtypes(Pass(self.bench.reference, self.bench.schedule[0], True))
        return Evidence(policy, self.baseline, self.baseline, **observed)  # type: ignore[arg-type]

    def examine(self, policy: Policy, screen: bool = False) -> Evidence:
        """With `screen`, stops before training if the known moments still show a fault, and reports no steps."""
        bench, baseline = self.bench, self.baseline
        observer = Silent() if screen else self.observer
        evidence, construction = (
            Evidence(policy, baseline, None, paths=tuple(bench.reference.layers)),
            Construction(policy),
        )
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
            return replace(evidence, crash=locate_crash(error, phase, path_of, bench.reference.model.name))
        observer.begin("replay", None)
        moments, broken = choose_moments(bench, candidate, baseline, run)
        self.moments = self.moments or moments
        trials = Trials(run.execution, (baseline.metrics,), (run.metrics,))
        evidence = replace(evidence, candidate=run, broken_weight=broken, trials=(trials,))
        evidence = self._with_replays(evidence, candidate, moments)
        if self.layer_error.failures(evidence) or not run.finite:
            return evidence
        return self._with_modes(self._with_trials(evidence, candidate, run, observer), candidate, run)

    def _with_replays(self, evidence: Evidence, candidate: Trainee, moments: list[Moment]) -> Evidence:
        measurements, notes = replay_moments(self.bench, candidate, moments, evidence.format)
        return replace(
            evidence, measurements=tuple(measurements), replays=worst_replays(measurements), notes=tuple(notes)
        )

    def _with_trials(self, evidence: Evidence, candidate: Trainee, run: Run, observer: Observer) -> Evidence:
        if (curve := configured(self.checks, LossCurve)) is None:
            return evidence
        evidence = replace(
            evidence, trials=(self._settle(evidence, evidence.trials[0], candidate, run, curve, observer),)
        )
        suspects = [grade for grade in self.layer_error.grades(evidence) if grade.replay.decisive]
        if run.execution == "xla" and suspects and curve(evidence)[0].status != "fail":
            # XLA keeps extra precision inside a fusion, which can hide the harm that a suspect layer does elsewhere.
            observer.begin("noise floor", None)
            unfused = self.bench.train(candidate, run.initial_state, "unfused")
            trials = Trials("unfused", (self.baseline.metrics,), (unfused.metrics,))
            settled = self._settle(evidence, trials, candidate, unfused, curve, observer)
            evidence = replace(evidence, trials=(*evidence.trials, settled))
        return evidence

    def _settle(
        self, evidence: Evidence, trials: Trials, candidate: Trainee, run: Run, curve: LossCurve, observer: Observer
    ) -> Trials:
        """Repeats both trainings from weights jittered by one roundoff, until noise is told from harm."""
        while needs_repeats(trials, self.baseline, curve.margin):
            observer.begin("noise floor", None)
            done, known = len(trials.candidate) - 1, self._baseline_repeats
            repeats = []
            for index in range(done, done + REPEATS):
                start = _jitter(self.baseline, evidence.format.roundoff, index)
                if index == len(known):
                    known.append(self.bench.train(self.bench.reference, start, self.baseline.execution).metrics)
                # Starting at the settled scale spares the routine first skips, which only delay a short run.
                scale = max(float(run.loss_scales.min()), 1.0)
                repeats.append(self.bench.train(candidate, start, trials.execution, loss_scale=scale).metrics)
            baselines = (self.baseline.metrics, *known[: done + REPEATS])
            trials = Trials(trials.execution, baselines, (*trials.candidate, *repeats))
        return trials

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
