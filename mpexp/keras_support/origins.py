"""Where the user's code creates a layer, a loss or an optimizer."""

import inspect
import itertools
import traceback
from types import CodeType, FrameType
from typing import Any, NamedTuple

from mpexp.parts.sources import is_users, user_line


class CallSite(NamedTuple):
    """One call in a file. Lines count from 1, and columns in bytes from 0."""

    file: str
    span: tuple[int | None, ...]
    """Its first and last line, and its first and last column."""


class Origin(NamedTuple):
    line: str | None
    call: CallSite | None
    """The user's call of the part's own constructor. None if a library makes the part."""


def origin_of(part: Any, outermost: CodeType) -> Origin:
    """Call it from inside the part's constructor. It looks no further up the stack than a frame of `outermost`."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is outermost:
            break
        frames.append(frame)
        if frame.f_locals.get("self") is part:
            frames.clear()
    is_direct = bool(frames) and is_users(frames[0].f_code.co_filename)
    line = user_line((frame.f_code.co_filename, frame.f_lineno) for frame in frames)
    return Origin(line, call_site(frames[0]) if is_direct else None)


def call_site(frame: FrameType) -> CallSite:
    """Gives the call that the frame is making. An instruction takes two bytes."""
    span = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return CallSite(frame.f_code.co_filename, span)
