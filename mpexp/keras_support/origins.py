"""Where the user's code creates a layer, a loss or an optimizer."""

import inspect
import itertools
import traceback
from types import CodeType, FrameType
from typing import Any, NamedTuple

from mpexp.parts.edits import CallSite
from mpexp.parts.sources import is_users, user_line


class Origin(NamedTuple):
    line: str | None
    call: CallSite | None
    """The user's call of the part's constructor, or of a function that only calls that, as `layers.add` does."""


def origin_of(part: Any, outermost: CodeType) -> Origin:
    """Call it from inside the part's constructor. It looks no further up the stack than a frame of `outermost`."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is outermost:
            break
        frames.append(frame)
        if frame.f_locals.get("self") is part:
            frames.clear()
    callers = frames[1:] if frames and _passes_arguments_on(frames[0]) else frames
    caller = callers[0] if callers and is_users(callers[0].f_code.co_filename) else None
    line = user_line((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
    return Origin(line, caller and call_site(caller))


def _passes_arguments_on(frame: FrameType) -> bool:
    """Tells whether this is one of the plain functions in `keras.layers`, which hand their keywords to a layer."""
    code = frame.f_code
    is_of_layers = frame.f_globals.get("__name__", "").startswith("keras.src.layers.")
    return is_of_layers and code.co_qualname == code.co_name and bool(code.co_flags & inspect.CO_VARKEYWORDS)


def users_call(within: int | None = None) -> CallSite | None:
    """Gives the innermost call that the user's code is making, if that is `within` so many calls of the caller."""
    stack = itertools.islice(traceback.walk_stack(inspect.currentframe()), 2, within and 2 + within)
    return next((call_site(frame) for frame, _ in stack if is_users(frame.f_code.co_filename)), None)


def call_site(frame: FrameType) -> CallSite:
    """Gives the call that the frame is making. An instruction takes two bytes."""
    span = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return CallSite(frame.f_code.co_filename, span)
