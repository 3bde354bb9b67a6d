"""Finds where in the user's code a layer is defined, and where a crash happened."""

import inspect
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras

from mpexp.backend.observed import user_line
from mpexp.evidence import Crash


def definition_of(layer: keras.Layer) -> str | None:
    """`file:line` of the layer's `call`. None for a library's layer."""
    return line_of(layer.function if isinstance(layer, keras.layers.Lambda) else type(layer).call)


def line_of(function: Callable[..., Any]) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and user_line([(code.co_filename, code.co_firstlineno)])


def locate_crash(error: BaseException, phase: str, path_of: Callable[[Any], str | None], default: str) -> Crash:
    """The innermost layer, loss or optimizer on the stack of the error that started it all."""
    frames: list[tuple[FrameType, int]] = []
    cause: BaseException | None = error
    while cause is not None:
        frames += traceback.walk_tb(cause.__traceback__)
        cause = cause.__cause__
    frames.reverse()
    places = (_place(frame, path_of) for frame, _ in frames)
    source = user_line((frame.f_code.co_filename, line) for frame, line in frames)
    return Crash(next(filter(None, places), default), phase, summarise(error), source)


def summarise(error: BaseException) -> str:
    """The error's type and the lines that matter, without the graph dump that TensorFlow appends."""
    text = str(getattr(error, "message", error)).rpartition("Error encountered:")[2]
    lines = [line.strip() for line in text.splitlines()]
    lines = [
        line for line in lines if line and not line.startswith(("File ", "Graph execution", "Detected at", "in user"))
    ]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300]}"


def _place(frame: FrameType, path_of: Callable[[Any], str | None]) -> str | None:
    owner = frame.f_locals.get("self")
    if isinstance(owner, keras.Optimizer):
        return "optimizer"
    if isinstance(owner, keras.Loss) or (isinstance(owner, keras.Model) and frame.f_code.co_name == "compute_loss"):
        return "loss"
    return path_of(owner) if isinstance(owner, keras.Layer) else None
