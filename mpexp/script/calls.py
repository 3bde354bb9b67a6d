"""Stops a script at its call of `fit`, or of another method of a model, and keeps the arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras

from mpexp.keras_support import internals
from mpexp.keras_support.origins import users_call
from mpexp.parts.edits import CallSite
from mpexp.script.modules import Stop

_CALL = "_mpexp_call"


@dataclass(frozen=True)
class Call:
    model: keras.Model
    method: str
    arguments: dict[str, Any]
    """Those that were given and are not None, by name. The first is always `x`."""
    site: CallSite | None


def call_of(model: keras.Model) -> Call:
    """Gives the call at which the model's script was stopped."""
    return vars(model)[_CALL]


class Stopper:
    """Counts only the outermost calls, so neither the `evaluate` inside a `fit` nor a `super().fit`."""

    def __init__(self, methods: Sequence[str], number: int) -> None:
        self._methods, self._number = methods, number
        self._is_inside = False
        self._hooks: set[Callable[..., Any]] = set()
        self.count = 0
        self.call: Call | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:

            def hook_class_of(made: Any) -> None:
                for name in self._methods if isinstance(made, keras.Model) else ():
                    if hasattr(type(made), name) and getattr(type(made), name) not in self._hooks:
                        undo.enter_context(internals.replaced(type(made), name, functools.partial(self._hook, name)))

            with internals.on_construction(hook_class_of):
                yield

    def _hook(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def stopping(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return method(model, *args, **kwargs)
            self.count += 1
            if self.count == self._number:
                self.call = vars(model)[_CALL] = Call(model, name, _by_name(method, name, args, kwargs), users_call())
                raise Stop
            self._is_inside = True
            try:
                return method(model, *args, **kwargs)
            finally:
                self._is_inside = False

        self._hooks.add(stopping)
        return stopping


def _by_name(method: Callable[..., Any], name: str, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a model's own method takes as `*args` goes by the names in Keras's."""
    own, usual = _positional(method), _positional(getattr(keras.Model, name, method))
    names = [*own, *usual[len(own) :]]
    given = dict(zip(names, args, strict=False)) | kwargs
    return {"x" if [key] == names[:1] else key: value for key, value in given.items() if value is not None}


def _positional(method: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
