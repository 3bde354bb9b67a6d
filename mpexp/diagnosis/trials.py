"""What a search may ask: a quick look at a policy, or a whole audit of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from mpexp.engine.accounting import why_no_pass, why_nothing_ran
from mpexp.evidence import Evidence
from mpexp.parts.edits import Patch
from mpexp.report import Culprit, Finding, failed_checks
from mpexp.settings import Policy


@dataclass(frozen=True)
class Diagnosis:
    """What was seen under one policy, what the checks made of it, and what is to blame."""

    evidence: Evidence
    findings: tuple[Finding, ...]
    culprits: tuple[Culprit, ...]
    cure: tuple[str, ...] = ()
    """Pins that are already known to remove the harm."""
    cut_short: str | None = None
    """Why the search for a culprit ended early. The `cure` is then only the best guess so far."""
    is_screening: bool = False
    """Whether it rests only on what showed an earlier harm, and on no training."""
    written: tuple[str, ...] = ()
    """The lines that make its further pins. The audited model was built by following them."""
    patch: Patch | None = None
    """Those lines in the user's files, if the audited model was built by a patched copy of them."""
    feels_tensor_float32: bool = False
    weight_bytes: int | None = None
    """The size of the audited model's weights."""

    @property
    def passed(self) -> bool:
        return not self.is_screening and not self.failed and not why_no_pass(self.evidence)

    @property
    def harmless(self) -> bool:
        """Whether it shows no harm, even if it has so many pins that it is no pass."""
        return self.failed <= {"dtypes"} and (self.is_screening or not why_nothing_ran(self.evidence))

    @property
    def failed(self) -> set[str]:
        return set(failed_checks(self.findings))

    @property
    def is_of_the_format(self) -> bool:
        """Whether a coarse format does harm, and nothing but its own layers is to blame."""
        evidence, places = self.evidence, {culprit.where for culprit in self.culprits}
        is_harmed = evidence.is_coarse and not evidence.crash and not self.is_screening and not self.harmless
        return is_harmed and bool(evidence.quantized_layers) and places <= set(evidence.quantized_layers)


class SearchEnded(Exception):
    """A search has used up its time."""


class Trials(Protocol):
    """Each result is kept. Once the time is up, one that is not known yet raises `SearchEnded`."""

    @property
    def can_screen(self) -> bool:
        """Whether a screening shows the first harm."""

    def screen(self, policy: Policy) -> Diagnosis:
        """Repeats only what has shown a harm so far, such as one replay."""

    def audit(self, policy: Policy) -> Diagnosis:
        """Screens, and then audits. It stops at the first fault."""

    def confirm(self, policy: Policy) -> Diagnosis:
        """Does the same, however late it is."""

    def outcome(self, policy: Policy) -> Diagnosis:
        """Measures only what a coarse format is judged by. An audit trains once for that, and a scan not at all."""

    def switched(self) -> "Trials":
        """Gives the same trials with TensorFloat-32 on, if it is off here, or else with it off."""


def pinned(policy: Policy, wide: Sequence[str], unquantized: Sequence[str] = ()) -> Policy:
    return replace(
        policy, keep_float32=(*policy.keep_float32, *wide), keep_bfloat16=(*policy.keep_bfloat16, *unquantized)
    )
