"""Finds where this device adds up in half precision, from the error of long sums in each execution mode."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from keras import ops

from mpexp import backend
from mpexp.formats.closeness import relative_error, widen
from mpexp.formats.floats import format_of
from mpexp.settings import Execution

SIDE, CHANNELS = 64, 8
TERMS = SIDE**2


def _image(x: Any) -> Any:
    return ops.reshape(x, (1, SIDE, SIDE, CHANNELS))


def _bias_gradient(x: Any, ones: Any) -> Any:
    def loss(bias: list[Any]) -> tuple[Any, None]:
        return ops.sum(ops.cast(ops.add(ones, bias[0]) * x, "float32")), None

    return backend.active().differentiate(loss, [ones[0]])[1][0]


SUMS: dict[str, Callable[[Any, Any], Any]] = {
    "matmul": lambda x, ones: ops.matmul(ops.transpose(ones), x)[0],
    "sum": lambda x, ones: ops.sum(x, axis=0),
    "cumsum": lambda x, ones: ops.cumsum(x, axis=0)[-1],
    "bias_gradient": _bias_gradient,
    "average_pool": lambda x, ones: ops.average_pool(_image(x), SIDE, SIDE, data_format="channels_last") * TERMS,
    "segment_sum": lambda x, ones: ops.segment_sum(x, ops.cast(ones[:, 0], "int32"), 2)[1],
}
"""Each adds up the rows of `x`. `ones` is an argument, so that no compiler can simplify it away."""


@cache
def accumulation_errors(dtype: str, device: backend.Device) -> dict[str, dict[str, float | None]]:
    """Gives the error of a sum of `TERMS` positive terms in roundoffs, by operation and mode.

    An entry is None where the device cannot run it.
    """
    format_, framework = format_of(dtype), backend.active()
    x = np.random.default_rng(0).uniform(0.5, 1.5, (TERMS, CHANNELS)).astype(dtype)

    def error(add_up: Callable[[Any, Any], Any], mode: Execution) -> float | None:
        try:
            (total,) = framework.mapped(lambda *row: [add_up(*row)], mode)(x[None], np.ones_like(x[None]))
        except Exception:
            # A missing kernel must not cost the user the calibration that this table accompanies.
            return None
        return relative_error(widen(x).sum(0), widen(total).ravel()) / format_.roundoff

    with framework.running_on(device.kind), device.arithmetic(False)():
        return {name: {mode: error(add_up, mode) for mode in framework.executions} for name, add_up in SUMS.items()}
