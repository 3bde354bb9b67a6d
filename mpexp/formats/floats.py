"""The limits of each floating-point format."""

import math
import re
from dataclasses import dataclass
from functools import cache

import numpy as np

HALF = ("float16", "bfloat16")
FLOATS = (*HALF, "float32", "float64")


@dataclass(frozen=True)
class Format:
    name: str
    roundoff: float
    """The largest relative error of one rounding: 2**-11 for float16, 2**-8 for bfloat16."""
    largest: float
    smallest_normal: float
    smallest_subnormal: float

    @property
    def bits(self) -> int:
        """Tells how many bits of the mantissa the format stores."""
        return round(-math.log2(self.roundoff)) - 1

    @property
    def short_name(self) -> str:
        """Gives the format's name for messages, such as `e4m3`."""
        return self.name.rpartition("_")[2].removesuffix("fn")

    def round(self, values: np.ndarray) -> np.ndarray:
        """Gives the nearest values in this format, widened to float64. Too large a value becomes infinite."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(self.name).astype(np.float64)


def is_narrow(dtype: object) -> bool:
    """Tells whether a dtype of any framework is a float of under 32 bits."""
    return re.search(r"float(16|8|6|4)(?!\d)", str(getattr(dtype, "__name__", dtype))) is not None


@cache
def format_of(name: str) -> Format:
    # The import also teaches NumPy bfloat16. At the top it would be half the time that a mistyped option takes.
    import ml_dtypes

    limits = ml_dtypes.finfo(name)
    sizes = limits.max, limits.smallest_normal, limits.smallest_subnormal
    return Format(name, float(limits.eps) / 2, *map(float, sizes))
