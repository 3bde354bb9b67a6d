"""The limits of each floating-point format."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Format:
    name: str
    roundoff: float
    """The largest relative error of one rounding: 2**-11 for float16, 2**-8 for bfloat16."""
    largest: float
    smallest_normal: float
    smallest_subnormal: float

    def round(self, values: np.ndarray) -> np.ndarray:
        """The nearest values in this format, widened to float64. Too large a value becomes infinite."""
        # The import teaches NumPy bfloat16. At the top it would be half the time that a mistyped option takes.
        import ml_dtypes  # noqa: F401

        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(self.name).astype(np.float64)


def _describe(name: str, exponent_bits: int, fraction_bits: int) -> Format:
    top, step = 2 ** (exponent_bits - 1) - 1, 2.0**-fraction_bits
    return Format(name, step / 2, (2 - step) * 2.0**top, 2.0 ** (1 - top), step * 2.0 ** (1 - top))


_BITS = {"float16": (5, 10), "bfloat16": (8, 7), "float32": (8, 23), "float64": (11, 52)}
FORMATS = {name: _describe(name, *bits) for name, bits in _BITS.items()}
HALF = ("float16", "bfloat16")
