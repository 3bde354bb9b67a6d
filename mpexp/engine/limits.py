"""The default limits. conf/checks gives the reason for each.

The checks start from them, and the observers use them to decide what deserves a closer look. So what is observed never
depends on which checks are chosen.
"""

import math
from dataclasses import dataclass

from mpexp.engine.judge import FLOOR_FACTOR, Judgement, Limit, judge
from mpexp.evidence import Evidence
from mpexp.observations import STAGES, Kind, Observation, Quantity

ROUNDING = 16.0
"""Up to this many roundoffs, rounding explains an error."""
HARM = 32.0
"""Beyond this many roundoffs, a stage's own error is harm in itself."""
GROSS = 0.5
"""A relative error of a half leaves one correct bit."""
PREDICTION = 0.125
"""A prediction that is off by this share of its spread keeps three correct bits."""
METRIC = 0.02
"""A metric may differ from float32's by this share."""
DISAGREEMENT = METRIC
"""In a coarse format this share of the predictions may plainly change, which moves an accuracy by as much at most."""
SCANNED_LOSS = 0.05
"""At the same weights, a coarse format may raise a loss or a perplexity by this share, as a sweep allows over seeds."""
DRIFT = 0.25
"""A state that is off by this share of its change keeps two correct bits."""
OWN_UPDATE = Limit(DRIFT, DRIFT)
"""An optimizer is held to the same share of its update."""
MIN_ERROR_TO_INVESTIGATE = 0.5
"""An error gets a floor and a cause only once it is this share of its default limit."""


def deserves_a_look(error: float, limit: float) -> bool:
    return not error <= MIN_ERROR_TO_INVESTIGATE * limit


def gradient_limit(roundoffs: float, roundoff: float) -> float:
    """Rounding moves about one value in 1/roundoff across a kink such as ReLU's, which changes its whole gradient."""
    return math.sqrt(roundoffs * roundoff)


def unusual_error(usual: float, factor: float = FLOOR_FACTOR) -> float:
    """Gives the error beyond which a layer loses far more than its coarse format explains.

    That is a few times the usual error. With four bits this would be most of the output, and a quarter more suffices.
    """
    return min(factor * usual, usual + DRIFT)


@dataclass(frozen=True)
class StageLimits:
    """The limits of a stage that is replayed alone."""

    limit: float = ROUNDING
    """Beyond this many roundoffs a stage is a suspect."""
    fail_limit: float = HARM
    """Beyond this many roundoffs a stage's own output error fails."""
    floor_factor: float = FLOOR_FACTOR
    """An error is a stage's own once it is this many times what rounding its inputs and weights explains."""
    gross: float = GROSS
    """A relative error beyond this fails whatever its origin."""

    def judge(self, evidence: Evidence) -> list[Judgement]:
        """Judges every observation of a stage, in the order of the snapshots and then of the stages."""
        stages = (one for one in evidence.observations if one.place.kind in STAGES and one.replay)
        limits = ((one, self.limit_of(one, evidence)) for one in stages)
        return [judge(observation, limit) for observation, limit in limits if limit]

    def suspects(self, evidence: Evidence) -> list[Judgement]:
        """Gives the errors that are beyond rounding, whether or not they fail."""
        return [one for one in self.judge(evidence) if one.status != "pass"]

    def failures(self, evidence: Evidence) -> list[Judgement]:
        return [one for one in self.judge(evidence) if one.fails]

    def limit_of(self, observation: Observation, evidence: Evidence) -> Limit | None:
        """Gives None for a quantity that another check holds to its limit."""
        roundoff = evidence.format.roundoff
        match observation.quantity:
            case Quantity.OUTPUT | Quantity.WEIGHTED_OUTPUT | Quantity.COLUMN:
                # A block magnifies its layers' rounding as any deep network does, so only its own error counts.
                gross = None if observation.place.kind in (Kind.BLOCK, Kind.MODEL) else self.gross
                return Limit(self.limit * roundoff, self.fail_limit * roundoff, gross, self.floor_factor)
            case Quantity.GRADIENT:
                return Limit(gradient_limit(self.limit, roundoff), self.gross, None, self.floor_factor)
            case Quantity.STATE:
                # The harm of a poor update shows only over many steps.
                return Limit(self.limit * roundoff, floor_factor=self.floor_factor)
            case Quantity.RANGE if evidence.quantization:
                # A product of two quantized values is off by two roundoffs at most.
                return Limit(2 * evidence.quantization.roundoff, self.gross)
            case Quantity.RANGE_IN_A_ROW:
                return Limit(self.gross, self.gross)
            case Quantity.VARIATION | Quantity.QUANTIZED_GRADIENT:
                # Their rounding is expected, and only training can tell what it costs.
                return Limit(self.gross)
            case Quantity.COARSE_OUTPUT:
                # Its floor is what the format costs an ordinary layer. Only the outcome tells whether more is harm.
                return Limit(unusual_error(observation.floor or 0.0, self.floor_factor), floor_factor=1.0)
        return None


def step_limit(quantity: str, evidence: Evidence, limits: StageLimits) -> Limit:
    """Holds a whole step's loss, gradient or update to the limits of a stage."""
    roundoff = evidence.format.roundoff
    if evidence.quantization:
        # One product of quantized values is off by up to two roundoffs, which then counts as plain rounding.
        roundoff = 2 * evidence.coarsest.roundoff / ROUNDING
    if quantity == Quantity.STEP_LOSS:
        return Limit(limits.limit * roundoff, limits.fail_limit * roundoff)
    return Limit(gradient_limit(limits.limit, roundoff), limits.gross)


def pipeline_limit(evidence: Evidence) -> Limit:
    limit = PREDICTION if evidence.is_scan else evidence.loss_margin
    return Limit(limit, limit)


def loss_suffers(evidence: Evidence, margin: float) -> bool:
    """Tells whether a loss ends beyond the margin, by more than run-to-run noise."""
    limit = Limit(margin, margin)
    return any(judge(one, limit).fails for one in evidence.observed(Quantity.FINAL_LOSS))
