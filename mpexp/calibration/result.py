"""The result of a calibration. Importing this loads no framework."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from mpexp.calibration.tolerance import ACCEPTED_FLAKE_RATE, Mismatch, Tolerance, flake_rate_bound
from mpexp.report import SCHEMA_VERSION, Finding, plain
from mpexp.settings import Execution

OUTPUT = "output"
LISTED_SEEDS = 20

Condition = Literal["calibrated", "ill-conditioned", "inaccurate", "not finite"]
Judgement = Literal["sound", "flaky", "too loose"]


def gradient_name(array: str) -> str:
    return f"gradient/{array}"


@dataclass(frozen=True)
class Quantity:
    """The output or one gradient, over the trials that set the tolerance.

    Its figures are the largest `|difference| / (scale + |reference|)` of any element, in roundoffs of `dtype`.
    """

    condition: Condition
    dtype: str
    scale: float
    """The reference's typical size: its root mean square."""
    error: float
    sensitivity: float
    """How far the reference itself moves when the inputs are rounded."""
    limit: float
    worst_seed: int
    covering: Tolerance | None
    """The tolerance that these trials call for, however large."""

    @property
    def tolerance(self) -> Tolerance | None:
        return self.covering if self.condition == "calibrated" else None


@dataclass(frozen=True)
class Validation:
    """How a tolerance fared on fresh trials. An excess is a difference over its allowance, and fails above 1."""

    seeds: np.ndarray
    excess: dict[str, np.ndarray]
    """The layer's excess in each trial, by quantity."""
    mutant_excess: dict[str, np.ndarray]

    @property
    def worst_excess(self) -> np.ndarray:
        return np.max(list(self.excess.values()), axis=0)

    @property
    def failed_seeds(self) -> list[int]:
        return self.seeds[self.worst_excess > 1].tolist()

    @property
    def flake_rate_bound(self) -> float:
        return flake_rate_bound(len(self.failed_seeds), len(self.seeds))

    @property
    def flaky(self) -> bool:
        return bool(self.failed_seeds) and self.flake_rate_bound > ACCEPTED_FLAKE_RATE

    @property
    def mutants(self) -> dict[str, float]:
        """Gives the share of trials on which each planted bug was caught."""
        return {name: float(np.mean(excess > 1)) for name, excess in self.mutant_excess.items()}

    def to_dict(self) -> dict[str, Any]:
        failed = self.failed_seeds
        return {
            "failed_trials": len(failed),
            "failed_seeds": failed[:LISTED_SEEDS],
            "flake_rate": len(failed) / len(self.seeds),
            "flake_rate_bound": self.flake_rate_bound,
            "mutants": self.mutants,
        }


@dataclass(frozen=True)
class Given:
    """A tolerance that the user proposed for the output."""

    tolerance: Tolerance
    judgement: Judgement
    validation: Validation
    missed: tuple[str, ...]
    """The planted bugs that it catches less often than a measured tolerance."""


@dataclass(frozen=True)
class Failure:
    seed: int
    quantity: str
    dtype: str
    mismatch: Mismatch
    cause: str | None

    def lines(self) -> list[str]:
        first, *rest = self.mismatch.lines()
        heading = f"Seed {self.seed}, {self.quantity} in {self.dtype}: {first}"
        return [heading, *rest, *filter(None, [self.cause]), f"To run this trial alone, add replay={self.seed}"]


@dataclass(frozen=True, repr=False)
class Calibration:
    operator: str
    policy: str
    seed: int
    trials: int
    """The number of trials that validate the tolerance. `setting_trials` others set it."""
    device: str
    backend: str
    execution: Execution | None = None
    setting_trials: int = 0
    quantities: dict[str, Quantity] = field(default_factory=dict)
    validation: Validation | None = None
    """How the recommended tolerances fared on fresh trials. It is None if the output has no tolerance."""
    given: Given | None = None
    findings: tuple[Finding, ...] = ()
    failures: tuple[Failure, ...] = ()
    accumulation: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """The error of long sums on this device in roundoffs, by operation and execution mode."""
    replayed: dict[str, np.ndarray] = field(default_factory=dict)
    """The arrays of a replayed trial."""
    error: str | None = None
    """Why the calibration could not run."""

    @property
    def verdict(self) -> Literal["pass", "fail", "error"]:
        if self.error is not None:
            return "error"
        return "fail" if any(finding.status == "fail" for finding in self.findings) else "pass"

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def tolerances(self) -> dict[str, Tolerance]:
        """Gives the tolerance of `output` and of each `gradient/<array>` that can be given one."""
        return {name: one.tolerance for name, one in self.quantities.items() if one.tolerance}

    @property
    def tolerance(self) -> Tolerance | None:
        return self.tolerances.get(OUTPUT)

    @property
    def flake_rate_bound(self) -> float | None:
        return self.validation.flake_rate_bound if self.validation else None

    @property
    def mutants(self) -> dict[str, float]:
        return self.validation.mutants if self.validation else {}

    def to_dict(self) -> dict[str, Any]:
        """Gives the content of `calibration.json`."""

        def pair(tolerance: Tolerance | None) -> dict[str, float] | None:
            return {"rtol": tolerance.rtol, "atol": tolerance.atol} if tolerance else None

        named = ("operator", "policy", "seed", "verdict", "error", "device", "backend", "execution", "trials")
        unvalidated = dict.fromkeys(("failed_trials", "failed_seeds", "flake_rate", "flake_rate_bound"))
        figures = ("condition", "dtype", "scale", "error", "sensitivity", "limit")
        given = self.given
        return plain(
            {
                "schema_version": SCHEMA_VERSION,
                **{name: getattr(self, name) for name in (*named, "setting_trials")},
                "tolerance": pair(self.tolerance),
                **(self.validation.to_dict() if self.validation else {**unvalidated, "mutants": {}}),
                "quantities": {
                    name: {"tolerance": pair(one.tolerance), **{key: getattr(one, key) for key in figures}}
                    for name, one in self.quantities.items()
                },
                "given": given
                and {**asdict(given.tolerance), "judgement": given.judgement, **given.validation.to_dict()},
                "findings": [asdict(finding) for finding in self.findings],
                "failures": [asdict(failure) for failure in self.failures],
                "accumulation": self.accumulation,
            }
        )

    def __repr__(self) -> str:
        """Gives prose, because pytest shows an assertion's message through `repr`."""
        lines = [f"{self.verdict.upper()}: {self.operator} under {self.policy} on {self.device}, seed {self.seed}"]
        lines += filter(None, [self.error])
        lines += (f"{name}: {tolerance}" for name, tolerance in self.tolerances.items())
        for finding in self.findings:
            if finding.status != "pass" or finding.where is None:
                place = f"{finding.where}: " if finding.where else ""
                lines.append(f"{finding.status.upper()}  {finding.check}  {place}{finding.message}")
        return "\n".join([*lines, *(line for failure in self.failures for line in failure.lines())])
