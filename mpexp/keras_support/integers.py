"""Keras's int8 and int4. They replace a layer's float weights, so mpexp puts each call of `quantize` off until the
layer has the weights that are to be compared.
"""

import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial, wraps
from io import StringIO
from typing import Any, NamedTuple

import keras

from mpexp.formats.precisions import INTEGER_MODES
from mpexp.keras_support import internals
from mpexp.keras_support.paths import layer_paths

_POSTPONED = "_mpexp_postponed"


class Call(NamedTuple):
    """A call of a layer's `quantize`."""

    mode: str
    args: tuple
    kwargs: dict[str, Any]


def has_integers(layer: keras.Layer) -> bool:
    return layer.quantization_mode in INTEGER_MODES and bool(internals.own_variables(layer))


@contextmanager
def postponing(layers: list[keras.Layer]) -> Iterator[None]:
    """A call that would give integers to one of these layers, or to one that is made inside, is only noted."""
    with ExitStack() as hooks:

        def intercept(part: Any) -> None:
            if isinstance(part, keras.Layer) and not isinstance(part, keras.Model):
                hooks.enter_context(internals.replaced(part, "quantize", partial(_noting, part)))

        for layer in layers:
            intercept(layer)
        with internals.on_construction(intercept), internals.replaced(keras.Model, "quantize", _quiet):
            yield


def _noting(layer: keras.Layer, quantize: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(quantize)  # Keras reads its name.
    def note(*args: Any, **kwargs: Any) -> Any:
        mode = next(iter(args), kwargs.get("mode")) or getattr(kwargs.get("config"), "mode", None)
        if mode not in INTEGER_MODES:
            return quantize(*args, **kwargs)
        vars(layer).setdefault(_POSTPONED, Call(mode, args, kwargs))
        return None

    return note


def postponed_calls(model: keras.Layer) -> dict[str, Call]:
    return {path: vars(layer)[_POSTPONED] for path, layer in layer_paths(model).items() if _POSTPONED in vars(layer)}


def forget_postponed(model: keras.Layer) -> None:
    for layer in layer_paths(model).values():
        vars(layer).pop(_POSTPONED, None)


def quantize(model: keras.Model, mode: str, kept: Container[int]) -> None:
    """Makes the builder's own calls, or else those of `model.quantize(mode)`, but not on the layers with these ids."""
    layers = layer_paths(model)
    if not postponed_calls(model):
        with postponing(list(layers.values())):
            model.quantize(mode)
    for path, call in postponed_calls(model).items():
        if id(layers[path]) not in kept:
            with suppress(NotImplementedError):  # This is how a layer tells `model.quantize` to pass it over.
                layers[path].quantize(*call.args, **call.kwargs)
    forget_postponed(model)
    internals.after_quantizing(model, mode)


def _quiet(quantize: Callable[..., Any]) -> Callable[..., Any]:
    """Keras would list as quantized the layers that were only noted."""

    def quietly(*args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
            return quantize(*args, **kwargs)

    return quietly
