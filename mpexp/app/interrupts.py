"""Ctrl-C and SIGTERM, as one exception that unwinds the job so that its runs are flushed and closed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_received: list[int] = []


class Interrupted(KeyboardInterrupt):
    """Its argument is the signal's number."""


def exit_status(interrupt: KeyboardInterrupt) -> int:
    return 128 + (interrupt.args[0] if isinstance(interrupt, Interrupted) else signal.SIGINT)


def raise_if_interrupted() -> None:
    """A signal that lands in a finaliser, or in code that catches everything, is swallowed. This raises it again."""
    if _received:
        raise Interrupted(_received[0])


def _interrupt(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    # Schedulers and `timeout` repeat SIGTERM, which must not cut the last flush short. A second Ctrl-C may.
    if len(_received) == 1 or number == signal.SIGINT:
        raise Interrupted(number)


@contextmanager
def interruptible() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.signal(number, _interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if _interrupt not in before.values():
            _received.clear()
