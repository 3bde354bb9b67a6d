"""Compares each output of `predict`. Errors are shares of how much the output varies over the rows."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from mpexp.engine.bench import Bench
from mpexp.engine.causes.explaining import explain
from mpexp.engine.floor import NUDGE, SHAKE, floors, unstable
from mpexp.engine.limits import GROSS, MIN_ERROR_TO_INVESTIGATE, PREDICTION, ROUNDING, deserves_a_look
from mpexp.engine.observers.shaking import Shaker
from mpexp.engine.rows import RowErrors, as_rows, distribution_gap, row_errors, row_sizes
from mpexp.engine.subject import Batch, Side
from mpexp.evidence import State
from mpexp.formats.closeness import SAME, widen
from mpexp.observations import PREDICT, Mechanism, Observation, Quantity, Snapshot, Unexamined
from mpexp.settings import Execution

STANDS_OUT = 8
"""A row stands out once its error is this many times the median row's."""
MOST_BATCHES = 16
"""The floors are measured on up to this many batches, the worst ones."""
SHAKES = 32
"""All of so many shakes miss a row that rounding tips about once in a million."""
INFORMATIVE = 0.05
"""The outputs mean something once the loss rises by this share when the rows swap labels."""

ByBatch = dict[int, np.ndarray]


@dataclass(frozen=True)
class ComparedOutput:
    typical: Observation
    rows: int
    worst_batch: int
    is_beyond_rounding: bool
    """Whether the median row's error is more than rounding explains, beside the size of the output."""
    row: Observation | None = None
    """The worst row that no threshold explains."""
    row_stands_out: bool = False
    row_is_steep: bool = False
    """Whether that row moves about as far in float32 when its inputs are off by a roundoff."""
    further: tuple[Observation, ...] = ()
    """What else was observed of all the rows."""


def paired_outputs(
    bench: Bench, batches: Iterable[int], mode: Execution
) -> Iterator[tuple[int, str, np.ndarray, np.ndarray]]:
    """Gives the batch's number, the name and both sides' values of each output, and records what has no match."""
    unequal = compared = 0
    for index in batches:
        batch = bench.subject.batches[index]
        exact, found = bench.reference.predict(batch, mode), bench.candidate.predict(batch, mode)
        for name, values in exact.items():
            if values.shape != np.shape(found.get(name, ())):
                unequal += 1
            elif values.size:
                compared += 1
                yield index, name, values, found[name]
    if unequal:
        # How many boxes or tokens come out can tip like any decision, and then nothing lines up.
        reason = f"An output has another shape than in float32 in {unequal} batches, which cannot be compared."
        bench.record([Unexamined(f"{PREDICT.path}/shapes" if compared else PREDICT.path, reason)])
    elif not compared:
        bench.record([Unexamined(PREDICT.path, "It returns no array of numbers.")])


class OutputComparer:
    def __init__(self, bench: Bench, snapshot: Snapshot, state: State, batches: list[int], mode: Execution) -> None:
        self._bench, self._snapshot, self._state, self._mode = bench, snapshot, state, mode
        self._batches = {index: bench.subject.batches[index] for index in batches}
        self._shaker = Shaker(bench, state)
        self._format = self._shaker.format
        self._carried: dict[int, State] = {}
        """What float32's stateful layers bring to each batch."""

    def compare(self) -> list[ComparedOutput]:
        self._load()
        outputs: dict[str, RowErrors] = defaultdict(lambda: RowErrors(self._format))
        for index, name, exact, found in paired_outputs(self._bench, self._noting_carried(), self._mode):
            outputs[name].add(index, as_rows(exact), as_rows(found))
        return [self._of_output(name, errors) for name, errors in outputs.items()]

    def _noting_carried(self) -> Iterator[int]:
        for index in self._batches:
            self._carried[index] = self._bench.reference.carried()
            yield index

    def _of_output(self, name: str, output: RowErrors) -> ComparedOutput:
        shares = output.shares()
        chosen = heapq.nlargest(MOST_BATCHES, shares, key=lambda batch: shares[batch].max())
        place, doubt = replace(PREDICT, part=name), self._bench.inference_doubt
        typical = Observation(place, self._snapshot, Quantity.PREDICTION, output.median / output.spread, doubt=doubt)
        compared = ComparedOutput(typical, output.rows, chosen[0], output.size_error > ROUNDING)
        is_large = {batch: shares[batch] > MIN_ERROR_TO_INVESTIGATE * PREDICTION for batch in chosen}
        least = STANDS_OUT * output.median
        suspects = {b: (is_large[b] & (output.errors[b] >= least)) | output.mislabelled[b] for b in chosen}
        is_doubtful = deserves_a_look(typical.error, PREDICTION) or compared.is_beyond_rounding
        steep = {batch: np.zeros_like(rows) for batch, rows in suspects.items()}
        if is_doubtful or any(map(np.any, suspects.values())):
            self._load()
            exact, again = (self._draw(self._bench.reference, name, chosen) for _ in range(2))
            noise = max(float(self._errors(exact[batch], again[batch]).max()) for batch in chosen)
            if noise > SAME * output.spread:
                typical = self._in_distribution(typical, exact, again, output.spread)
                suspects = {batch: suspects[batch] & (output.errors[batch] > 2 * noise) for batch in chosen}
                is_large = {batch: np.ones_like(rows) for batch, rows in is_large.items()}
            elif is_doubtful:
                typical = replace(typical, floor=self._floor(typical, exact, output.spread))
            if not self._bench.fault_is_plain:
                suspects, steep = self._rows_stable_in_float32(name, exact, output, suspects)

        # A small error is not looked into, and counts as it is against a limit that is tighter than the default.
        counted = [(shares[b][row], b, int(row)) for b in chosen for row in np.flatnonzero(suspects[b] | ~is_large[b])]
        compared = replace(compared, typical=typical)
        if counted:
            share, batch, row = max(counted)
            quantity = Quantity.LABEL if output.mislabelled[batch][row] and share < math.inf else Quantity.ROW
            found = Observation(
                place, replace(self._snapshot, batch=batch, row=row), quantity, float(share), doubt=doubt
            )
            stands_out, is_steep = bool(suspects[batch][row]), bool(steep[batch][row])
            compared = replace(compared, row=found, row_stands_out=stands_out, row_is_steep=is_steep)
        if compared.row_stands_out or deserves_a_look(typical.error, PREDICTION):
            return self._with_meaning(compared, chosen)
        return compared

    def _with_meaning(self, compared: ComparedOutput, chosen: list[int]) -> ComparedOutput:
        """Finds whether the error matters yet, and whether it arises in the model's own `predict_step`."""
        self._load()
        # Outputs that hardly vary, because the model has yet to learn, are as easily upset by plain rounding.
        matters = compared.is_beyond_rounding or self._has_learnt(chosen)
        row = compared.row if compared.row_stands_out else None
        batch = self._batches[row.snapshot.batch or 0 if row else chosen[0]]
        mechanism = self._in_predict_step(max(compared.typical.error, row.error if row else 0.0), batch)
        origin = PREDICT.path if mechanism else None
        typical = replace(compared.typical, matters=matters, origin=origin, mechanism=mechanism)
        return replace(
            compared, typical=typical, row=compared.row and replace(compared.row, origin=origin, mechanism=mechanism)
        )

    def _in_distribution(self, typical: Observation, first: ByBatch, second: ByBatch, spread: float) -> Observation:
        """The floor is the standard error of the mean."""
        draws = [self._draw(self._bench.candidate, typical.place.part, list(first)) for _ in range(2)]
        gaps = np.concatenate([distribution_gap([first[b], second[b]], [draw[b] for draw in draws]) for b in first])
        error = max(float(gaps.mean()), 0.0) / spread
        floor = float(gaps.std()) / math.sqrt(len(gaps)) / spread if math.isfinite(error) else None
        return replace(typical, quantity=Quantity.DISTRIBUTION, error=error, floor=floor)

    def _floor(self, typical: Observation, exact: ByBatch, spread: float) -> float | None:
        """Gives how far the median row moves, beyond what all rows share, when the weights are off by a roundoff."""

        def draw(index: int, _: np.ndarray) -> np.ndarray:
            self._shaker.load_jittered(1, index)
            moved = self._draw(self._bench.reference, typical.place.part, list(exact))
            deltas = [np.nan_to_num(moved[b] - exact[b]) for b in exact if moved[b].shape == exact[b].shape]
            sizes = [row_sizes(delta - delta.mean(axis=0) if len(delta) > 1 else delta) for delta in deltas]
            return np.array([np.median(np.concatenate(sizes)) / spread if sizes else math.inf])

        return floors(np.array([typical.error]), np.array([True]), draw, 1)[0]

    def _rows_stable_in_float32(
        self, name: str, exact: ByBatch, output: RowErrors, suspects: ByBatch
    ) -> tuple[ByBatch, ByBatch]:
        """Gives the suspects that sit on no threshold, which a shake of float32 would tip, and the steep among them."""

        def moved(batch: int, roundoffs: float, index: int, whole_numbers: bool = False) -> np.ndarray:
            jittered = self._shaker.jittered(self._batches[batch], roundoffs, index, whole_numbers)
            return self._errors(exact[batch], self._rows(self._bench.reference, name, batch, jittered))

        self._load()
        steep, open_ = {}, {}
        for batch, rows in suspects.items():
            steep[batch], open_[batch], errors = np.zeros_like(rows), rows, output.errors[batch]
            if rows.any():
                up, down = (moved(batch, nudge, 0, whole_numbers=True) for nudge in (NUDGE, -NUDGE))
                # A row that moves in proportion to its inputs was not tipped: it lost digits that it needs.
                steep[batch] = (errors / STANDS_OUT < up / NUDGE) & (up < errors / STANDS_OUT)
                # A threshold lies on one side of a value. A row that tips both ways needs its input exactly.
                needs_exact_input = errors <= 2 * np.minimum(up, down)
                open_[batch] = rows & ~needs_exact_input & ~(steep[batch] & (errors > GROSS * output.spread))
        ends = np.cumsum([len(rows) for rows in suspects.values()])[:-1]

        def draw(index: int, still_open: np.ndarray) -> np.ndarray:
            self._shaker.load_jittered(SHAKE, index)
            parts = zip(suspects, np.split(still_open, ends), strict=True)
            return np.concatenate([moved(b, SHAKE, index) if rows.any() else np.zeros(len(rows)) for b, rows in parts])

        errors = np.concatenate([output.errors[batch] for batch in suspects])
        tipped = np.split(unstable(errors, np.concatenate(list(open_.values())), draw, SHAKES), ends)
        return {batch: rows & ~tips for (batch, rows), tips in zip(suspects.items(), tipped, strict=True)}, steep

    def _has_learnt(self, chosen: list[int]) -> bool:
        bench, batches = self._bench, [self._batches[index] for index in chosen]
        if len(batches[0]) < 2 or not bench.subject.outline.scores_outputs:
            return True
        with bench.examining("labels", "The loss could not be computed with them swapped."):
            swapped = with_swapped_labels(batches)
            right, wrong = (bench.reference.loss(given, bench.baseline.execution) for given in (batches, swapped))
            return wrong - right > INFORMATIVE * abs(right)
        return True

    def _in_predict_step(self, error: float, batch: Batch) -> Mechanism | None:
        """Gives None unless the model has a `predict_step` of its own, and its `call` is far closer than that."""
        bench, subject = self._bench, self._bench.subject
        if not subject.outline.own_predict:
            return None
        with bench.examining(f"{PREDICT.path}/operations", "They could not be traced."):
            if subject.outline.has_loss and self._error_in_call(batch) > error / 2:
                return None
        sides = bench.reference, bench.candidate
        trace = cache(lambda of_candidate: subject.trace_predict_step(sides[of_candidate], batch))

        def error_of(results: list[np.ndarray]) -> float:
            exact = trace(False)
            return self._worst_row([widen(exact.values[number]) for number in exact.results], list(map(widen, results)))

        found = explain(trace, error, error_of)
        return replace(found, source=found.source or subject.outline.predict_source)

    def _error_in_call(self, batch: Batch) -> float:
        bench = self._bench
        return self._worst_row(
            *(bench.subject.eager_outputs(side, batch) for side in (bench.reference, bench.candidate))
        )

    def _worst_row(self, references: list[np.ndarray], candidates: list[np.ndarray]) -> float:
        errors = [0.0]
        for exact, found in zip(references, candidates, strict=True):
            if exact.ndim and exact.shape == found.shape:
                output = RowErrors(self._format)
                output.add(0, as_rows(exact), as_rows(found))
                errors.append(output.errors[0].max() / output.spread)
        return max(errors)

    def _load(self) -> None:
        self._bench.reference.load(self._state)
        self._bench.candidate.load(self._state)

    def _rows(self, side: Side, name: str, index: int, batch: Batch) -> np.ndarray:
        side.carry(self._carried[index])
        return as_rows(side.predict(batch, self._mode)[name])

    def _draw(self, side: Side, name: str, chosen: list[int]) -> ByBatch:
        return {index: self._rows(side, name, index, self._batches[index]) for index in chosen}

    def _errors(self, exact: np.ndarray, other: np.ndarray) -> np.ndarray:
        return row_errors(exact, other, self._format) if exact.shape == other.shape else np.full(len(exact), np.inf)


def with_swapped_labels(batches: list[Batch]) -> list[Batch]:
    return [(x, *map(_rolled, rest)) for x, *rest in batches]


def _rolled(part: Any) -> Any:
    """Gives each row of nested arrays the values of the row before it."""
    if isinstance(part, dict):
        return {key: _rolled(value) for key, value in part.items()}
    if isinstance(part, tuple | list):
        return type(part)(map(_rolled, part))
    return None if part is None else np.roll(part, 1, axis=0)
