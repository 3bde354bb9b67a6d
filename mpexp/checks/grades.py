"""Grades the replays: which errors are beyond rounding, whose they are, and which are harm in themselves."""

import math
from dataclasses import dataclass

from mpexp.evidence import FLOOR_FACTOR, Evidence, Float8Loss, Replay, Split
from mpexp.numerics.formats import E4M3, format_of


@dataclass(frozen=True)
class Grade:
    """One error that is beyond rounding."""

    replay: Replay
    aspect: str
    """`output`, `gradient` or `state`."""
    value: float
    limit: float
    own: bool
    """False where the stage only magnifies the rounding of its inputs and weights."""
    fails: bool
    """Whether it is harm in itself. Otherwise the stage is a suspect, and training decides."""
    told: str | None = None
    """For a float8 layer, the error in words, since roundoffs of the format around it would mislead."""

    @property
    def message(self) -> str:
        subject = {"output": "The output", "gradient": "The gradient", "state": "The state update"}[self.aspect]
        if self.told:
            return f"{self.told} {self.replay.probe}."
        if self.value == math.inf:
            return f"{subject} is not finite {self.replay.probe}, although it is in float32."
        return f"{subject} is {self.value:,.0f} roundoffs from float32 {self.replay.probe} (limit {self.limit:,.0f})."


@dataclass(frozen=True)
class LayerLimits:
    limit: float = 16.0
    """Roundoffs beyond which a stage is a suspect."""
    fail_limit: float = 32.0
    """Roundoffs beyond which a stage's own output error fails."""
    floor_factor: float = FLOOR_FACTOR
    """An error is a stage's own once it is this many times what rounding its inputs and weights explains."""
    gross: float = 0.5
    """A relative error that fails whatever its origin."""

    def failures(self, evidence: Evidence) -> list[Grade]:
        return [grade for grade in self.grades(evidence) if grade.fails]

    def ruins_input(self, evidence: Evidence) -> bool:
        """Whether the cast of the data costs a column most of its variation."""
        errors = (replay.worst_channel_error or 0 for replay in evidence.measurements if replay.role == "input")
        return any(self.gross < error * evidence.format.roundoff < math.inf for error in errors)

    def grades(self, evidence: Evidence) -> list[Grade]:
        """In the order of the probes, and within one in the order the stages finish."""
        roundoff = evidence.format.roundoff
        found = (
            self._float8(replay, replay.float8, roundoff)
            if replay.float8
            else self._output(replay, roundoff) or self._gradient(replay, roundoff) or self._state(replay, roundoff)
            for replay in evidence.measurements
        )
        return [grade for grade in found if grade]

    def _float8(self, replay: Replay, loss: Float8Loss, roundoff: float) -> Grade | None:
        """Its rounding is expected, and only training can tell what that costs. What its range loses is not."""
        # A product of two e4m3 values is off by two roundoffs at most.
        rounding = 2 * format_of(E4M3).roundoff
        lost, gradient = "The range of float8 costs the output {:.0%} of its", (replay.gradient_error or 0) * roundoff
        for aspect, share, limit, is_harm, told in (
            ("output", loss.typical, self.gross, True, f"{lost} median row"),
            ("output", loss.worst, self.gross, True, f"{lost} worst row"),
            ("output", loss.typical, rounding, False, f"{lost} median row"),
            ("output", loss.variation, self.gross, False, "The output is off by {:.0%} of how much it varies"),
            # e5m2 adds 1/8. A roundoff of the values cross a kink such as ReLU's, which adds its root, 1/4.
            ("gradient", gradient, self.gross, False, "The gradient is off by {:.0%} of its size"),
        ):
            if share > limit:
                fails = is_harm and replay.decisive
                return Grade(replay, aspect, share / roundoff, limit / roundoff, True, fails, told.format(share))
        return None

    def _output(self, replay: Replay, roundoff: float) -> Grade | None:
        if replay.negligible:
            return None
        error = replay.output_error
        weighted = error if replay.weighted_error is None else replay.weighted_error
        # An error is harm only if it is large both as a whole and where the loss depends on it.
        felt = min(error, weighted)
        if self._is_own(replay.output_split, self.limit):
            fails = min(felt, replay.output_split.own) > self.fail_limit  # type: ignore[union-attr]
            if max(error, weighted) > self.limit:
                return Grade(replay, "output", error, self.limit, True, fails and replay.decisive)
        # A block magnifies its layers' rounding as any deep network does, so only its own error counts.
        if felt == math.inf or (replay.role not in ("block", "model") and max(error, weighted) > self.limit):
            fails = felt * roundoff > self.gross and replay.decisive
            return Grade(replay, "output", error if error > self.limit else weighted, self.limit, False, fails)
        return None

    def _gradient(self, replay: Replay, roundoff: float) -> Grade | None:
        # Rounding moves about one value in 1/roundoff across a kink such as ReLU's, which changes its whole gradient.
        limit = math.sqrt(self.limit / roundoff)
        error, split = replay.gradient_error, replay.gradient_split
        own = self._is_own(split, limit)
        if error is None or not (own or error == math.inf) or error <= limit:
            return None
        return Grade(replay, "gradient", error, limit, own, error * roundoff > self.gross)

    def _state(self, replay: Replay, roundoff: float) -> Grade | None:
        error = replay.state_error
        if error is None or error <= self.limit:
            return None
        return Grade(replay, "state", error, self.limit, True, error == math.inf)

    def _is_own(self, split: Split | None, limit: float) -> bool:
        return split is not None and split.own > max(limit, self.floor_factor * split.floor)
