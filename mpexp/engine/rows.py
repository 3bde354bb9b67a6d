"""The figures of one output of `predict`, row by row, from plain arrays."""

import numpy as np

from mpexp.engine.measures import without_masks
from mpexp.formats.closeness import difference, widen
from mpexp.formats.floats import Format


def as_rows(output: np.ndarray) -> np.ndarray:
    """(rows, values) in float64."""
    output = np.stack([output.real, output.imag], -1) if output.dtype.kind == "c" else output
    return widen(output).reshape(len(output), -1)


def row_sizes(rows: np.ndarray) -> np.ndarray:
    """The root mean square of each row. NaN counts as infinite."""
    return np.nan_to_num(np.sqrt(np.square(rows).mean(axis=1)), nan=np.inf, posinf=np.inf)


def row_errors(reference: np.ndarray, candidate: np.ndarray, format_: Format) -> np.ndarray:
    delta = difference(reference, without_masks(reference, candidate, format_))
    # A value that is the same in every row, such as a mask, may be rounded however large it is.
    constant = (reference == reference[0]).all(axis=0) & (len(reference) > 1)
    return row_sizes(np.where(constant & (np.abs(delta) <= 2 * format_.roundoff * np.abs(reference)), 0.0, delta))


def wrong_labels(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """The rows that differ in a column of whole numbers. An id that is off by one is as wrong as any other."""
    whole = ((reference == np.round(reference)) & (reference >= 0) & (reference < 2**23)).all(axis=0)
    return (whole & (reference != reference[0]).any(axis=0) & (np.abs(candidate - reference) >= 1)).any(axis=1)


def distribution_gap(references: list[np.ndarray], candidates: list[np.ndarray]) -> np.ndarray:
    """From two independent draws on each side, half the energy distance of each row.

    Its mean is zero if both sides draw from one distribution, and is the plain error if neither draws at all.
    """
    pairs = (references[0], candidates[1]), (references[1], candidates[0]), references, candidates
    across, back, own, other = (row_sizes(difference(*pair)) for pair in pairs)
    return np.nan_to_num((across + back - own - other) / 2, nan=np.inf, posinf=np.inf)


class RowErrors:
    """Keeps a few numbers a row, because the outputs of a whole dataset may not fit in memory."""

    def __init__(self, format_: Format) -> None:
        self._format = format_
        self.errors: dict[int, np.ndarray] = {}
        """By batch."""
        self.mislabelled: dict[int, np.ndarray] = {}
        self._sizes: dict[int, np.ndarray] = {}
        self._moments: dict[int, tuple[int, np.ndarray, np.ndarray, float]] = {}
        """By the width of a row: the count, the first row, and the sum and squares of the distances from that."""

    def add(self, batch: int, reference: np.ndarray, candidate: np.ndarray) -> None:
        self.errors[batch] = row_errors(reference, candidate, self._format)
        self.mislabelled[batch] = wrong_labels(reference, candidate)
        finite = np.where(np.isfinite(reference), reference, 0.0)
        self._sizes[batch] = row_sizes(finite)
        count, first, total, squares = self._moments.get(finite.shape[1], (0, finite[0], np.zeros(()), 0.0))
        shifted = finite - first
        squares += float(np.square(shifted).mean(axis=1).sum())
        self._moments[finite.shape[1]] = count + len(finite), first, total + shifted.sum(axis=0), squares

    @property
    def rows(self) -> int:
        return sum(map(len, self.errors.values()))

    @property
    def spread(self) -> float:
        """A row's usual distance from the mean row; or its size, if there is nothing to vary over."""
        moments = self._moments.values()
        variance = sum(squares - np.square(total).mean() / count for count, _, total, squares in moments) / self.rows
        return float(np.sqrt(variance)) if variance > 0 else _median(self._sizes) or 1.0

    @property
    def median(self) -> float:
        return _median(self.errors)

    @property
    def size_error(self) -> float:
        return self.median / (_median(self._sizes) or 1.0) / self._format.roundoff

    def shares(self) -> dict[int, np.ndarray]:
        """Gives each row's error over the spread, or over its distance from the others if that is larger.

        A wrong label counts as an error of 1.
        """
        spread, usual = self.spread, _median(self._sizes)
        yardsticks = {batch: np.maximum(spread, np.abs(sizes - usual)) for batch, sizes in self._sizes.items()}
        return {
            batch: np.maximum(errors / yardsticks[batch], self.mislabelled[batch])
            for batch, errors in self.errors.items()
        }


def _median(by_batch: dict[int, np.ndarray]) -> float:
    return float(np.quantile(np.concatenate(list(by_batch.values())), 0.5, method="higher"))
