"""The rules that an audit judges by, and the further audits that a search makes under them."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mpexp.checks import LossCurve
from mpexp.checks.check import Check, apply_checks
from mpexp.diagnosis.blame import find_culprits
from mpexp.diagnosis.trials import Diagnosis, SearchEnded
from mpexp.engine.bench import Bench, Observer, Scene
from mpexp.engine.judge import judge
from mpexp.engine.limits import StageLimits, step_limit
from mpexp.engine.observers.metrics import observe_metrics
from mpexp.engine.observers.predictions import observe_predictions
from mpexp.engine.observers.steps import rehearse_steps, repeat_eagerly
from mpexp.engine.observing import OUTCOME_OF_A_SCAN, OUTCOME_OF_AN_AUDIT, Screening, observe, screen
from mpexp.engine.progress import Silent
from mpexp.engine.subject import AuditedSubject
from mpexp.evidence import Evidence
from mpexp.observations import TRAIN_STEP, Quantity
from mpexp.report import Finding, failed_checks
from mpexp.settings import LOSS_MARGIN, Policy

SCREENS: dict[str, Observer] = {"predictions": observe_predictions, "metrics": observe_metrics}
"""These can show a check's failure again without training, at float32's trained weights."""


class Rules:
    """The chosen checks. The loss margin is the one setting that they share, and blame takes the limits of a stage."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self._checks = checks
        self.loss_margin = next((check.margin for check in checks if isinstance(check, LossCurve)), LOSS_MARGIN)
        self.stage_limits = next((check for check in checks if isinstance(check, StageLimits)), StageLimits())

    def diagnose(self, evidence: Evidence) -> Diagnosis:
        findings = apply_checks(self._checks, evidence)
        return Diagnosis(evidence, findings, tuple(find_culprits(evidence, findings, self.stage_limits)))

    def findings_so_far(self, evidence: Evidence) -> tuple[Finding, ...]:
        """Applies the built-in checks to evidence that is not yet complete. A user's may count on all of it."""
        built_in = [check for check in self._checks if type(check).__module__.startswith("mpexp.checks.")]
        return apply_checks(built_in, evidence)

    def shows_harm(self, evidence: Evidence) -> bool:
        return bool(set(failed_checks(self.findings_so_far(evidence))) - {"dtypes"})


class Attempts:
    """The search's `Trials`: audits of other policies from the same baseline."""

    def __init__(
        self, subject: AuditedSubject, rules: Rules, observers: Sequence[Observer], start: Evidence, seconds: float
    ) -> None:
        self._subject, self._rules, self._observers, self._start = subject, rules, observers, start
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._screening = Screening()
        self._screened: dict[Policy, Diagnosis] = {}
        self._audited: dict[Policy, Diagnosis] = {}
        self._outcomes: dict[Policy, Diagnosis] = {}
        self._switched: Attempts | None = None
        self.can_screen = False

    def learn_from(self, failed: Diagnosis, bench: Bench | None) -> bool:
        """Adds what showed this harm to every later screening. Tells whether that is anything."""
        evidence, scenes, shown = failed.evidence, list[Scene](), set()
        for failure in self._rules.stage_limits.failures(evidence):
            place, scene = failure.observation.place, bench and bench.scenes.get(failure.observation.snapshot)
            if scene and place not in shown and not any(scene is one for one in scenes):
                scenes.append(scene)
            shown.add(place)
        # A training adapts its weights to a coarse format, so float32's own would show a harm that it does not have.
        screens = {} if scenes or evidence.is_coarse else SCREENS
        observers = [observer for check, observer in screens.items() if check in failed.failed]
        if "step_error" in failed.failed and not scenes:
            observers += _screens_of_the_step(evidence, self._rules.stage_limits)
        if evidence.crash:
            observers.append(rehearse_steps)
        # A pin changes what later quantized layers get, so their scales are set anew.
        unscaled = [replace(scene, state=self._subject.without_scales(scene.state)) for scene in scenes]
        known = self._screening
        self._screening = Screening((*known.scenes, *unscaled), tuple(dict.fromkeys((*known.observers, *observers))))
        return bool(scenes or observers)

    def screen(self, policy: Policy) -> Diagnosis:
        if policy not in self._screened:
            self._require_time()
            first = self._start.policy
            # The scenes hold the first policy's loss scales, which say nothing about a policy that scales otherwise.
            scales_alike = (policy.name, policy.loss_scale) == (first.name, first.loss_scale)
            screening = self._screening if scales_alike else Screening()
            evidence = screen(self._subject, replace(self._start, policy=policy), screening, self._rules.shows_harm)
            is_harmed = evidence.crash or self._rules.shows_harm(evidence)
            found = self._rules.diagnose(evidence) if is_harmed else Diagnosis(evidence, (), ())
            self._screened[policy] = replace(found, is_screening=True)
        return self._screened[policy]

    def audit(self, policy: Policy) -> Diagnosis:
        if policy not in self._audited:
            screened = self.screen(policy)
            if not screened.harmless:
                return screened
            self._require_time()
            self._audited[policy] = self._as_written(screened.evidence)
        return self._audited[policy]

    def outcome(self, policy: Policy) -> Diagnosis:
        if policy not in self._outcomes:
            self._require_time()
            observers = OUTCOME_OF_AN_AUDIT if self._subject.trains else OUTCOME_OF_A_SCAN
            evidence = observe(self._subject, replace(self._start, policy=policy), observers, Silent()).evidence
            self._outcomes[policy] = Diagnosis(_without_weights(evidence), self._rules.findings_so_far(evidence), ())
        return self._outcomes[policy]

    def confirm(self, policy: Policy) -> Diagnosis:
        deadline, self._deadline = self._deadline, math.inf
        try:
            return self.audit(policy)
        finally:
            self._deadline = deadline

    def switched(self) -> "Attempts":
        if self._switched is None:
            other = self._switched = copy.copy(self)
            other._start = replace(self._start, tensor_float32=not self._start.tensor_float32)
            other._screened, other._audited, other._outcomes, other._switched = {}, {}, {}, self
        return self._switched

    def _as_written(self, screened: Evidence) -> Diagnosis:
        subject, start = self._subject, replace(self._start, policy=screened.policy)
        written = subject.written(self._start.policy, screened)
        observed = observe(subject, start, self._observers, Silent(), self._rules.shows_harm, written.candidate)
        found, bench = self._rules.diagnose(observed.evidence), observed.bench
        feels = bool(found.passed and bench and self._feels_tensor_float32(bench))
        if not found.harmless:
            self.learn_from(found, bench)
        return replace(
            found,
            evidence=_without_weights(found.evidence),
            written=written.lines,
            patch=written.patch,
            feels_tensor_float32=feels,
            weight_bytes=bench.candidate.variable_bytes if bench and start.policy.precision.is_for_serving else None,
        )

    def _feels_tensor_float32(self, bench: Bench) -> bool:
        """Where a screening shows the harm, it also shows whether the pins still remove it with 10 bits."""
        evidence, state = bench.evidence, bench.last_weights()[1]
        if evidence.tensor_float32 or not self._subject.tensor_float32_off:
            return False
        pins = self._start.policy.keep_float32 if self.can_screen else evidence.policy.keep_float32
        if self._subject.feels_tensor_float32(bench.candidate, state, evidence, pins):
            return True
        if not self._screening.scenes and not self._screening.observers:
            return False
        imitated = replace(self._start, policy=evidence.policy, tensor_float32=True)
        return self._rules.shows_harm(screen(self._subject, imitated, self._screening, self._rules.shows_harm))

    def _require_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise SearchEnded(f"The search was cut short by search_seconds, after {self._seconds:,.0f} s.")


def _without_weights(evidence: Evidence) -> Evidence:
    """A search makes many attempts, and needs none of their weights."""
    return replace(
        evidence, candidate=evidence.candidate and replace(evidence.candidate, final_state={}, last_update={})
    )


def _screens_of_the_step(evidence: Evidence, limits: StageLimits) -> list[Observer]:
    observed = [one for one in evidence.observed(Quantity.STEP_LOSS, Quantity.GRADIENT) if one.place == TRAIN_STEP]
    failures = [one for one in observed if judge(one, step_limit(one.quantity, evidence, limits)).fails]
    scale = max(float((evidence.candidate or evidence.baseline).loss_scales.min()), 1.0)
    return [partial(repeat_eagerly, one, scale) for one in failures[:1] if one.snapshot.step is None]
