"""Says what an experiment found, with the values that the operations met."""

import math
from collections.abc import Mapping

import numpy as np

from mpexp.engine.causes.experiment import SUMS, Cause, Magnifier, Rounding
from mpexp.engine.causes.trace import Site
from mpexp.engine.limits import PREDICTION
from mpexp.formats.closeness import SAME, norm, relative_error, widen
from mpexp.formats.floats import format_of
from mpexp.observations import Mechanism

MANY_TIMES = 3
PRODUCTS = ("mul", "multiply")


def mechanism_of(cause: Cause, settings: Mapping[str, float] | None = None) -> Mechanism:
    """A constant that equals one of the `settings` is called by that name."""
    rounding, magnifier = cause.rounding, cause.magnifier
    subject = _subject(rounding, settings or {})
    if _overflows(rounding):
        kind, first = "overflow", _overflow(subject, rounding)
    elif cause.underflows:
        kind, first = "underflow", _underflow(subject, rounding)
    else:
        cancels = magnifier is not None and magnifier.operation.name in SUMS and _is_finite(magnifier.found[-1])
        kind, first = "cancellation" if cancels else "lost resolution", _rounded(subject, rounding)
    sentences = [_placed(first, rounding.operation.site, cause.site)]
    if rounding.repeats > 1 and rounding.name != "cast" and not rounding.operation.is_constant:
        sentences.append(f"That happens {rounding.repeats:,} times, and the errors add up.")
    if magnifier and _is_worth_telling(magnifier, kind):
        sentences.append(_placed(_magnified(magnifier), magnifier.operation.site, cause.site))
    # A gradient's size depends on the loss scale, so it says nothing about the range of a layer's values.
    is_forward_overflow = kind == "overflow" and not rounding.operation.site.backward
    overflowed = _largest(rounding.exact) if is_forward_overflow else None
    return Mechanism(kind, " ".join(sentences), cause.site.source, overflowed=overflowed)


def rounding_sentence(rounding: Rounding) -> str:
    return _placed(_rounded(_subject(rounding, {}), rounding), Site(), Site())


def _subject(rounding: Rounding, settings: Mapping[str, float]) -> str:
    """Gives the start of a sentence that goes on with the values."""
    if rounding.exact.size == 1:
        value = float(rounding.exact.ravel()[0])
        for name, setting in settings.items():
            if math.isclose(value, setting, rel_tol=SAME**1.5):
                return f"its `{name}` is"
    verb = "is" if rounding.exact.size == 1 else "has"
    if rounding.given:
        return f"{rounding.given} {verb}"
    if rounding.operation.is_constant:
        return f"a constant in `{rounding.name}` {verb}"
    if rounding.name == "cast":
        return "a cast gets"
    floats = [operand for operand in rounding.operands if operand.dtype.kind == "f" and operand.size]
    if not floats:
        return "a constant is" if rounding.exact.size == 1 else f"`{rounding.name}` gives"
    if _overflows(rounding):
        return f"`{rounding.name}` of values up to {max(map(_largest, floats)):.4g} gives"
    sizes = dict.fromkeys(f"{_typical(operand):.3g}" for operand in floats[:2])
    return f"`{rounding.name}` of values near {' and '.join(sizes)} gives"


def _overflow(subject: str, rounding: Rounding) -> str:
    limit = format_of(rounding.dtype).largest
    values = _values(rounding.exact)
    values = values.removeprefix("values ") if subject.endswith("gives") else values
    return f"{subject} {values}, and {rounding.dtype} overflows at {limit:.5g}."


def _underflow(subject: str, rounding: Rounding) -> str:
    format_, exact, found = format_of(rounding.dtype), rounding.exact, rounding.found
    if exact.size == 1:
        return f"{subject} {_values(exact)}, which underflows to {found.ravel()[0]:.2g} in {rounding.dtype}."
    is_tiny = (exact != 0) & (np.abs(exact) < format_.smallest_normal)
    if not is_tiny.any():
        return _rounded(subject, rounding)
    size, lost = np.median(np.abs(exact[is_tiny])), int((found[is_tiny] == 0).sum())
    zeros = f", and {lost:,} of the {exact.size:,} round to zero" if lost else ""
    steps = f"{rounding.dtype} has steps of {format_.smallest_subnormal:.1g} there"
    return f"{subject} values such as {size:.2g}, which underflow: {steps}{zeros}."


def _rounded(subject: str, rounding: Rounding) -> str:
    exact, found, format_ = rounding.exact, rounding.found, format_of(rounding.dtype)
    error = _largest(found - exact)
    # One rounding cannot be off by this much.
    if error > 4 * format_.roundoff * _largest(exact) + format_.smallest_normal:
        return f"{subject} {_values(exact)}, but works in {rounding.dtype} on the way, and is off by up to {error:.3g}."
    if exact.size == 1:
        return f"{subject} {_values(exact)}, which {rounding.dtype} rounds to {found.ravel()[0]:.6g}."
    if np.array_equal(exact, np.round(exact)) and _largest(exact) > 1 / format_.roundoff:
        return (
            f"{subject} whole numbers up to {_largest(exact):.0f}, and {rounding.dtype} holds them exactly only up to "
            f"{1 / format_.roundoff:.0f}."
        )
    return f"{subject} {_values(exact)}, which {rounding.dtype} rounds by up to {error:.2g}."


def _is_worth_telling(magnifier: Magnifier, kind: str) -> bool:
    """An overflow needs no magnifying, and an error that is still small is magnified further in many steps."""
    exact, found = magnifier.exact[-1], magnifier.found[-1]
    if exact.shape != found.shape or found.dtype.kind != "f" or not _is_finite(found[np.isfinite(exact)]):
        return True
    return kind == "cancellation" or (kind != "overflow" and relative_error(widen(exact), widen(found)) > PREDICTION)


def _magnified(magnifier: Magnifier) -> str:
    name, exact, found = f"`{magnifier.operation.name}`", magnifier.exact[-1], magnifier.found[-1]
    if exact.shape != found.shape:
        return f"{name} then gives a result of another size."
    if found.dtype.kind != "f":
        return f"{name} then gives other results in {int((exact != found).sum()):,} of {found.size:,} places."
    if not _is_finite(found[np.isfinite(exact)]):
        return _not_finite(name, magnifier)
    if magnifier.operation.name in SUMS:
        return f"{name} then leaves values near {_typical(exact):.2g}, with errors near {_typical(found - exact):.2g}."
    share = relative_error(widen(exact), widen(found))
    size = f"{share:,.0f} times" if share > MANY_TIMES else f"{share:.0%} of"
    return f"{name} then magnifies that to {size} its result."


def _not_finite(name: str, magnifier: Magnifier) -> str:
    exact, found = magnifier.exact[-1], magnifier.found[-1]
    is_broken = np.isfinite(exact) & ~np.isfinite(found)
    is_nan = is_broken & np.isnan(found)
    result = "NaN" if is_nan.any() else "an infinity"
    place = int(np.argmax(is_nan if is_nan.any() else is_broken))
    met = []
    for sides in zip(magnifier.exact[:-1], magnifier.found[:-1], strict=True):
        if _broadcasts(sides[0].shape, found.shape):
            met.append([float(np.broadcast_to(side, found.shape).flat[place]) for side in sides])
    if magnifier.operation.name in PRODUCTS and sorted(abs(value) for _, value in met) == [0, math.inf]:
        return "multiplied by zero, the infinity gives NaN."
    changed = [(before, after) for before, after in met if before != after]
    if any(math.isinf(after) for _, after in changed):
        return f"{name} then turns the infinity into {result}." if result == "NaN" else f"{name} passes it on."
    if not changed:
        return f"{name} then gives {result}."
    before, after = changed[-1]
    return f"{name} then meets {after + 0.0:.4g} in the place of {before:.4g}, and gives {result}."


def _placed(sentence: str, site: Site, blamed: Site) -> str:
    """Adds what the culprit's own place does not tell."""
    words = ["in the backward pass"] if site.backward else []
    if site.layer and (site.layer != blamed.layer or site.backward):
        words.append(f"{'of' if site.backward else 'in'} {site.layer}")
    elif site.source and site.source != blamed.source:
        file, _, line = site.source.rpartition(":")
        words.append(f"in line {line}" if (blamed.source or "").startswith(f"{file}:") else f"at {site.source}")
    text = f"{' '.join(words)}, {sentence}" if words else sentence
    return text[0].upper() + text[1:]


def _overflows(rounding: Rounding) -> bool:
    return bool((np.isfinite(rounding.exact) & np.isinf(rounding.found)).any())


def _values(values: np.ndarray) -> str:
    return f"{values.ravel()[0]:.6g}" if values.size == 1 else f"values up to {_largest(values):.4g}"


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, other) for size, other in pairs)


def _is_finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _typical(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return norm(finite) / max(finite.size, 1) ** 0.5
