"""The result of an audit."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any, Literal

import numpy as np

from mpexp.evidence import Evidence, Unexamined
from mpexp.settings import Execution
from mpexp.worth import WORTH, Cost, measured_lines

SCHEMA_VERSION = 1
PYTEST_REPR_LIMIT = 240
TRAINING = "training"
"""Among the unexamined places of a scan."""
INCIDENT = "incident"
"""The finding that tells which step of a run was diagnosed."""
FINAL_SCAN = "final_scan"
"""The finding that tells how a training's weights did in a scan."""

Status = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    value: float | None = None
    limit: float | None = None
    where: str | None = None


def failed_checks(findings: Iterable[Finding]) -> list[str]:
    """Each name once, in the order of the findings."""
    return list(dict.fromkeys(finding.check for finding in findings if finding.status == "fail"))


@dataclass(frozen=True)
class Culprit:
    where: str
    cause: str
    message: str
    source: str | None = None
    """`file:line` in the user's code."""


@dataclass(frozen=True)
class Repair:
    keep_float32: tuple[str, ...]
    verified: bool
    """Whether a whole audit, or for a scan a whole scan, passed with these pins."""
    half_share: float | None = None
    """The share of layers that still compute in half precision."""
    override: str | None = None
    """The command-line override to rerun with."""
    advice: tuple[str, ...] = ()
    """The same change in plain Keras, a line each."""
    keep_bfloat16: tuple[str, ...] = ()
    needs_true_float32: bool = False
    """Whether it holds only with TensorFloat-32 off, which a GPU from Ampere on has on."""
    casts: int | None = None
    """The tensors that its pins have cast in a forward pass."""


@dataclass(frozen=True)
class Coverage:
    """What the verdict is about."""

    work_share: float | None
    """The share of the multiply-adds that ran in the policy's dtype. None if they were not counted."""
    rows: int
    """The rows whose predictions were compared."""
    unexamined: tuple[Unexamined, ...] = ()

    def __str__(self) -> str:
        return self.text()

    def text(self, policy: str = "") -> str:
        parts = [f"{self.rows:,} rows compared"] * bool(self.rows)
        if self.work_share is not None:
            parts.append(f"{share_text(self.work_share)} of the work in {precision_name(policy)}")
        if places := sorted((one.where for one in self.unexamined), key=lambda where: where != TRAINING):
            parts.append(f"not examined: {', '.join(places[:3])}" + f" and {len(places) - 3} more" * (len(places) > 3))
        return "; ".join(parts)


def precision_name(policy: str) -> str:
    return "float8" if policy == "float8" else "half precision"


def share_text(share: float) -> str:
    """Never rounds a part to none or to all."""
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


@dataclass(frozen=True, repr=False)
class Report:
    verdict: Literal["pass", "fail", "error"]
    policy: str
    seed: int
    device: str
    backend: str | None = None
    execution: Execution | None = None
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """`baseline` and `candidate`."""
    findings: tuple[Finding, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    """Most likely first."""
    repair: Repair | None = None
    error: str | None = None
    """Why the audit could not run, when the verdict is `error`."""
    run_id: str | None = None
    baseline_run_id: str | None = None
    evidence: Evidence | None = field(default=None, compare=False)
    coverage: Coverage | None = None
    """None where nothing was compared with float32."""
    cost: Cost | None = None

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def is_scan(self) -> bool:
        return self.coverage is not None and any(one.where == TRAINING for one in self.coverage.unexamined)

    @property
    def is_diagnosis(self) -> bool:
        return any(finding.check == INCIDENT for finding in self.findings)

    @property
    def confirmation(self) -> str:
        """Of the repair."""
        is_scanned = self.is_scan or FINAL_SCAN in failed_checks(self.findings)
        how = "a scan" if is_scanned else "replaying the incident" if self.is_diagnosis else "training"
        how += ", but only with TensorFloat-32 off" * bool(self.repair and self.repair.needs_true_float32)
        return f"confirmed by {how}" if self.repair and self.repair.verified else "not confirmed"

    @property
    def extent(self) -> str:
        """The coverage in words."""
        return self.coverage.text(self.policy) if self.coverage else ""

    def _repr_html_(self) -> str:
        """A notebook shows the report as its page."""
        from mpexp.reports.html import framed_html

        return framed_html(self)

    def worth(self) -> list[str]:
        """What is known of the gain from a policy that passed, a line each."""
        if not self.passed or self.cost is None:
            return []
        lines = measured_lines(self.metrics, self.device == "cpu", self.execution == Execution.XLA)
        if self.coverage and (share := self.coverage.work_share) is not None:
            lines.append(f"{share_text(share)} of the multiply-adds run in {precision_name(self.policy)}.")
        return lines + self.cost.lines()

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`: strict JSON, with None for a non-finite number."""
        fields = {name: value for name, value in vars(self).items() if name != "evidence"}
        fields["findings"] = [asdict(finding) for finding in self.findings]
        fields["culprits"] = [asdict(culprit) for culprit in self.culprits]
        fields["repair"] = self.repair and asdict(self.repair)
        fields["coverage"] = self.coverage and asdict(self.coverage)
        fields["cost"] = self.cost and asdict(self.cost)
        return plain({"schema_version": SCHEMA_VERSION, **fields})

    def __repr__(self) -> str:
        """The gist of `str`, short enough for pytest to show whole when it is an assertion's message."""
        head, tail = f"{self.verdict.upper()}: {self.policy}", ""
        problems = (f"{finding.check}: {finding.message}" for finding in self.findings if finding.status == "fail")
        detail = self.error or next(problems, "")
        if self.culprits:
            culprit = self.culprits[0]
            source = f" ({PurePath(culprit.source).name})" if culprit.source else ""
            head, detail = f"{head}, {culprit.cause} in {culprit.where}{source}", culprit.message
        if self.repair and self.repair.verified:
            kept = {"float32": self.repair.keep_float32, "bfloat16": self.repair.keep_bfloat16}
            fixes = [f"keep {', '.join(pins)} in {dtype}" for dtype, pins in kept.items() if pins]
            fixes += ["turn TensorFloat-32 off"] * self.repair.needs_true_float32
            change = (self.repair.override or "").partition("policy.keep_")[0].strip()
            tail = f"Fix: {' and '.join(filter(None, [change, *fixes]))}{'.' * bool(fixes)}"
        room = max(PYTEST_REPR_LIMIT - len(head) - len(tail) - 2, 40)
        return "\n".join(filter(None, [head, textwrap.shorten(detail, room, placeholder=" ..."), tail]))

    def __str__(self) -> str:
        lines = [f"{self.verdict.upper()}: {self.policy} on {self.device}, seed {self.seed}"]
        if self.extent:
            lines[0] += f" ({self.extent})"
        if self.error:
            lines.append(self.error)
        for culprit in self.culprits:
            source = f" ({culprit.source})" if culprit.source else ""
            lines.append(f"Culprit {culprit.where}{source}, {culprit.cause}: {culprit.message}")
        failed = [finding.check for finding in self.findings if finding.status == "fail"]
        if self.culprits:
            lines.append(f"Failed checks: {', '.join(failed)}")
        elif failed:
            lines.append("No culprit was found.")
        for finding in self.findings:
            is_told = self.culprits and finding.check != INCIDENT
            if finding.status == "warn" or (finding.status == "fail" and not is_told):
                place = f"{finding.where}: " if finding.where else ""
                lines.append(f"{finding.status.upper()}  {finding.check}  {place}{finding.message}")
        if self.repair:
            lines.append(f"Repair, {self.confirmation}:")
            lines.extend(f"  {line}" for line in self.repair.advice)
        if worth := self.worth():
            lines += [WORTH, *(f"  {line}" for line in worth)]
        return "\n".join(lines)


def plain(value: Any) -> Any:
    """`value` in JSON's own types, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Execution) else value
