"""The limits of each floating-point format."""

from dataclasses import dataclass

import ml_dtypes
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
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(self.name).astype(np.float64)


def _describe(name: str) -> Format:
    info = ml_dtypes.finfo(name)
    return Format(name, float(info.eps) / 2, float(info.max), float(info.tiny), float(info.smallest_subnormal))


FORMATS = {name: _describe(name) for name in ("float16", "bfloat16", "float32", "float64")}
HALF = ("float16", "bfloat16")
