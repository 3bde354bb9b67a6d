"""Data from the user's own function."""

from typing import Any

from mpexp.data.dataset import Dataset
from mpexp.data.splits import as_dataset
from mpexp.errors import DataError
from mpexp.parts.sources import with_arguments


def custom(*, source: str, args: dict[str, Any] | None = None) -> Dataset:
    """The function takes `args`, and returns the data in any form that `as_dataset` takes."""
    function = with_arguments("dataset.args", source, args)
    try:
        data = function()
    except Exception as error:
        raise DataError(f"{source} raised {type(error).__name__}: {error}") from error
    return as_dataset(data)
