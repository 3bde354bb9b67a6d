"""The result of an audit."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mpexp.evidence import Evidence, Unexamined
from mpexp.formats.precisions import INTEGER_MODES
from mpexp.parts.edits import Patch
from mpexp.reports.audit.brief import gist
from mpexp.reports.audit.composer import audit_document
from mpexp.reports.wording import share_text as share_text
from mpexp.reports.writers.markdown import markdown
from mpexp.reports.writers.text import plain_text
from mpexp.settings import Execution, Policy
from mpexp.worth import Cost

SCHEMA_VERSION = 1
TRAINING = "training"
"""A scan lists this among the places that it did not examine."""
INCIDENT = "incident"
"""The finding that tells which step of a run was diagnosed."""
FINAL_SCAN = "final_scan"
"""The finding that tells how a training's weights did in a scan."""

Status = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    """One of `pass`, `warn`, `fail` and `skip`."""
    message: str
    value: float | None = None
    limit: float | None = None
    where: str | None = None


def failed_checks(findings: Iterable[Finding]) -> list[str]:
    """Names each failed check once, in the order of the findings."""
    return list(dict.fromkeys(finding.check for finding in findings if finding.status == "fail"))


@dataclass(frozen=True)
class Culprit:
    where: str
    cause: str
    """The name of one of the causes."""
    message: str
    source: str | None = None
    """`file:line` in the user's code."""
    created_at: str | None = None
    """The user's `file:line` that made the layer, the loss or the optimizer."""
    remedy: str | None = None
    """What to change, where the cause calls for something else than float32."""

    @property
    def section(self) -> str:
        """Gives the anchor of the cause in docs/causes.md."""
        return self.cause.replace(" ", "-")


@dataclass(frozen=True)
class TradePoint:
    """How a coarse format does once some layers are left out of it."""

    left_out: int
    share: float
    """The share that stays in the format: of the weights under a policy for serving, and else of the multiply-adds."""
    harm: float
    """The worst measure of the outcome, as a multiple of its margin."""
    holds: bool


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
    change: str | None = None
    """The override that changes the policy or the loss scale, without the pins."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Those of the training that confirmed it. Under a policy for serving, it holds `weight_bytes`."""
    losses: tuple[float, ...] = ()
    """That training's loss curve."""
    predictions: str | None = None
    """How `predict` did in the scan that confirmed it."""
    curve: tuple[TradePoint, ...] = ()
    """The points that the search measured in a coarse format, from the largest share down."""


@dataclass(frozen=True)
class Coverage:
    """What the verdict is about."""

    work_share: float | None
    """The share of the multiply-adds that ran in the policy's dtype. None if they were not counted."""
    rows: int
    """The rows whose predictions were compared."""
    unexamined: tuple[Unexamined, ...] = ()
    """Each part that was not examined, with its `where` and `reason`."""
    origin: str | None = None
    """The call of a script that was examined."""
    weight_share: float | None = None
    """The share of the weights that a policy for serving quantized."""

    @property
    def unexamined_places(self) -> list[str]:
        """Training comes first, since it is the most that can be missing."""
        return sorted((one.where for one in self.unexamined), key=lambda where: where != TRAINING)


@dataclass(frozen=True)
class Safe:
    """The policy that passed, or with which a repair did."""

    policy: Policy
    patch: Patch | None
    """What makes the user's files run under it."""


@dataclass(frozen=True, repr=False)
class Report:
    verdict: Literal["pass", "fail", "error"]
    """One of `pass`, `fail` and `error`."""
    policy: str
    seed: int
    device: str
    backend: str | None = None
    execution: Execution | None = None
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    """The metrics of each side, under `baseline` and `candidate`."""
    findings: tuple[Finding, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    """The likely causes of a failure, the most likely first."""
    repair: Repair | None = None
    error: str | None = None
    """Why the audit could not run, when the verdict is `error`."""
    run_id: str | None = None
    baseline_run_id: str | None = None
    evidence: Evidence | None = field(default=None, compare=False)
    coverage: Coverage | None = None
    """What the verdict covers. It is None where nothing was compared with float32."""
    cost: Cost | None = None
    keep_float32: tuple[str, ...] = ()
    keep_bfloat16: tuple[str, ...] = ()
    """With `keep_float32`, the pins on which the verdict rests. A repair has its own."""
    safe: Safe | None = field(default=None, compare=False)
    """Like the evidence, it is not stored."""
    recipe: dict[str, Any] | None = None
    """The keys of the recipe, if the policy was emulated."""

    def under(self, policy: Policy) -> "Report":
        """Adds what the policy's name leaves open."""
        recipe = policy.recipe.to_dict() if policy.recipe else None
        return replace(self, keep_float32=policy.keep_float32, keep_bfloat16=policy.keep_bfloat16, recipe=recipe)

    @property
    def emulated(self) -> bool:
        return self.recipe is not None

    @property
    def is_coarse(self) -> bool:
        return self.emulated or self.policy in INTEGER_MODES

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def failed_checks(self) -> list[str]:
        return failed_checks(self.findings)

    @property
    def is_scan(self) -> bool:
        return self.coverage is not None and any(one.where == TRAINING for one in self.coverage.unexamined)

    @property
    def is_diagnosis(self) -> bool:
        return any(finding.check == INCIDENT for finding in self.findings)

    @property
    def confirmation(self) -> str:
        """The phrase says how the repair was confirmed."""
        if not (self.repair and self.repair.verified):
            return "not confirmed"
        if self.is_scan or FINAL_SCAN in self.failed_checks:
            how = "a scan"
        elif self.is_diagnosis:
            how = "replaying the incident"
        else:
            how = "training"
        condition = ", but only with TensorFloat-32 off" if self.repair.needs_true_float32 else ""
        return f"confirmed by {how}{condition}"

    def to_dict(self) -> dict[str, Any]:
        """Gives the content of `report.json`: strict JSON, with None for a non-finite number."""
        fields = {name: value for name, value in vars(self).items() if name not in ("evidence", "safe")}
        fields["findings"] = [asdict(finding) for finding in self.findings]
        fields["culprits"] = [asdict(one) | {"manual": f"docs/causes.md#{one.section}"} for one in self.culprits]
        fields["repair"] = self.repair and asdict(self.repair)
        fields["coverage"] = self.coverage and asdict(self.coverage)
        fields["cost"] = self.cost and asdict(self.cost)
        return plain({"schema_version": SCHEMA_VERSION, **fields, "emulated": self.emulated})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes report.json, report.html and report.md into the folder, which is made if need be."""
        from mpexp.reports.writers.html import page

        place, document = Path(folder).expanduser(), audit_document(self)
        files = {"json": json.dumps(self.to_dict(), indent=2) + "\n", "html": page(document), "md": markdown(document)}
        place.mkdir(parents=True, exist_ok=True)
        for suffix, text in files.items():
            (place / f"report.{suffix}").write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        return gist(self)

    def __str__(self) -> str:
        return plain_text(audit_document(self))

    def _repr_html_(self) -> str:
        """A notebook shows the report as its page."""
        from mpexp.reports.writers.html import framed_page

        return framed_page(audit_document(self))


def plain(value: Any) -> Any:
    """Gives `value` in JSON's own types, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Execution) else value
