"""Finds where a harm arises by pinning ever smaller parts of the model, when no replay shows it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from mpexp.engine.accounting import why_no_pass, why_nothing_ran
from mpexp.evidence import Evidence
from mpexp.report import Culprit, Finding, failed_checks
from mpexp.settings import Policy

MOST_STAGES = 3
"""A harm that needs more pins than this, and most of the model, is no one stage's."""
FEWEST_ATTEMPTS, MOST_ATTEMPTS = 8, 64
SEARCH_PARAMETERS = 200_000_000
"""Between those two, a search's attempts times the model's parameters stay under this."""


@dataclass(frozen=True)
class Diagnosis:
    """What was seen under one policy, what the checks made of it, and what is to blame."""

    evidence: Evidence
    findings: tuple[Finding, ...]
    culprits: tuple[Culprit, ...]
    cure: tuple[str, ...] = ()
    """Pins that are already known to remove the harm."""

    @property
    def passed(self) -> bool:
        return not self.failed and not why_no_pass(self.evidence)

    @property
    def harmless(self) -> bool:
        """Whether it passed, or would have with fewer layers pinned. Dropping needless pins may still cure that."""
        return self.failed <= {"dtypes"} and not why_nothing_ran(self.evidence)

    @property
    def failed(self) -> set[str]:
        return set(failed_checks(self.findings))


Attempt = Callable[[Policy], Diagnosis]
"""Audits a policy, and may stop at the first fault."""


class SearchEnded(Exception):
    """A search has used up its attempts."""


def bounded(attempt: Attempt, evidence: Evidence) -> Attempt:
    """Limits the attempts of one search. The larger the model, the fewer."""
    parameters = sum(weight.size for weight in evidence.baseline.initial_state.values())
    most, tried = min(max(SEARCH_PARAMETERS // max(parameters, 1), FEWEST_ATTEMPTS), MOST_ATTEMPTS), set()

    def counted(policy: Policy) -> Diagnosis:
        tried.add(policy)
        if len(tried) > most:
            raise SearchEnded(f"The search stopped after {most} attempts, its limit for a model of this size.")
        return attempt(policy)

    return counted


def pinned(policy: Policy, pins: Sequence[str]) -> Policy:
    return replace(policy, keep_float32=(*policy.keep_float32, *pins))


def shortest_cure(evidence: Evidence, attempt: Attempt, inside: str = "") -> tuple[str, ...]:
    """Gives the shortest run of neighbouring stages whose pins remove the harm. It is empty if no such run does."""
    stages = _stages(evidence, inside)

    @cache
    def cures(start: int, end: int) -> bool:
        return attempt(pinned(evidence.policy, stages[start:end])).harmless

    if not stages or not cures(0, len(stages)):
        return ()
    end = 1 + bisect_left(range(1, len(stages)), True, key=lambda end: cures(0, end))
    start = bisect_left(range(1, end), True, key=lambda start: not cures(start, end))
    run = tuple(stages[start:end])
    if run == ("input",):  # Its pin covers the layers that read it, and one of those may be enough.
        run = next(((stages[index],) for index in range(1, len(stages))[:MOST_STAGES] if cures(index, index + 1)), run)
    return (len(run) == 1 and shortest_cure(evidence, attempt, f"{run[0]}/")) or run


def locate_by_pins(failed: Diagnosis, attempt: Attempt) -> Diagnosis:
    """A stage is blamed only if the harm goes when it is pinned, and stays when the rest of the model is."""
    evidence = failed.evidence
    cure = shortest_cure(evidence, attempt)
    if not cure:
        if not evidence.own_step:
            return failed
        message = "The harm remains with every layer in float32, so it arises in the step."
        return replace(failed, culprits=(Culprit("train_step", "lost resolution", message, evidence.step_source),))
    stages = _stages(evidence, "")
    if len(cure) > max(MOST_STAGES, len(stages) / 2):
        return replace(failed, cure=cure)
    # Any pin changes the course of a training, and may tip a narrow verdict. A pin on the input covers its readers.
    others = [stage for stage in stages[1:] if not any(f"{pin}/".startswith(f"{stage}/") for pin in cure)]
    if cure[0] != "input" and attempt(pinned(evidence.policy, others)).harmless:
        return replace(failed, cure=cure)
    message = (
        f"It is within rounding when replayed alone, yet the harm goes with {', '.join(cure)} in float32. "
        f"What follows needs more digits of its output than {evidence.policy.lowest_dtype} keeps."
    )
    return replace(failed, culprits=(Culprit(cure[0], "lost resolution", message),), cure=cure)


def _stages(evidence: Evidence, inside: str) -> list[str]:
    """Lists the stages that a pin could change, in their order."""
    wide = {layer.where for layer in evidence.dtypes if layer.leaf and layer.compute == "float32"}
    paths = [path for path in evidence.paths if path.startswith(inside) and "/" not in path.removeprefix(inside)]
    layers = [path for path in paths if path not in wide]
    return layers if inside else ["input", *layers, "loss"]
