"""An assertion of closeness that says where and by how much it failed."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mpexp.calibration.tolerance import Tolerance, find_mismatch
from mpexp.errors import MpexpError
from mpexp.formats.closeness import widen
from mpexp.testing.gradients import to_numpy


def assert_close(
    candidate: Any, reference: Any, *, rtol: float, atol: float, etol: float = 0.0, channel_axis: int | None = None
) -> None:
    """Asserts `|candidate - reference| <= atol + rtol * |reference|` for all but a share `etol` of the elements.

    Each side is a tensor of any framework, or a list, tuple or dict of them, each of which is judged alone. A NaN on
    either side, an unmatched infinity, unequal shapes and having nothing to compare always fail.
    """
    __tracebackhide__ = True
    tolerance, compared, problems = Tolerance(rtol, atol, etol), 0, []
    for place, ours, theirs in _pairs("candidate", candidate, reference):
        compared += theirs.size
        if ours.shape != theirs.shape:
            problems.append(f"{place} has shape {ours.shape}, and the reference {theirs.shape}.")
        elif channel_axis is not None and theirs.ndim > 1 and not -theirs.ndim <= channel_axis < theirs.ndim:
            raise MpexpError(f"channel_axis={channel_axis} is not an axis of {place}, which has shape {ours.shape}.")
        elif theirs.size:
            mismatch = find_mismatch(theirs, ours, tolerance, channel_axis)
            if mismatch:
                problems.append(f"{place}: " + "\n".join(mismatch.lines()))
    if problems or not compared:
        raise AssertionError("\n".join(problems) or "Both sides are empty, so nothing was compared.")


def _pairs(place: str, candidate: Any, reference: Any) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    ours, theirs = _members(candidate), _members(reference)
    if ours is None and theirs is None:
        yield place, _values(place, candidate), _values("The reference", reference)
        return
    ours, theirs = _members(candidate, split=True), _members(reference, split=True)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        held = ["one value" if members is None else f"the members {list(members)}" for members in (ours, theirs)]
        raise AssertionError(f"{place} has {held[0]}, and the reference {held[1]}.")
    for key in theirs:
        yield from _pairs(f"{place}[{key!r}]", ours[key], theirs[key])


def _members(value: Any, split: bool = False) -> dict[Any, Any] | None:
    """Nested lists of plain numbers are one array, unless `split` to meet a list of tensors on the other side."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple) and (split or any(map(_holds_tensor, value))):
        return dict(enumerate(value))
    return dict(enumerate(value)) if split and bool(getattr(value, "ndim", None)) else None


def _holds_tensor(value: Any) -> bool:
    return _members(value) is not None or (hasattr(value, "shape") and not isinstance(value, np.generic))


def _values(place: str, tensor: Any) -> np.ndarray:
    array = to_numpy(tensor)
    # Widening would drop an imaginary part, and read None as NaN.
    if array.dtype.kind in "cOSU":
        raise AssertionError(f"{place} is not an array of real numbers: {tensor!r:.200}")
    return widen(array)
