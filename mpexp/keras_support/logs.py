"""Finding the loss in the logs of a step."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from mpexp.errors import ModelError
from mpexp.keras_support.tensors import to_array

NOT_A_LOSS = re.compile(r"loss.?(scal|weight|factor)|(?<![a-z])scaled")
"""Logs such as `loss_scale` and `scaled_loss`."""


def loss_names(logs: Collection[str]) -> list[str]:
    """Names the logs that make up the loss.

    A custom step may name its loss otherwise, or log several that make up the whole.
    """
    whole: list[str] = [name for name in ("loss", "total_loss") if name in logs]
    return whole[:1] or [name for name in logs if "loss" in name.lower() and not NOT_A_LOSS.search(name.lower())]


def logged_loss(logs: dict[str, Any]) -> float:
    names = loss_names(logs)
    if not names:
        raise ModelError(f"The model's step logs {sorted(logs)}, but no loss. Return it under the key 'loss'.")
    return sum(float(_values(logs[name]).mean()) for name in names)


def _values(value: Any) -> np.ndarray:
    """PyTorch hands NumPy neither a tensor on a GPU nor one with a gradient."""
    return to_array(value) if hasattr(value, "requires_grad") else np.asarray(value, np.float64)
