"""The figures of a replay, from plain arrays. Errors are relative."""

import math
from typing import Any, NamedTuple

import numpy as np

from mpexp.formats.closeness import difference, norm, relative_error
from mpexp.formats.floats import Format

MOST_SAMPLED = 2**16


def worst_error(references: list[np.ndarray], candidates: list[np.ndarray], least_norms: list[float]) -> float:
    return max(map(relative_error, references, candidates, least_norms), default=0.0)


def value_range(outputs: list[np.ndarray], format_: Format) -> tuple[float, float, float]:
    """The largest magnitude, the first percentile of the non-zero ones, and the share of those that round to zero."""
    sizes = np.abs(np.concatenate([output.ravel() for output in outputs])) if outputs else np.zeros(0)
    sizes = sizes[(sizes > 0) & (sizes < np.inf)]
    if not sizes.size:
        return 0.0, 0.0, 0.0
    sample = sizes[:: 1 + sizes.size // MOST_SAMPLED]
    low = float(np.partition(sample, len(sample) // 100)[len(sample) // 100])
    return float(sizes.max()), low, float(np.mean(sample <= format_.smallest_subnormal / 2))


def worst_channel(reference: np.ndarray, candidate: np.ndarray) -> tuple[int, float] | None:
    """Along the last axis: the channel that holds most of the error, and its relative error."""
    if reference.ndim < 2 or not reference.size:
        return None
    delta = difference(reference, candidate).reshape(-1, reference.shape[-1])
    channel = int(np.argmax(np.nan_to_num(np.einsum("rc,rc->c", delta, delta), nan=np.inf)))
    return channel, relative_error(reference[..., channel], candidate[..., channel])


class Influence(NamedTuple):
    weighted: float
    """The error, with each value weighted by the loss's gradient."""
    moved: float
    """A first-order bound on how far it moves the loss."""
    cost: float
    """The sum of the squares of those moves."""


def influence(
    references: list[np.ndarray], candidates: list[np.ndarray], cotangents: list[np.ndarray]
) -> Influence | None:
    """Gives None where the gradient says nothing: behind a stopped gradient or an index, or for a NaN."""
    if not any(cotangent.any() for cotangent in cotangents) or any(np.isnan(c).any() for c in candidates):
        return None
    weighted, moved, cost = 0.0, 0.0, 0.0
    for reference, candidate, cotangent in zip(references, candidates, cotangents, strict=True):
        used = (cotangent != 0) & np.isfinite(cotangent)
        reference, candidate = reference[used] * cotangent[used], candidate[used] * cotangent[used]
        weighted = max(weighted, relative_error(reference, candidate))
        moves = difference(reference, candidate)
        moved += float(np.abs(moves).sum())
        cost += float(np.square(moves).sum())
    return Influence(weighted, moved, cost)


def unit_gradient(outputs: list[np.ndarray], cotangents: list[np.ndarray], primal_norm: float) -> float:
    """The gradient's norm if the outputs were proportional to the primals.

    Near a minimum or in saturation the true gradient is far smaller, and its relative error large but harmless.
    """
    size = math.hypot(*(norm(output) * norm(cotangent) for output, cotangent in zip(outputs, cotangents, strict=True)))
    return size / primal_norm if primal_norm and math.isfinite(size) else 0.0


def lost_share(gradient: np.ndarray, scale: float, format_: Format) -> float:
    """The share of the gradient's total magnitude that rounds to zero once scaled."""
    sizes = np.abs(gradient.ravel()[:: 1 + gradient.size // MOST_SAMPLED])
    total = sizes.sum()
    return float(sizes[sizes * scale <= format_.smallest_subnormal / 2].sum() / total) if 0 < total < np.inf else 0.0


def spread_error(values: np.ndarray, format_: Format) -> tuple[int, float]:
    """The column whose variation suffers most from rounding, and its error relative to that variation."""
    columns = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    spread = columns.std(axis=0)
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num((format_.round(columns) - columns).std(axis=0), nan=np.inf, posinf=np.inf)
    ratios = np.divide(errors, spread, out=np.zeros_like(spread), where=spread > 0)
    return int(ratios.argmax()), float(ratios.max())


def column_gap(references: list[Any], candidates: list[Any]) -> tuple[float, int]:
    """Compares two lists of batches. Gives the largest error of a column, relative to its variation, and its number."""
    sides = [[_floats_in(batch) for batch in side] for side in (references, candidates)]
    shapes = [[[array.shape for array in batch] for batch in side] for side in sides]
    if shapes[0] != shapes[1]:
        return math.inf, 0
    gaps = [(0.0, 0)]
    # Validation batches may have other parts than training batches.
    parts: dict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = {}
    for exact, found in zip(*sides, strict=True):
        for number, pair in enumerate(zip(exact, found, strict=True)):
            parts.setdefault((number, pair[0].shape[-1]), []).append(pair)
    for pairs in parts.values():
        exact, found = (np.concatenate(side) for side in zip(*pairs, strict=True))
        spread, error = exact.std(axis=0), np.sqrt(np.square(found - exact).mean(axis=0))
        ratios = np.divide(error, spread, out=np.zeros_like(spread), where=spread > 0)
        gaps.append((float(ratios.max()), int(ratios.argmax())))
    return max(gaps)


def _floats_in(nested: Any) -> list[np.ndarray]:
    """Gives each array of floats as columns, of a bounded number of rows."""
    if isinstance(nested, dict | tuple | list):
        return [
            array for part in (nested.values() if isinstance(nested, dict) else nested) for array in _floats_in(part)
        ]
    if nested is None or nested.dtype.kind != "f" or not nested.size:
        return []
    columns = nested.reshape(-1, nested.shape[-1] if nested.ndim > 1 else 1)
    return [columns[:: 1 + columns.size // MOST_SAMPLED].astype(np.float64)]


def without_masks(reference: np.ndarray, candidate: np.ndarray, format_: Format) -> np.ndarray:
    """The candidate, put right where a mask such as -1e9 became minus infinity, which serves as well."""
    masked = np.isneginf(candidate) & (reference < -format_.largest)
    return np.where(masked, reference, candidate) if masked.any() else candidate
