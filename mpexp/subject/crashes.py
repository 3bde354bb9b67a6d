"""Finds where in the user's code a layer is defined, and where a crash happened."""

import inspect
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras

from mpexp.errors import summarise
from mpexp.evidence import Crash
from mpexp.formats.floats import HALF
from mpexp.keras_support.internals import added_losses
from mpexp.keras_support.paths import layer_paths
from mpexp.keras_support.tensors import dtype_of
from mpexp.parts.sources import is_users, telling_line, user_line

STEPS = ("train_step", "test_step", "predict_step")
MODULE = "A policy does not reach inside a torch.nn.Module: Keras casts its input, and leaves its weights in float32."


def definition_of(layer: keras.Layer) -> str | None:
    """Gives `file:line` of the layer's `call`, or None for a library's layer."""
    return line_of(layer.function if isinstance(layer, keras.layers.Lambda) else type(layer).call)


def line_of(function: Callable[..., Any]) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and user_line([(code.co_filename, code.co_firstlineno)])


def locate_crash(error: BaseException, phase: str, path_of: Callable[[Any], str | None], default: str) -> Crash:
    """Finds the innermost layer, loss or optimizer on the stack of the error that started it all."""
    frames: list[tuple[FrameType, int]] = []
    cause: BaseException | None = error
    while cause is not None:
        frames += traceback.walk_tb(cause.__traceback__)
        cause = cause.__cause__
    frames.reverse()
    # A training ends with its scoring.
    if phase == "in the training step" and any(frame.f_code.co_name == "evaluate" for frame, _ in frames):
        phase = "in evaluate"
    layer = _adds_half_loss(frames)
    if layer is not None:
        problem = (
            "It gives add_loss, or an activity regularizer gives it, a half-precision value that Keras cannot add to "
            "the float32 loss."
        )
        return Crash(path_of(layer) or default, phase, f"{problem} {summarise(error)}", definition_of(layer))
    places = (_place(frame, path_of) for frame, _ in frames)
    source = telling_line((frame.f_code.co_filename, line) for frame, line in frames)
    where = next(filter(None, places), default)
    # The model's own code is its `call`, unless one of its steps crashed outside that.
    methods = (frame.f_code.co_name for frame, _ in frames if is_users(frame.f_code.co_filename))
    method = next((name for name in methods if name in ("call", *STEPS)), None)
    in_module = any(isinstance(frame.f_locals.get("self"), keras.layers.TorchModuleWrapper) for frame, _ in frames)
    text = f"{summarise(error)} {MODULE}" if in_module else summarise(error)
    return Crash(method if where == default and method in STEPS else where, phase, text, source)


def _adds_half_loss(frames: list[tuple[FrameType, int]]) -> keras.Layer | None:
    """Finds the layer behind a crash where Keras sums the losses, by when the layer at fault has left the stack."""
    frame = next((frame for frame, _ in frames if _place(frame, lambda layer: "layer")), None)
    if frame is None or frame.f_code is not keras.Model.compute_loss.__code__:
        return None
    model = frame.f_locals["self"]
    layers = (*layer_paths(model).values(), model)
    return next((layer for layer in layers if any(dtype_of(loss) in HALF for loss in added_losses(layer))), None)


def _place(frame: FrameType, path_of: Callable[[Any], str | None]) -> str | None:
    owner = frame.f_locals.get("self")
    if isinstance(owner, keras.Optimizer):
        return "optimizer"
    if isinstance(owner, keras.Metric):
        return f"metric/{owner.name}"
    if isinstance(owner, keras.Loss) or (isinstance(owner, keras.Model) and frame.f_code.co_name == "compute_loss"):
        return "loss"
    return path_of(owner) if isinstance(owner, keras.Layer) else None
