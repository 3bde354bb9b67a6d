"""How a script sets the global policy, and the edits that make it set another."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras

from mpexp.formats.precisions import KERAS_POLICIES
from mpexp.keras_support import internals
from mpexp.keras_support.origins import call_site
from mpexp.parts.edits import CallSite, Edit, call_at, inserting, replacing
from mpexp.parts.sources import is_users


class Moment(NamedTuple):
    """A call in the user's code, and whether that code knows the name `keras` by then."""

    site: CallSite
    knows_keras: bool


class Switches:
    """What one run of a script did about the global policy."""

    def __init__(self) -> None:
        self.policy: str | None = None
        """The last policy other than float32 that it set."""
        self._lowering: list[Moment | None] = []
        self._resetting: list[Moment | None] = []
        """Where it set float32, or cleared the session."""
        self._first_layer: Moment | None = None
        self._callers: set[Any] = set()

    @contextmanager
    def noting(self, is_obeyed: bool, instead: str | None) -> Iterator[None]:
        """Unless it `is_obeyed`, a switch does nothing. One to a lower precision gives `instead`, if that is given."""
        self._callers = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}

        def on_switch(name: str) -> str | None:
            is_lowering = name in KERAS_POLICIES and name != "float32"
            (self._lowering if is_lowering else self._resetting).append(next(self._moments(), None))
            if is_lowering:
                self.policy = name
            if not is_obeyed:
                return None
            return instead if is_lowering and instead else name

        try:
            with (
                internals.global_policy("float32" if is_obeyed else keras.config.dtype_policy().name),
                internals.intercepting_policies(on_switch),
                internals.on_construction(self._note_layer),
            ):
                yield
        finally:
            self._callers = set()

    def edits(self, policy: str) -> list[Edit | None]:
        """Gives what makes the script run under the policy. None stands for an edit that cannot be made."""
        if self.policy == policy:
            return []
        if self.policy:
            return [moment and _with_argument(moment.site, policy) for moment in self._lowering]
        edits = [moment and _switch_at(moment, policy, after=True) for moment in self._resetting]
        return [*edits, _switch_at(self._first_layer, policy)] if self._first_layer else edits or [None]

    def _note_layer(self, made: Any) -> None:
        """Code that has yet to import Keras may have yet to choose the backend."""
        if isinstance(made, keras.Layer) and not self._first_layer and not self._resetting:
            outermost_first = list(self._moments())[::-1]
            self._first_layer = max(outermost_first, key=lambda moment: moment.knows_keras, default=None)

    def _moments(self) -> Iterator[Moment]:
        """Gives the script's calls that led here, innermost first."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame not in self._callers and is_users(frame.f_code.co_filename):
                yield Moment(call_site(frame), "keras" in frame.f_globals or "keras" in frame.f_locals)


def switch_lines(policy: str, knows_keras: bool) -> list[str]:
    line = f'keras.mixed_precision.set_global_policy("{policy}")'
    return [line] if knows_keras else ["import keras", line]


def _switch_at(moment: Moment, policy: str, after: bool = False) -> Edit | None:
    return inserting(moment.site.line, switch_lines(policy, moment.knows_keras), after)


def _with_argument(site: CallSite, policy: str) -> Edit | None:
    call = call_at(site)
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)] if call else []
    return replacing(site.file, arguments[0], f'"{policy}"') if len(arguments) == 1 else None
