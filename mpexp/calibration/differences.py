"""Gradients of a float64 function that has none of its own, by central differences at a sample of elements."""

from collections.abc import Callable, Iterable

import numpy as np

Arrays = dict[str, np.ndarray]

SAMPLED = 8
STEP = 1e-5
"""The size of a step, relative to the value that it changes.

Truncation leaves about STEP**2 and rounding 1e-16 / STEP, both far below float32's roundoff.
"""
FAR = 1.618
"""The second step over the first. With a whole ratio, the stairs of a rounded function can line up."""
ROUGHNESS = 1e-8


def is_rough(gradient: np.ndarray) -> bool:
    """Tells whether more slopes were lost than found.

    A flat stretch is smooth in any precision, so it does not count.
    """
    found = np.ma.compressed(gradient)
    return min(SAMPLED, gradient.size) - len(found) > int(np.count_nonzero(found))


def sampled_gradients(
    function: Callable[[Arrays], np.ndarray],
    arrays: Arrays,
    names: Iterable[str],
    incoming: np.ndarray,
    rng: np.random.Generator,
) -> Arrays:
    """Gives the gradients of `sum(function(arrays) * incoming)`, masked where not sampled and where a kink is near."""
    centre = function(arrays)
    gradients: Arrays = {}

    def change(name: str, at: int, step: float) -> float:
        moved = np.array(arrays[name])
        moved.flat[at] += step
        # Subtracting before summing keeps the untouched outputs from swamping the change.
        return float(np.vdot(function({**arrays, name: moved}) - centre, incoming))

    for name in names:
        values = np.asarray(arrays[name])
        typical = float(np.abs(values).mean()) or 1.0
        noise = 1e-15 * float(np.linalg.norm(centre * incoming))
        places = rng.choice(values.size, min(SAMPLED, values.size), replace=False)
        steps = STEP * np.maximum(np.abs(values.flat[places]), typical / 10)
        changes = [
            [change(name, at, k * step) for k in (FAR, 1, -1, -FAR)] for at, step in zip(places, steps, strict=True)
        ]
        far, near, back, far_back = np.transpose(changes)
        slopes = (FAR**3 * (near - back) - (far - far_back)) / (2 * (FAR**3 - FAR) * steps)
        # Both vanish for a parabola, and neither does across a kink or for a function that rounds to float32.
        roughness = np.abs(far - far_back - FAR * (near - back)) + np.abs(far + far_back - FAR**2 * (near + back))
        smooth = roughness <= ROUGHNESS * np.abs(slopes).max() * steps + 100 * noise
        gradient = np.ma.masked_array(np.zeros(values.size), mask=True)
        gradient[places[smooth]] = slopes[smooth]
        gradients[name] = gradient.reshape(values.shape)
    return gradients
