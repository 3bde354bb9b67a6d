"""Observes each stage of one pass: its output, its gradient and the update of its state."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mpexp.engine import measures
from mpexp.engine.bench import Bench, Record, Scene
from mpexp.engine.floor import NUDGE, SHAKE, jitter
from mpexp.engine.judge import FLOOR_FACTOR
from mpexp.engine.limits import MIN_ERROR_TO_INVESTIGATE, ROUNDING, gradient_limit
from mpexp.engine.observers.coarse import beside_its_format
from mpexp.engine.observers.quantized import quantized_errors
from mpexp.engine.observers.stage_causes import StageExplainer
from mpexp.engine.observers.stage_errors import StageErrors
from mpexp.engine.stages import PairedPass, Result, StagePair, Way
from mpexp.errors import raise_if_out_of_memory, summarise
from mpexp.observations import LOSS, Doubt, Kind, Mechanism, Observation, Quantity, Replay, Unexamined
from mpexp.settings import Execution

SHAKES = 8
"""One of so many shakes tips a value that rounding tips, 19 times in 20."""
OUTPUTS = (Quantity.OUTPUT, Quantity.WEIGHTED_OUTPUT)


@dataclass(frozen=True)
class Measured:
    """One run of the candidate's stage."""

    result: Result
    scale: float
    """The loss scale that it ran at."""
    errors: dict[Quantity, float]
    matters: bool
    """Whether the output's error can move the loss."""
    floors: dict[Quantity, float]
    cost: float


class StageMeasurer:
    def __init__(self, bench: Bench, scene: Scene, paired: PairedPass) -> None:
        self.bench, self.scene, self.paired, self.format = bench, scene, paired, bench.evidence.format
        self.candidate_loss = paired.candidate_loss
        self.doubt = None if scene.snapshot.training else bench.inference_doubt
        self._loss_size = float(np.nanmax(np.abs([*bench.baseline.losses[:1], paired.reference_loss])))

    def observe_all(self) -> Iterator[Record]:
        for where, ways in self.paired.stages():
            yield from self._observe_first_way(where, ways)

    def _observe_first_way(self, where: str, ways: list[Way]) -> list[Record]:
        failure = ""
        for way in ways:
            try:
                records = self._observe(way())
            except Exception as error:
                raise_if_out_of_memory(error)
                failure = summarise(error)
                continue
            if records is not None:
                return records
        return [Unexamined(where, f"It cannot be run again. {failure}")]

    def _observe(self, pair: StagePair) -> list[Record] | None:
        """Gives None where another way must confirm what this one shows."""
        errors = StageErrors(pair, self.paired, self.scene.snapshot, self.format, self._loss_size)
        first = self._measure(pair, errors, pair.run_candidate)
        assert first is not None
        is_suspect = self._excess(first) > MIN_ERROR_TO_INVESTIGATE
        if is_suspect and pair.only_clears:
            return None
        if self._is_coarse(pair) and math.inf not in first.errors.values():
            (observation,) = self._observations(pair, first, {Quantity.COARSE_OUTPUT: first.errors[Quantity.OUTPUT]})
            return [beside_its_format(observation, pair, first.result)]
        quantized = quantized_errors(self.bench.evidence, pair, self.paired, first.result, first.errors, self.scene)
        if quantized:
            return [*self._observations(pair, first, *quantized)]
        if not is_suspect:
            return [*self._observations(pair, first, first.errors), *self._of_the_loss_scale(pair, first)]
        if self._is_random(pair, errors):
            return self._of_a_random_stage(pair, errors, first)
        return self._look_closer(pair, errors, first)

    def _is_coarse(self, pair: StagePair) -> bool:
        return self.bench.evidence.is_coarse and pair.holds_quantized

    def _measure(self, pair: StagePair, errors: StageErrors, run: Callable[[float], Result | None]) -> Measured | None:
        """Lowers the loss scale as the scaler would, until the gradient is finite or scaling cannot be the reason."""
        scale = self.scene.loss_scale
        result = run(scale)
        while result and result.gradients and errors.gradient(result) == math.inf and errors.output(result) < math.inf:
            sizes = np.abs(np.concatenate([*map(np.ravel, pair.incoming), *pair.reference.gradients]))
            if scale * sizes.max(initial=0, where=np.isfinite(sizes)) <= 1 / 16:
                break
            scale /= 16
            result = run(scale)
        if result is None:
            return None
        # At inference the loss's gradient costs a pass of its own, so it is fetched only for a suspect or for a rank.
        is_suspect = errors.output(result) > MIN_ERROR_TO_INVESTIGATE * self._limit(Quantity.OUTPUT)
        weighted = pair.place.kind != Kind.LOSS and (
            self.scene.snapshot.training or is_suspect or self._is_coarse(pair)
        )
        matters = not weighted or errors.moves_the_loss(result)
        return Measured(
            result, scale, errors.of(result, weighted), matters, {}, errors.cost(result) if weighted else 0.0
        )

    def _look_closer(self, pair: StagePair, errors: StageErrors, first: Measured) -> list[Record]:
        measured, kernel_error = self._with_floors(pair, errors, first), 0.0
        if self._excess(measured, only_own=True) > MIN_ERROR_TO_INVESTIGATE:
            # A GPU gives a kernel that adds up in half precision to whoever trains without XLA.
            run = partial(pair.run_with_wide_sums, as_xla=self.bench.baseline.execution == Execution.XLA)
            wide = self._measure(pair, errors, run)
            wide = wide and self._with_floors(pair, errors, wide)
            if wide and self._excess(wide, only_own=True) < self._excess(measured, only_own=True) / 2:
                kernel_error = max(measured.errors[Quantity.OUTPUT], measured.errors.get(Quantity.GRADIENT, 0.0))
                measured = wide
        explainer = StageExplainer(self.bench, self.paired, pair, errors, measured.scale)
        observations = explainer.explained(self._observations(pair, measured, measured.errors), bool(kernel_error))
        records: list[Record] = [*observations, *self._of_the_loss_scale(pair, measured)]
        if kernel_error:
            records.append(Observation(pair.place, self.scene.snapshot, Quantity.KERNEL, kernel_error))
        return records

    def _with_floors(self, pair: StagePair, errors: StageErrors, measured: Measured) -> Measured:
        weighted = Quantity.WEIGHTED_OUTPUT in measured.errors
        floors = errors.of(pair.run_rounded(self.format.name, measured.scale), weighted)
        error = measured.errors[Quantity.OUTPUT]
        is_beyond = max(MIN_ERROR_TO_INVESTIGATE * self._limit(Quantity.OUTPUT), 2 * floors[Quantity.OUTPUT]) < error
        jump = self._jump(pair, errors) if is_beyond and error < math.inf else None
        for quantity, moved in errors.of(jump, weighted).items() if jump else ():
            floors[quantity] = max(floors.get(quantity, 0.0), moved)
        # Where rounding alone gives a NaN there is no weighted figure, and the plain one says as much.
        return replace(measured, floors=dict.fromkeys(measured.errors, floors[Quantity.OUTPUT]) | floors)

    def _jump(self, pair: StagePair, errors: StageErrors) -> Result | None:
        """Gives a shaken float32 run whose output moved out of all proportion, as a sign, a top-k or a code book does.

        Any rounding tips a few such decisions, so they belong to the floor.
        """
        roundoff = self.format.roundoff

        def jittered(roundoffs: float, seed: int, backward: bool = False) -> Result:
            change = partial(jitter, size=roundoffs * roundoff, rng=np.random.default_rng(seed))
            return pair.run_changed(change, backward)

        slope = errors.output(jittered(NUDGE, 0)) / NUDGE
        in_proportion = FLOOR_FACTOR * SHAKE * max(slope, roundoff / 2)
        moves = {seed: errors.output(jittered(SHAKE, seed)) for seed in range(SHAKES)}
        jumps = [seed for seed, moved in moves.items() if in_proportion < moved < math.inf]
        return jittered(SHAKE, max(jumps, key=moves.__getitem__), backward=True) if jumps else None

    def _is_random(self, pair: StagePair, errors: StageErrors) -> bool:
        """Tells whether float32's stage gives another result each time that it gets the same values."""
        first = errors.output(pair.run_changed(lambda values: values))
        return first > self.format.roundoff and first != errors.output(pair.run_changed(lambda values: values))

    def _of_a_random_stage(self, pair: StagePair, stage_errors: StageErrors, measured: Measured) -> list[Record]:
        errors = {name: error if error == math.inf else 0.0 for name, error in measured.errors.items()}
        reason = "It draws unseeded random numbers, so only the finiteness of its results was compared."
        observations = self._observations(pair, replace(measured, errors=errors), errors)
        explainer = StageExplainer(self.bench, self.paired, pair, stage_errors, measured.scale)
        return [*explainer.explained(observations, False), Unexamined(pair.place.path, reason)]

    def _observations(
        self, pair: StagePair, measured: Measured, errors: dict[Quantity, float], mechanism: Mechanism | None = None
    ) -> list[Observation]:
        replay = self._describe(pair, measured)
        is_loss = pair.place.kind == Kind.LOSS
        values = [float(side.outputs[0].sum()) if is_loss else None for side in (pair.reference, measured.result)]
        return [
            Observation(
                pair.place,
                self.scene.snapshot,
                quantity,
                error,
                measured.floors.get(quantity),
                matters=measured.matters or quantity not in OUTPUTS,
                doubt=self.doubt or self._doubt(pair, quantity, errors),
                reference=values[0],
                candidate=values[1],
                mechanism=mechanism,
                replay=replay,
            )
            for quantity, error in errors.items()
        ]

    def _doubt(self, pair: StagePair, quantity: Quantity, errors: dict[Quantity, float]) -> Doubt | None:
        if quantity not in OUTPUTS:
            return None
        # An error is harm only if it is large both as a whole and where the loss depends on it.
        if errors[quantity] > min(errors.get(measure, math.inf) for measure in OUTPUTS):
            return Doubt.ONE_MEASURE
        if pair.place.kind != Kind.LOSS or errors[quantity] == math.inf:
            return None
        earlier = [one.error for one in self.bench.evidence.observed(Quantity.GRADIENT) if one.place == LOSS]
        gradients = [errors[Quantity.GRADIENT]] if Quantity.GRADIENT in errors else earlier
        return Doubt.VALUE_ALONE if gradients and max(gradients) <= self._limit(Quantity.GRADIENT) else None

    def _of_the_loss_scale(self, pair: StagePair, measured: Measured) -> Iterator[Observation]:
        snapshot, scale = self.scene.snapshot, self.scene.loss_scale
        if measured.scale < scale and measured.errors[Quantity.GRADIENT] < math.inf:
            yield Observation(pair.place, snapshot, Quantity.GRADIENT_OVERFLOW, math.inf, candidate=scale)
        if pair.has_backward and pair.half_output:
            gradients = np.concatenate([np.zeros(0), *map(np.ravel, pair.incoming)]), pair.reference.gradients[1]
            lost = max(measures.lost_share(gradient, scale, self.format) for gradient in gradients)
            yield Observation(pair.place, snapshot, Quantity.LOST_GRADIENT, lost, candidate=scale)

    def _describe(self, pair: StagePair, measured: Measured) -> Replay:
        exact = pair.reference.outputs
        roundoff = (self.bench.evidence.coarsest if self._is_coarse(pair) else self.format).roundoff
        in_roundoffs = {quantity: error / roundoff for quantity, error in measured.errors.items()}
        channel = measures.worst_channel(exact[0], measured.result.outputs[0]) if exact else None
        return Replay(
            pair.place.path,
            in_roundoffs[Quantity.OUTPUT],
            in_roundoffs.get(Quantity.GRADIENT),
            in_roundoffs.get(Quantity.STATE),
            *measures.value_range(exact, self.format),
            role=pair.place.kind,
            snapshot=self.scene.snapshot,
            sources=pair.sources,
            largest_input=pair.largest_input,
            worst_channel=channel[0] if channel else None,
            worst_channel_error=channel[1] / roundoff if channel else None,
            inside=pair.inside,
            cost=measured.cost,
        )

    def _limit(self, quantity: Quantity) -> float:
        roundoff = self.format.roundoff
        return gradient_limit(ROUNDING, roundoff) if quantity == Quantity.GRADIENT else ROUNDING * roundoff

    def _excess(self, measured: Measured, only_own: bool = False) -> float:
        """Gives the largest error that matters, as a multiple of its default limit."""
        excesses = [0.0]
        for quantity, error in measured.errors.items():
            explained = FLOOR_FACTOR * measured.floors.get(quantity, 0.0) if only_own else 0.0
            if (measured.matters or quantity not in OUTPUTS) and explained < math.inf:
                excesses.append(error / max(self._limit(quantity), explained))
        return max(excesses)
