"""What a calibration is asked to do, and which seeds it runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpexp.calibration.tolerance import Tolerance
from mpexp.errors import MpexpError
from mpexp.settings import EXECUTIONS, require_choice, require_integer

FEWEST_SETTING = 50
MOST_TRIALS = 10**7


@dataclass(frozen=True)
class Plan:
    trials: int = 3000
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    etol: float | None = None
    replay: int | None = None
    """The seed of one trial, to run in place of those that validate."""
    execution: str = "auto"

    def __post_init__(self) -> None:
        require_integer("trials", self.trials, 1, MOST_TRIALS)
        require_integer("seed", self.seed, 0, 2**32 - 1)
        require_choice("execution", self.execution, EXECUTIONS)
        if self.replay is not None:
            require_integer("replay", self.replay, 0, 2**64 - 1)
        if self.given() is None and self.etol is not None:
            raise MpexpError(
                f"etol={self.etol!r} is the share of elements that may be outside rtol and atol. Give those."
            )

    def given(self) -> Tolerance | None:
        if self.rtol is None and self.atol is None:
            return None
        return Tolerance(self.rtol or 0.0, self.atol or 0.0, self.etol or 0.0)

    # Each seed owns 2**32 trial seeds: the lower half validates and the upper half sets, so no two share a trial.
    def validating_seeds(self) -> Sequence[int]:
        return range(self.seed << 32, (self.seed << 32) + self.trials) if self.replay is None else [self.replay]

    def setting_seeds(self) -> Sequence[int]:
        first = (self.seed << 32) + 2**31
        return range(first, first + max(self.trials // 3, FEWEST_SETTING))
