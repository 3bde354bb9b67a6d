"""From the errors of some trials to a tolerance, or to the reason why none is given."""

import math
from collections.abc import Sequence

import numpy as np

from mpexp.calibration.operators.operator import Arrays
from mpexp.calibration.result import OUTPUT, Condition, Quantity
from mpexp.calibration.tolerance import Tolerance, round_up
from mpexp.errors import DataError
from mpexp.formats import Format

MARGINS = (2, 4)
"""Over the largest error seen. Without one, a fresh trial would fail once in as many trials as set the tolerance."""
UNEXPLAINED = 256
"""How many times its sensitivity an error may be: a third of float32's digits, or a plain sum of 65,536 terms."""
SUSPECT = 32
"""An error of this many times the sensitivity, as from a plain sum of 1,024 terms, gets a tolerance and a warning."""
EXPLAINED = 8
"""An error within this many times a large sensitivity is the inputs' doing."""


def scales_of(reference: Arrays) -> dict[str, float]:
    """Each quantity's root mean square in a typical trial."""
    scales = {}
    for name, values in reference.items():
        sizes = np.ma.compressed(np.ma.sqrt(np.ma.mean(values.reshape(len(values), -1) ** 2, axis=1)))
        if not sizes.size:
            raise DataError(f"These inputs leave the {name} undefined, as ties and kinks do. Change operator.inputs.")
        scales[name] = float(np.median(sizes) or sizes.max())
    largest = max((scale for name, scale in scales.items() if name != OUTPUT), default=0.0)
    # A gradient that cancels to zero, like that of a bias before a normalisation, keeps the rounding of its terms.
    return {name: (largest if name != OUTPUT and own < 1e-8 * largest else own) or 1.0 for name, own in scales.items()}


def within(roundoffs: float, scale: float, format_: Format) -> Tolerance:
    """The tolerance of that many roundoffs: relative for large elements, and absolute below the typical size."""
    share = roundoffs * format_.roundoff
    # Below the smallest normal number the spacing of a format no longer shrinks.
    return Tolerance(share, share * max(scale, format_.smallest_normal))


def half_the_digits(format_: Format) -> float:
    """In roundoffs: 16 for bfloat16, 45 for float16 and 4,096 for float32."""
    return format_.roundoff**-0.5


def recommend(
    seeds: Sequence[int], errors: np.ndarray, sensitivities: np.ndarray, scale: float, format_: Format
) -> Quantity:
    """`errors` and `sensitivities` have one value a trial, in roundoffs."""
    error, sensitivity = float(errors.max()), float(sensitivities.max())
    median, half = float(np.median(errors)), half_the_digits(format_)
    # A typical trial must keep half the digits. The worst of a thousand lies about twice as far, so it gets a bit more.
    limit = min(half if median > half else 2 * half, UNEXPLAINED * max(sensitivity, 1))
    condition: Condition = "calibrated"
    if not math.isfinite(error):
        condition = "not finite"
    elif error > limit:
        # One sensitive trial must not excuse an error that shows in all of them.
        typical = median <= max(limit, EXPLAINED * float(np.median(sensitivities)))
        explained = typical and sensitivity > min(limit / 2, SUSPECT) and error <= EXPLAINED * sensitivity
        condition = "ill-conditioned" if explained else "inaccurate"
    covering = None
    if math.isfinite(error):
        # A long tail goes on: allow as much beyond the largest error as that lies beyond the median.
        margin = float(np.clip(error / max(median, 1e-9), *MARGINS))
        exact = within(max(margin * error, 1), scale, format_)
        covering = Tolerance(round_up(exact.rtol), round_up(exact.atol))
    return Quantity(condition, format_.name, scale, error, sensitivity, limit, seeds[int(errors.argmax())], covering)
