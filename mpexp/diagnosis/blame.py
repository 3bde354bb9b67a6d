"""Names what explains a failed audit. It reads the same observations as the checks."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mpexp.diagnosis.explanations import explain, replay_of
from mpexp.diagnosis.in_stages import most_suspect, of_stages
from mpexp.diagnosis.in_updates import RUNAWAY, of_collapse, of_update
from mpexp.diagnosis.outside import outside_layers
from mpexp.engine.judge import Judgement
from mpexp.engine.limits import StageLimits
from mpexp.engine.observers.scaling import LOSS_SCALING, SKIPPED_STEP
from mpexp.evidence import Crash, Evidence
from mpexp.observations import DATA, Doubt, Quantity
from mpexp.report import Culprit, Finding
from mpexp.settings import Execution

DTYPE_MISMATCH, CRASH = "dtype mismatch", "crash"
MOST_NAMED = 3


def find_culprits(evidence: Evidence, findings: Sequence[Finding], limits: StageLimits) -> list[Culprit]:
    """Gives the most likely first. There is none for a pass, or where the evidence points at nothing."""
    failed = {finding.check: finding for finding in findings if finding.status == "fail"}
    if evidence.crash:
        return [_of_crash(evidence.crash, evidence)]
    if not failed or evidence.is_reference or "dtypes" in failed:
        return []
    if set(failed) == {"head_dtype"}:
        return [Culprit(failed["head_dtype"].where or "loss", "lost resolution", failed["head_dtype"].message)]
    of_the_model = {check: finding for check, finding in failed.items() if check != "input_pipeline"}
    in_the_data = _of_the_pipeline(evidence) if "input_pipeline" in failed else []
    return [*(_of_the_model(evidence, of_the_model, limits) if of_the_model else ()), *in_the_data]


def _of_the_pipeline(evidence: Evidence) -> list[Culprit]:
    seen = [(one, one.mechanism) for one in evidence.observed(Quantity.PIPELINE) if one.mechanism]
    return [Culprit(DATA.path, cause.cause, f"{cause.detail} {one.detail}", cause.source) for one, cause in seen]


def _of_the_model(evidence: Evidence, failed: dict[str, Finding], limits: StageLimits) -> list[Culprit]:
    suspects = [one for one in limits.suspects(evidence) if one.observation.doubt != Doubt.UNSETTLED]
    failures = [one for one in suspects if one.fails]
    update = of_update(evidence, failed)
    # Without a fitting loss scale, gradients fade inside sound layers too.
    only_fade = all(
        one.observation.quantity == Quantity.GRADIENT and one.observation.error < math.inf for one in failures
    )
    if update and (
        not failures or update.cause == RUNAWAY or (only_fade and update.cause in (LOSS_SCALING, SKIPPED_STEP))
    ):
        return [update]
    if failures:
        # The step's use of the loss scale is tried in float32, so a fault there is one of its own.
        second = (
            [update] if update and "step_scaling" in failed and update.cause in (LOSS_SCALING, SKIPPED_STEP) else []
        )
        return [*of_stages(failures, suspects, evidence, limits), *second]
    # An error that is plainly a step's or a metric's own outranks a stage that is only suspect.
    outside = outside_layers(evidence, failed, suspected=bool(suspects))
    if outside:
        return outside
    if evidence.is_coarse:
        return _beyond_their_format(suspects, evidence)
    if suspects:
        return of_stages([most_suspect(suspects, evidence)], suspects, evidence, limits)
    collapse = of_collapse(evidence) if "skipped_steps" in failed else None
    return [collapse] if collapse else _of_the_device(evidence)


def _beyond_their_format(suspects: list[Judgement], evidence: Evidence) -> list[Culprit]:
    """A coarse format harms a model with no layer at fault. So a stage that is merely suspect is not blamed."""
    coarse = [one for one in suspects if one.observation.quantity == Quantity.COARSE_OUTPUT]
    culprits: dict[str, Culprit] = {}
    for judged in sorted(coarse, key=lambda one: -replay_of(one).cost):
        culprits.setdefault(judged.observation.place.path, explain(judged, evidence))
    return list(culprits.values())


def merge_repeats(culprits: Sequence[Culprit]) -> tuple[Culprit, ...]:
    """Makes one culprit of a line of code that fails in several layers."""
    groups: dict[tuple[str, str], list[Culprit]] = {}
    for culprit in culprits:
        groups.setdefault((culprit.source or culprit.where, culprit.cause), []).append(culprit)
    merged = []
    for first, *others in groups.values():
        places = ", ".join(other.where for other in others[:MOST_NAMED])
        if len(others) > MOST_NAMED:
            places += f" and {len(others) - MOST_NAMED} more"
        merged.append(replace(first, message=f"{first.message} The same happens in {places}.") if others else first)
    return tuple(merged)


def _of_crash(crash: Crash, evidence: Evidence) -> Culprit:
    about_types = any(word in crash.error.lower() for word in ("float", "half", "type"))
    message = f"It runs in float32, but crashes under {evidence.policy.name} {crash.phase}. {crash.error}"
    return Culprit(crash.where, DTYPE_MISMATCH if about_types else CRASH, message, crash.source)


def _of_the_device(evidence: Evidence) -> list[Culprit]:
    kernel = max(evidence.observed(Quantity.KERNEL), key=lambda one: one.error, default=None)
    if kernel is None or evidence.candidate is None or evidence.candidate.execution == Execution.XLA:
        return []
    roundoffs = kernel.error / evidence.format.roundoff
    message = f"Outside XLA this device adds up in half precision, {roundoffs:,.0f} roundoffs off here."
    return [Culprit(kernel.place.path, "lost resolution", message)]
