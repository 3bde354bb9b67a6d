"""Finds the layers whose outputs an operation outside the layers read when it crashed."""

import itertools
import traceback
from collections.abc import Callable
from typing import Any

import keras

from mpexp.errors import raise_if_out_of_memory
from mpexp.formats.floats import HALF
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import dtype_of, floats_in
from mpexp.parts.sources import is_users
from mpexp.settings import Policy
from mpexp.subject.paired import PairedTrainer
from mpexp.subject.runner import Runner


def read_by_crash(trainer: PairedTrainer, policy: Policy, steps: list[Callable[[Runner], Any]]) -> list[str]:
    """Crashes again, eagerly. The operands of the operation come first, and then the layers that returned last."""
    returned: dict[int, tuple[str, Any]] = {}
    """The innermost layer that returned each half-precision tensor, by its `id`."""
    handed_out: list[int] = []
    running: list[keras.Layer] = []

    def note(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        running.append(layer)
        try:
            outputs = call(*args, **kwargs)
        finally:
            running.pop()
        path = trainer.candidates_path(layer)
        for tensor in floats_in(outputs):
            if path and dtype_of(tensor) in HALF:
                returned.setdefault(id(tensor), (path, tensor))
                handed_out.extend([id(tensor)] if len(running) <= 1 else [])
        return outputs

    try:
        with internals.intercepting_calls(note):
            runner = trainer.candidate(policy, trainer.device.tensor_float32)
            for step in steps:
                step(runner)
    except Exception as error:
        raise_if_out_of_memory(error)
        keys = [*_operands(error), *reversed(handed_out)]
        return list(dict.fromkeys(returned[key][0] for key in keys if key in returned))
    return []


def _operands(error: BaseException) -> list[int]:
    """Gives the `id` of each value that the framework held below the user's last line."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    below = itertools.takewhile(lambda frame: not is_users(frame.f_code.co_filename), frames)
    held = [
        value if isinstance(value, list | tuple) else [value] for frame in below for value in frame.f_locals.values()
    ]
    return [id(value) for values in held for value in values]
