"""The rules that an audit judges by, and the further audits that a search makes under them."""

from collections.abc import Sequence
from dataclasses import replace

from mpexp.checks import LossCurve
from mpexp.checks.check import Check, apply_checks
from mpexp.diagnosis.blame import find_culprits
from mpexp.diagnosis.halving import Diagnosis
from mpexp.engine.bench import Bench, Observer
from mpexp.engine.limits import StageLimits
from mpexp.engine.observing import Shortcut, observe
from mpexp.engine.progress import Silent
from mpexp.engine.subject import Subject
from mpexp.evidence import Evidence
from mpexp.report import failed_checks
from mpexp.settings import LOSS_MARGIN, Policy


class Rules:
    """The chosen checks. The loss margin is the one setting that they share, and blame takes the limits of a stage."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self._checks = checks
        self.loss_margin = next((check.margin for check in checks if isinstance(check, LossCurve)), LOSS_MARGIN)
        self.stage_limits = next((check for check in checks if isinstance(check, StageLimits)), StageLimits())

    def diagnose(self, evidence: Evidence) -> Diagnosis:
        findings = apply_checks(self._checks, evidence)
        return Diagnosis(evidence, findings, tuple(find_culprits(evidence, findings, self.stage_limits)))

    def shows_harm(self, evidence: Evidence) -> bool:
        """Applies the built-in checks to evidence that is not yet complete. A user's may count on all of it."""
        built_in = [check for check in self._checks if type(check).__module__.startswith("mpexp.checks.")]
        return bool(set(failed_checks(apply_checks(built_in, evidence))) - {"dtypes"})


class Attempts:
    """Audits other policies from the same baseline. Each stops at its first failure."""

    def __init__(
        self,
        subject: Subject,
        rules: Rules,
        observers: Sequence[Observer],
        start: Evidence,
        first: Diagnosis,
        bench: Bench | None,
    ) -> None:
        self._subject, self._rules, self._observers, self._start = subject, rules, observers, start
        self._done: dict[tuple[bool, Policy], Diagnosis] = {}
        failures = {one.observation.snapshot for one in rules.stage_limits.failures(first.evidence)}
        harmed = [scene for snapshot, scene in bench.scenes.items() if snapshot in failures] if bench else []
        # A pin changes what later quantized layers get, so their scales are set anew.
        scenes = [replace(scene, state=subject.without_scales(scene.state)) for scene in harmed]
        predicts_first = "predictions" in first.failed and not scenes and not first.evidence.is_scan
        self._shortcut = Shortcut(rules.shows_harm, scenes, predicts_first)

    def run(self, tensor_float32: bool, policy: Policy) -> Diagnosis:
        if (tensor_float32, policy) not in self._done:
            self._done[tensor_float32, policy] = self._audit(tensor_float32, policy)
        return self._done[tensor_float32, policy]

    def _audit(self, tensor_float32: bool, policy: Policy) -> Diagnosis:
        first = self._start.policy
        # The scenes hold the first policy's loss scales, which say nothing about a policy that scales otherwise.
        scales_alike = (policy.name, policy.loss_scale) == (first.name, first.loss_scale)
        shortcut = self._shortcut if scales_alike else Shortcut(self._rules.shows_harm)
        start = replace(self._start, policy=policy, tensor_float32=tensor_float32)
        found = self._rules.diagnose(observe(self._subject, start, self._observers, Silent(), shortcut).evidence)
        # A search makes many attempts, and needs none of their weights.
        run = found.evidence.candidate and replace(found.evidence.candidate, final_state={}, last_update={})
        return replace(found, evidence=replace(found.evidence, candidate=run))
