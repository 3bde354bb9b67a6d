"""The answer of a sweep: a verdict for each policy under each combination of the other keys."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from mpexp.report import SCHEMA_VERSION, plain
from mpexp.sweeps.comparison import Comparison, compare
from mpexp.sweeps.groups import group
from mpexp.sweeps.outcome import EXIT_STATUS, Outcome, worst
from mpexp.sweeps.ranking import Ranking, metrics_of, rank
from mpexp.sweeps.recommendation import Recommendation, best_emulated, recommend
from mpexp.sweeps.roster import NOT_FINISHED
from mpexp.worth import CPU_TIMINGS


@dataclass(frozen=True)
class Summary:
    comparisons: tuple[Comparison, ...]
    margin: float
    notes: tuple[str, ...] = ()
    run_id: str | None = None
    ranking: Ranking | None = None
    """The ranking of the comparisons that neither failed nor lack a job."""
    missing: tuple[str, ...] = ()
    """The jobs of a sweep that was cut short."""

    @property
    def verdict(self) -> str:
        return "error" if self.missing else worst(comparison.verdict for comparison in self.comparisons)

    @cached_property
    def recommendation(self) -> Recommendation | None:
        return None if self.missing else recommend(self.comparisons, self.margin)

    @cached_property
    def best_emulated(self) -> Recommendation | None:
        return None if self.missing else best_emulated(self.comparisons, self.margin)

    @property
    def task(self) -> str:
        return self.comparisons[0].outcomes[0].task

    @property
    def policies(self) -> dict[str, str]:
        """Gives each policy's worst verdict."""
        names = dict.fromkeys(comparison.policy for comparison in self.comparisons)
        return {name: worst(one.verdict for one in self.comparisons if one.policy == name) for name in names}

    def exit_status(self, strict: bool) -> int:
        return EXIT_STATUS["fail" if strict and self.verdict == "inconclusive" else self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """Gives the content of `summary.json`."""
        return plain(
            {
                "schema_version": SCHEMA_VERSION,
                "verdict": self.verdict,
                "recommendation": self.recommendation and asdict(self.recommendation),
                "best_emulated": self.best_emulated and asdict(self.best_emulated),
                "margin": self.margin,
                "run_id": self.run_id,
                "comparisons": [comparison.to_dict() for comparison in self.comparisons],
                "policies": {name: {"verdict": verdict} for name, verdict in self.policies.items()},
                "notes": self.notes,
                "ranking": self.ranking and asdict(self.ranking),
                "missing": self.missing,
            }
        )


def summarise(
    outcomes: Sequence[Outcome],
    margin: float,
    notes: Iterable[str] = (),
    run_id: str | None = None,
    rank_by: tuple[str | None, str] = (None, "auto"),
    unnamed: Iterable[str] = (),
) -> Summary:
    """Summarises a sweep's outcomes.

    `rank_by` is a metric and its mode. `unnamed` describes missing jobs of which there is not even a roster.
    """
    groups = group(outcomes)
    comparisons = tuple(compare(one, margin) for one in groups)
    sound = [one for one, result in zip(groups, comparisons, strict=True) if result.verdict not in ("fail", "error")]
    ranking, cautions = rank(sound, *rank_by)
    missing = dict.fromkeys(one.name for each in groups for one in each.outcomes if one.report.error == NOT_FINISHED)
    timed_on_cpu = any(one.conditions.get("device") == "cpu" and "step_seconds" in metrics_of(one) for one in outcomes)
    notes = (*notes, *cautions)
    if timed_on_cpu:
        notes += (CPU_TIMINGS,)
    return Summary(comparisons, margin, notes, run_id, ranking, (*missing, *unnamed))
