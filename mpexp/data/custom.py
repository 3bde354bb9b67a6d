"""Data from the user's own function."""

from typing import Any

from mpexp.data.dataset import Dataset
from mpexp.errors import DataError
from mpexp.parts.sources import with_arguments

KEYS = {"train", "validation", "steps_per_epoch", "validation_steps", "class_weight"}


def custom(*, source: str, args: dict[str, Any] | None = None) -> Dataset:
    """The function takes `args` and returns training data, or a dict with `train` and other `KEYS`."""
    function = with_arguments("dataset.args", source, args)
    try:
        data = function()
    except Exception as error:
        raise DataError(f"{source} raised {type(error).__name__}: {error}") from error
    if isinstance(data, dict) and "train" in data and set(data) <= KEYS:
        return Dataset(**data)
    return Dataset(data)
