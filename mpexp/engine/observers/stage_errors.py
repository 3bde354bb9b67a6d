"""How far one run of a stage is from another, as shares of each quantity's yardstick."""

import math
from functools import cached_property

import numpy as np

from mpexp.engine import measures
from mpexp.engine.stages import PairedPass, Result, StagePair
from mpexp.formats.closeness import relative_error
from mpexp.formats.floats import Format
from mpexp.observations import Kind, Quantity, Snapshot


class StageErrors:
    def __init__(self, pair: StagePair, paired: PairedPass, snapshot: Snapshot, format_: Format, loss_size: float):
        """An error in a loss is held against `loss_size`, since a loss near zero would make any error look large."""
        self._pair, self._paired, self._snapshot = pair, paired, snapshot
        self._format, self._loss_size = format_, loss_size
        self._latest: tuple[Result, measures.Influence | None] | None = None

    def of(self, result: Result, weighted: bool) -> dict[Quantity, float]:
        """Gives the errors that the stage has. The weighted one needs the loss's gradient."""
        errors = {Quantity.OUTPUT: self.output(result)}
        influence = self._influence(result) if weighted else None
        if influence is not None:
            errors[Quantity.WEIGHTED_OUTPUT] = max(influence.weighted, self._added_loss(result))
        if result.gradients:
            errors[Quantity.GRADIENT] = self.gradient(result)
        if self._pair.reference.state:
            errors[Quantity.STATE] = self._state(result)
        return errors

    def output(self, result: Result) -> float:
        reference, size = self._pair.reference, self._loss_size
        is_loss = self._pair.place.kind == Kind.LOSS
        least = [size if is_loss else self._usual_row(output) for output in reference.outputs]
        exact = [*map(self._in_focus, reference.outputs), reference.added_loss]
        found = [*map(self._in_focus, result.outputs), result.added_loss]
        if not self._pair.whole and math.isfinite(self._paired.candidate_loss):
            found = [measures.without_masks(*both, self._format) for both in zip(exact, found, strict=True)]
        return measures.worst_error(exact, found, [*least, size])

    def gradient(self, result: Result) -> float:
        return measures.worst_error(self._pair.reference.gradients, result.gradients, self._unit_gradients)

    def moves_the_loss(self, result: Result) -> bool:
        """Tells whether the output's error can move the loss by a roundoff. Where that is unknown, it can."""
        influence = self._influence(result)
        if influence is None:
            return True
        # A row in focus is known to come out wrong, however little the loss makes of it.
        allowed = self._format.roundoff * abs(self._paired.reference_loss) if self._snapshot.row is None else 0.0
        return not (influence.moved <= allowed and self._added_loss(result) <= self._format.roundoff)

    def cost(self, result: Result) -> float:
        """Estimates what the output's error costs the loss."""
        influence = self._influence(result)
        return influence.cost if influence else 0.0

    def _influence(self, result: Result) -> measures.Influence | None:
        if self._latest is None or self._latest[0] is not result:
            self._latest = result, self._measure_influence(result)
        return self._latest[1]

    def _measure_influence(self, result: Result) -> measures.Influence | None:
        pair = self._pair
        # An infinity that the loss does not depend on, such as a mask, is harmless only while nothing turns it to NaN.
        if not math.isfinite(self._paired.candidate_loss) and self.output(result) == math.inf:
            return None
        # An index has no gradient, so it must be exact.
        outputs = zip(pair.float_outputs, pair.reference.outputs, result.outputs, strict=True)
        counted = [(exact, found) for is_float, exact, found in outputs if is_float or not np.array_equal(exact, found)]
        if len(pair.incoming) != len(counted):
            return None
        sides = [exact for exact, _ in counted], [found for _, found in counted], pair.incoming
        return measures.influence(*(list(map(self._in_focus, side)) for side in sides))

    def _added_loss(self, result: Result) -> float:
        return relative_error(self._pair.reference.added_loss, result.added_loss, self._loss_size)

    def _state(self, result: Result) -> float:
        exact, found = self._pair.reference.state, result.state
        sizes = {index: np.zeros_like(change) for index, change in (exact | found).items()}
        changes = [np.concatenate([side.get(index, zero) for index, zero in sizes.items()]) for side in (exact, found)]
        return relative_error(changes[0], changes[1])

    def _in_focus(self, array: np.ndarray) -> np.ndarray:
        """Keeps only the snapshot's row, if it has one, whose error the rest of the batch would dilute."""
        row = self._snapshot.row
        return array[row : row + 1] if row is not None and array.shape[:1] == (self._paired.rows,) else array

    def _usual_row(self, output: np.ndarray) -> float:
        """Gives the norm that a single row's error is held against, so that a row near zero does not look ruined."""
        if self._in_focus(output) is output:
            return 0.0
        return float(np.median(np.linalg.norm(output.reshape(len(output), -1), axis=1)))

    @cached_property
    def _unit_gradients(self) -> list[float]:
        pair = self._pair
        outputs = [
            output for output, is_float in zip(pair.reference.outputs, pair.float_outputs, strict=True) if is_float
        ]
        if pair.place.kind == Kind.LOSS:
            outputs = [np.array(self._loss_size)]
        arrays, incoming = [*outputs, pair.reference.added_loss], [*pair.incoming, np.ones(())]
        return [measures.unit_gradient(arrays, incoming, size) for size in pair.primal_norms]
