"""Gives the observations of a suspect stage their mechanisms."""

import math
from dataclasses import replace
from functools import partial

from mpexp.engine.bench import Bench
from mpexp.engine.causes.explaining import NO_EXPERIMENT, explain, last_rounding
from mpexp.engine.causes.trace import Arrays
from mpexp.engine.judge import FLOOR_FACTOR, Judgement, judge, worst
from mpexp.engine.limits import StageLimits
from mpexp.engine.observers.stage_errors import StageErrors
from mpexp.engine.stages import PairedPass, StagePair, TracedStage
from mpexp.observations import NO_CAUSE, Kind, Mechanism, Observation, Quantity

ASPECTS = ((Quantity.OUTPUT, Quantity.WEIGHTED_OUTPUT), (Quantity.GRADIENT,), (Quantity.STATE,))


class StageExplainer:
    def __init__(self, bench: Bench, paired: PairedPass, pair: StagePair, errors: StageErrors, scale: float) -> None:
        self._bench, self._paired, self._pair, self._errors, self._scale = bench, paired, pair, errors, scale

    def explained(self, observations: list[Observation], ideal_kernels: bool) -> list[Observation]:
        """Blame takes a stage's first failure, so nothing after that needs an experiment."""
        evidence, limits = self._bench.evidence, StageLimits()
        mechanisms: dict[str, Mechanism] = {}
        has_failed = any(one.observation.place == self._pair.place for one in limits.failures(evidence))
        for aspect in ASPECTS:
            limited = ((one, limits.limit_of(one, evidence)) for one in observations if one.quantity in aspect)
            gravest = worst(judge(one, limit) for one, limit in limited if limit)
            if gravest and gravest.status != "pass" and not has_failed:
                mechanisms |= dict.fromkeys(aspect, self._mechanism(gravest, ideal_kernels))
                has_failed = gravest.fails
        unexplained = Mechanism(NO_CAUSE, NO_EXPERIMENT, self._pair.definition)
        return [replace(one, mechanism=mechanisms.get(one.quantity, unexplained)) for one in observations]

    def _mechanism(self, judged: Judgement, ideal_kernels: bool) -> Mechanism:
        pair, observation = self._pair, judged.observation
        hidden = pair.hidden_input
        if hidden and self._errors.output(pair.run_changed(lambda values: values)) > observation.error / FLOOR_FACTOR:
            return hidden
        if not judged.is_own and pair.whole and pair.place.kind == Kind.BLOCK:
            return Mechanism(NO_CAUSE, NO_EXPERIMENT, pair.definition)
        traced = pair.traced(observation.quantity == Quantity.GRADIENT, self._scale)
        error_of = partial(self._error_in, traced, Quantity(observation.quantity))
        found = explain(traced.trace, observation.error, error_of, ideal_kernels=ideal_kernels)
        before = () if judged.is_own else tuple(self._roundings_before())
        return replace(found, source=found.source or pair.definition, where=None, before=before)

    def _error_in(self, traced: TracedStage, quantity: Quantity, arrays: Arrays) -> float:
        errors = self._errors.of(traced.result_of(arrays), quantity == Quantity.WEIGHTED_OUTPUT)
        # A NaN has no weighted figure.
        error = errors.get(quantity, errors[Quantity.OUTPUT])
        return math.inf if math.isnan(error) else error

    def _roundings_before(self) -> list[tuple[str, Mechanism]]:
        """Names the operation that gave each input its last rounding, in the layer that it comes from."""
        found = []
        for where in self._pair.sources:
            with self._bench.examining(f"{where}/operations", "They could not be traced."):
                producer = self._paired.last_call(where)
                if producer and producer.half_output:
                    rounding = last_rounding(producer.traced(False, 1.0).trace(True))
                    found += [(where, rounding)] if rounding else []
        return found
