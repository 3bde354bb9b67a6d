"""The one noise floor: how far float32 itself moves when its operands are jittered as rounding would."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mpexp.engine.judge import FLOOR_FACTOR
from mpexp.evidence import State
from mpexp.formats.floats import Format

SHAKE = 4.0
"""A jitter of this many roundoffs tips one in three of the values that rounding tips over a threshold."""
NUDGE = 1 / 64
"""A jitter of this many roundoffs rarely tips anything, so it gives the slope."""

Draw = Callable[[int, np.ndarray], np.ndarray]
"""Gets the number of a jitter and which errors are still open. Gives how far float32 moves in each under it."""


def floors(errors: np.ndarray, open_: np.ndarray, draw: Draw, most: int) -> list[float | None]:
    """Gives each error's floor from up to `most` jitters of one roundoff. Without an `open_` error, none is drawn."""
    moves = _largest_moves(errors, open_, draw, most, FLOOR_FACTOR)
    return [None] * len(errors) if moves is None else moves.tolist()


def unstable(errors: np.ndarray, open_: np.ndarray, draw: Draw, most: int) -> np.ndarray:
    """Tells which of the `open_` errors sit on a threshold: one of `most` shakes moves float32 at least half as far."""
    moves = _largest_moves(errors, open_, draw, most, 2)
    return np.zeros_like(open_) if moves is None else open_ & np.isfinite(errors) & (errors <= 2 * moves)


def _largest_moves(errors: np.ndarray, open_: np.ndarray, draw: Draw, most: int, factor: float) -> np.ndarray | None:
    """Stops as soon as `factor` times the largest move explains every open error. No noise explains an infinity."""
    moves = None
    open_ = open_ & np.isfinite(errors)
    for index in range(most):
        if not open_.any():
            break
        moved = np.nan_to_num(draw(index, open_), nan=np.inf, posinf=np.inf)
        moves = moved if moves is None else np.maximum(moves, moved)
        open_ = open_ & (errors > factor * moves)
    return moves


def jitter(values: np.ndarray, size: float, rng: np.random.Generator) -> np.ndarray:
    """Puts each value off by about `size` of itself."""
    return values * (1 + size * rng.standard_normal(values.shape, np.float32))


def jittered_state(state: State, trained: Iterable[str], size: float, index: int) -> State:
    rng = np.random.default_rng(index)
    return state | {name: jitter(state[name], size, rng) for name in trained}


def jittered_data(data: Any, roundoffs: float, format_: Format, index: int, whole_numbers: bool = False) -> Any:
    """Jitters the floats in nested arrays. What the format holds exactly stays as it is, such as a flag.

    So do whole numbers, unless `whole_numbers` is set: a count or a code is exact, and is near no threshold by chance.
    """
    rng = np.random.default_rng(index)

    def visit(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: visit(value) for key, value in part.items()}
        if isinstance(part, tuple | list):
            return type(part)(map(visit, part))
        if part is None or part.dtype.kind != "f":
            return part
        is_exact = format_.round(part) == part
        if not whole_numbers:
            is_exact |= np.round(part) == part
        return np.where(is_exact, part, jitter(part, roundoffs * format_.roundoff, rng)).astype(part.dtype)

    return visit(data)
