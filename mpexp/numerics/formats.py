"""The limits of each floating-point format."""

from dataclasses import dataclass
from functools import cache

import numpy as np

HALF = ("float16", "bfloat16")
FLOATS = (*HALF, "float32", "float64")
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
"""Float8's formats: for inputs and kernels, and for gradients."""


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
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(self.name).astype(np.float64)


@cache
def format_of(name: str) -> Format:
    # The import also teaches NumPy bfloat16. At the top it would be half the time that a mistyped option takes.
    import ml_dtypes

    limits = ml_dtypes.finfo(name)
    sizes = limits.max, limits.smallest_normal, limits.smallest_subnormal
    return Format(name, float(limits.eps) / 2, *map(float, sizes))
