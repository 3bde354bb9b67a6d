"""What mpexp takes from the arguments of a script's call: the data, the settings and the callbacks."""

import copy
import math
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from mpexp.data.dataset import Dataset
from mpexp.data.splits import is_stream
from mpexp.errors import DataError
from mpexp.observations import Unexamined
from mpexp.script.calls import Call
from mpexp.training.batches import PARTS, length_of, parts_of, rows_of, take_rows, to_arrays
from mpexp.training.sample import sample_rows

MOST_BATCHES, MOST_VALIDATION_BATCHES = 64, 16
"""An audit or a scan takes this much of a larger dataset."""
STEERING = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)
"""Callbacks of exactly these classes are known to write nothing."""
TAKEN = {*PARTS, "validation_data", "validation_split", "class_weight", "batch_size", "epochs", "shuffle", "callbacks"}
TAKEN |= {"steps_per_epoch", "steps", "validation_steps", "verbose", "return_dict"}


def dataset_of(call: Call) -> Dataset:
    """Holds out the last rows for `validation_split`, as `fit` does."""
    given = call.arguments
    if "x" not in given:
        raise DataError(f"The script calls {call.method} without data. Give it x.")
    train, validation = given["x"], given.get("validation_data")
    if not is_stream(train) and (given.keys() & PARTS[1:] or isinstance(train, tuple | list)):
        train = tuple(map(given.get, PARTS))
    if validation is None and given.get("validation_split") and not is_stream(train):
        arrays = to_arrays(parts_of(train))
        kept = math.floor(rows_of(arrays) * (1 - given["validation_split"]))
        train, validation = (_rows(train, arrays, rows) for rows in (slice(kept), slice(kept, None)))
    return Dataset(
        train,
        validation,
        steps_per_epoch=given.get("steps_per_epoch", given.get("steps")),
        validation_steps=given.get("validation_steps"),
        class_weight=given.get("class_weight"),
    )


def bounded(dataset: Dataset, call: Call, batch_size: int, most: int = MOST_BATCHES) -> Dataset:
    """Gives the part that an audit takes, with a word on the rest."""
    is_sequence = not call.arguments.get("shuffle", True)
    train, steps, left_out = _part(dataset.train, dataset.steps_per_epoch, batch_size, most, is_sequence)
    if call.method == "fit" and not is_sequence and not is_stream(train):
        arrays = to_arrays(parts_of(train))
        train = _rows(train, arrays, np.random.default_rng(0).permutation(rows_of(arrays)))
    unexamined = [Unexamined("further rows", f"{left_out} train.steps_per_epoch takes more.")] if left_out else []
    dataset = replace(dataset, train=train, steps_per_epoch=steps)
    if dataset.validation is not None:
        held_out, steps, left_out = _part(
            dataset.validation, dataset.validation_steps, batch_size, MOST_VALIDATION_BATCHES, is_sequence
        )
        unexamined += [Unexamined("further validation rows", left_out)] if left_out else []
        dataset = replace(dataset, validation=held_out, validation_steps=steps)
    return replace(dataset, unexamined=(*dataset.unexamined, *unexamined))


def ignored_arguments(call: Call) -> list[str]:
    return [name for name in call.arguments if name not in TAKEN]


def callbacks_of(call: Call) -> list[keras.callbacks.Callback]:
    given = call.arguments.get("callbacks", [])
    return list(keras.tree.flatten(given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given))


def steering_callbacks(call: Call) -> list[keras.callbacks.Callback]:
    """Gives new copies of those that an audit runs."""
    return [copy.copy(callback) for callback in callbacks_of(call) if type(callback) in STEERING]


def unrun_callbacks(call: Call) -> list[Unexamined]:
    """Keras's other callbacks only record. One of the user's may also steer the training."""
    own = [
        type(one).__name__ for one in callbacks_of(call) if not type(one).__module__.startswith(("keras.", "mpexp."))
    ]
    reason = "An audit runs no callback that might write a file or report to a service. task=train does."
    return [Unexamined(name, reason) for name in dict.fromkeys(own)]


def _part(data: Any, steps: int | None, batch_size: int, most: int, is_sequence: bool) -> tuple[Any, int | None, str]:
    """Gives the data, its steps, and a sentence if anything is left out. A sequence keeps its first rows."""
    if is_stream(data):
        length = length_of(data)
        if length is None and steps is None:
            return data, most, f"The length of the data is unknown, and at most {most} batches were taken."
        if min(steps or math.inf, length or math.inf) <= most:
            return data, steps, ""
        return data, most, f"The first {most} batches were taken."
    arrays = to_arrays(parts_of(data))
    rows, kept = rows_of(arrays), most * batch_size
    if rows <= kept:
        return data, steps, ""
    part = take_rows(arrays, slice(kept)) if is_sequence else sample_rows(arrays, batch_size, most)
    which = "the first" if is_sequence else "evenly spaced, and those with the largest inputs"
    return _rows(data, part, slice(None)), None, f"{kept:,} of the {rows:,} rows were taken: {which}."


def _rows(data: Any, arrays: tuple, rows: slice | np.ndarray) -> Any:
    """A lone `x` stays bare, which is how `fit` hands it to the step."""
    taken = take_rows(arrays, rows)
    return taken if parts_of(data) is data else taken[0]
