"""Compares `predict` on every row, with the same weights on both sides."""

import heapq
import math
from collections import defaultdict
from dataclasses import replace

import keras
import numpy as np

from mpexp.errors import tolerated
from mpexp.evidence import Gap, Mechanism, Prediction, Run, State
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import as_tensors, to_array
from mpexp.numerics.formats import Format
from mpexp.replay.capture import Capture
from mpexp.replay.crashes import line_of
from mpexp.replay.mechanisms import mechanism_outside_layers
from mpexp.replay.pair import SAME
from mpexp.replay.rows import RowErrors, as_rows, distribution_gap, row_errors, row_sizes
from mpexp.replay.shaking import NUDGE, SHAKE, Shaker
from mpexp.settings import Execution
from mpexp.training.batches import Batch
from mpexp.training.paired import PairedTrainer
from mpexp.training.runner import Runner

CLOSER_LOOK = 1 / 16
"""Of the spread. A smaller error is given no floor."""
PLAIN_ROUNDING = 16
"""Roundoffs of the size, likewise."""
STANDS_OUT = 8
"""Times the median row's error."""
MOST_BATCHES = 16
"""The worst, on which the floors are measured."""
SHAKES = 32
"""All of them miss a row that rounding tips about once in a million."""
INFORMATIVE = 0.05
"""The least rise in the loss when the rows swap labels."""


class Predictions:
    """Both models at one set of weights."""

    def __init__(
        self, trainer: PairedTrainer, candidate: Runner, baseline: Run, state: State, mode: Execution, format_: Format
    ) -> None:
        self._reference, self._candidate, self._batches = trainer.reference, candidate, trainer.batches
        self._baseline, self._state, self._mode, self._format = baseline, state, mode, format_
        self._shaker = Shaker(trainer.reference, baseline, state, format_)
        self._carried: list[list[np.ndarray]] = []
        """What float32's stateful recurrent layers bring to each batch."""

    def compare(self) -> tuple[Prediction, ...]:
        self._load()
        outputs: dict[str, RowErrors] = defaultdict(lambda: RowErrors(self._format))
        states = internals.recurrent_states(self._reference.model)
        for index, batch in enumerate(self._batches):
            self._carried.append([np.array(state.numpy()) for state in states])
            references, candidates = (side.predict(batch, self._mode) for side in (self._reference, self._candidate))
            for name, reference in references.items():
                # How many boxes or tokens come out can tip like any decision, and then nothing lines up.
                if reference.size and reference.shape == np.shape(candidates.get(name, ())):
                    outputs[name].add(index, as_rows(reference), as_rows(candidates[name]))
        return tuple(self._judge(name, errors) for name, errors in outputs.items())

    def _judge(self, name: str, output: RowErrors) -> Prediction:
        yardsticks, least = output.yardsticks(), STANDS_OUT * output.median
        shares = {batch: errors / yardsticks[batch] for batch, errors in output.errors.items()}
        found = Prediction(name, output.rows, Gap(output.median / output.spread), output.size_error)
        found = replace(found, worst_batch=max(shares, key=lambda batch: shares[batch].max()))
        suspects = {b: (shares[b] > CLOSER_LOOK) & (errors >= least) for b, errors in output.errors.items()}
        for batch, wrong in output.mislabelled.items():
            shares[batch], suspects[batch] = np.maximum(shares[batch], wrong), suspects[batch] | wrong
        doubtful = found.typical.error > CLOSER_LOOK or found.size_error > PLAIN_ROUNDING
        if not doubtful and not any(map(np.any, suspects.values())):
            return found

        self._load()
        chosen = heapq.nlargest(MOST_BATCHES, shares, key=lambda batch: shares[batch].max())
        exact, again = (self._draw(self._reference, name, chosen) for _ in range(2))
        noise = max(float(self._errors(exact[batch], again[batch]).max()) for batch in chosen)
        if noise > SAME * output.spread:
            found = replace(found, sampled=True, typical=self._sampled(name, exact, again, output.spread))
            suspects = {batch: suspects[batch] & (output.errors[batch] > 2 * noise) for batch in chosen}
        elif doubtful:
            found = replace(found, typical=Gap(found.typical.error, self._floor(name, exact) / output.spread))
        suspects, steep = self._untipped(name, exact, output, {batch: suspects[batch] for batch in chosen})
        left = [(shares[batch][row], batch, row) for batch, rows in suspects.items() for row in np.flatnonzero(rows)]
        if left:
            share, batch, row = max(left)
            found = replace(found, worst_error=float(share), worst_row=(batch, int(row)))
            found = replace(found, wrong_label=bool(output.mislabelled[batch][row]), steep=bool(steep[batch][row]))
        if not left and not found.typical.exceeds(CLOSER_LOOK):
            return found
        self._load()
        return replace(found, informative=self._informative(chosen), step=self._in_step(found, chosen[0]))

    def _sampled(self, name: str, first: dict[int, np.ndarray], second: dict[int, np.ndarray], spread: float) -> Gap:
        """The floor is the standard error of the mean."""
        own = [self._draw(self._candidate, name, list(first)) for _ in range(2)]
        gaps = np.concatenate([distribution_gap([first[b], second[b]], [draw[b] for draw in own]) for b in first])
        error = max(float(gaps.mean()), 0.0) / spread
        return Gap(error, float(gaps.std()) / math.sqrt(len(gaps)) / spread if math.isfinite(error) else 0.0)

    def _floor(self, name: str, exact: dict[int, np.ndarray]) -> float:
        """How far the median row moves, beyond what all rows share, when the weights are off by a roundoff."""
        self._shaker.shake_weights(1, 0)
        moved = self._draw(self._reference, name, list(exact))
        deltas = [np.nan_to_num(moved[b] - exact[b]) for b in exact if moved[b].shape == exact[b].shape]
        sizes = [row_sizes(delta - delta.mean(axis=0) * (len(delta) > 1)) for delta in deltas]
        return float(np.median(np.concatenate(sizes))) if sizes else math.inf

    def _untipped(
        self, name: str, exact: dict[int, np.ndarray], output: RowErrors, suspects: dict[int, np.ndarray]
    ) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
        """The suspects that do not sit on a threshold, which a shake of float32 would tip; and the steep among them."""

        def moved(batch: int, roundoffs: float, index: int) -> np.ndarray:
            shaken = self._shaker.shaken(self._batches[batch], roundoffs, index)
            return self._errors(exact[batch], self._rows(self._reference, name, batch, shaken))

        suspects, certain, steep = {batch: rows for batch, rows in suspects.items() if rows.any()}, {}, {}
        self._load()
        for batch in suspects:
            # A row that moves in proportion to its inputs was not tipped: it lost digits that it needs.
            errors, nudged = output.errors[batch], moved(batch, NUDGE, 0)
            steep[batch] = (errors / 8 < nudged / NUDGE) & (nudged < errors / 8)
            certain[batch] = np.isinf(errors) | (steep[batch] & (errors > output.spread / 2))
        for index in range(SHAKES):
            if not (undecided := [batch for batch, rows in suspects.items() if (rows & ~certain[batch]).any()]):
                break
            self._shaker.shake_weights(SHAKE, index)
            for batch in undecided:
                suspects[batch] &= certain[batch] | (2 * moved(batch, SHAKE, index) < output.errors[batch])
        return suspects, steep

    def _informative(self, chosen: list[int]) -> bool:
        batches = [self._batches[index] for index in chosen]
        if len(batches[0]) < 2 or not (self._reference.model.compiled and internals.has_loss(self._reference.model)):
            return True
        with tolerated():
            swapped = [(x, *keras.tree.map_structure(_rolled, rest)) for x, *rest in batches]
            own, other = (self._reference.loss(b, self._baseline.execution) for b in (batches, swapped))
            return other - own > INFORMATIVE * abs(own)
        return True

    def _in_step(self, found: Prediction, worst_batch: int) -> Mechanism | None:
        """None unless the model has a `predict_step` of its own, and its `call` is far closer than that."""
        model = self._candidate.model
        method = "predict_step" if internals.overrides(model, "predict_step") else "predict"
        if method == "predict" and not self._candidate.runs_own(method):
            return None
        batch = self._batches[found.worst_row[0] if found.worst_row else worst_batch]
        if self._candidate.has_loss:
            for exact, own in zip(*(Capture(s, batch, False).outputs for s in self._sides), strict=True):
                if len(exact.shape):
                    in_call = RowErrors(self._format)
                    in_call.add(0, as_rows(to_array(exact)), as_rows(to_array(own)))
                    if in_call.errors[0].max() / in_call.spread > max(found.typical.error, found.worst_error) / 2:
                        return None
        tensors = as_tensors(batch[:1])
        seen = mechanism_outside_layers(lambda: self._candidate.eager_predict(tensors), self._format)
        cause = "overflow" if math.inf in (found.typical.error, found.worst_error) else "lost resolution"
        return seen or Mechanism(cause, "", line_of(getattr(type(model), method)))

    @property
    def _sides(self) -> tuple[Runner, Runner]:
        return self._reference, self._candidate

    def _load(self) -> None:
        for side in self._sides:
            side.load(self._state)

    def _rows(self, runner: Runner, name: str, index: int, batch: Batch) -> np.ndarray:
        for state, value in zip(internals.recurrent_states(runner.model), self._carried[index], strict=True):
            state.assign(value)
        return as_rows(runner.predict(batch, self._mode)[name])

    def _draw(self, runner: Runner, name: str, chosen: list[int]) -> dict[int, np.ndarray]:
        return {index: self._rows(runner, name, index, self._batches[index]) for index in chosen}

    def _errors(self, exact: np.ndarray, other: np.ndarray) -> np.ndarray:
        return row_errors(exact, other, self._format) if exact.shape == other.shape else np.full(len(exact), np.inf)


def _rolled(array: np.ndarray | None) -> np.ndarray | None:
    return None if array is None else np.roll(array, 1, axis=0)
