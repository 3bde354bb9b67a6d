"""How a job ends early: a signal as one exception that lets its runs be closed, and an error in words."""

import errno
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any

from mpexp.errors import MpexpError

_received: list[int] = []
_deferring = threading.Event()
FRAMEWORKS = ("mpexp", "keras", "tensorflow", "jax", "hydra", "omegaconf", "optree", "numpy", "laspy")
DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
"""Schedulers announce a time limit with the first two, and a terminal that closes sends the third."""


class JobInterruptedError(MpexpError):
    """A signal stopped one job of a sweep, and its launcher will not run it again."""


class Interrupted(KeyboardInterrupt):
    """A signal has interrupted the work. The exception's argument is the signal's number."""


def exit_status(interrupt: KeyboardInterrupt) -> int:
    return 128 + (interrupt.args[0] if isinstance(interrupt, Interrupted) else signal.SIGINT)


def raise_if_interrupted() -> None:
    """A signal that lands in a finaliser, or in code that catches everything, is swallowed. This raises it again."""
    if _received:
        raise Interrupted(_received[0])


def _interrupt(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    # Schedulers and `timeout` repeat SIGTERM, which must not cut the last flush short. A second Ctrl-C may.
    if not _deferring.is_set() if len(_received) == 1 else number == signal.SIGINT:
        raise Interrupted(number)


@contextmanager
def deferring() -> Iterator[None]:
    """The first signal only takes effect at `raise_if_interrupted`."""
    _deferring.set()
    try:
        yield
    finally:
        _deferring.clear()


@contextmanager
def interruptible() -> Iterator[dict[int, Any]]:
    """Gives the handlers whose place it takes. A warning signal that is ignored, as under nohup, stays so."""
    if threading.current_thread() is not threading.main_thread():
        yield {}
        return
    of_submitit = getattr(signal, f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL')}", signal.SIGUSR2)
    heeded = {number for number in (*WARNING_SIGNALS, of_submitit) if signal.getsignal(number) != signal.SIG_IGN}
    before: dict[int, Any] = {one: signal.signal(one, _interrupt) for one in {signal.SIGINT, signal.SIGTERM, *heeded}}
    try:
        yield before
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if _interrupt not in before.values():
            _received.clear()


@contextmanager
def stopping_for_the_launcher() -> Iterator[None]:
    """A signal first stops the job inside, which keeps its checkpoint and closes its runs.

    Only then does it reach the launcher's own handler. That of submitit queues the job again and exits.
    """
    with interruptible() as before:
        try:
            yield
        except Interrupted:
            handlers = {number: before.get(number) for number in _received if number != signal.SIGINT}
            foreign = {number: handler for number, handler in handlers.items() if handler is not _interrupt}
            waiting = {number: handler for number, handler in foreign.items() if callable(handler)}
            if not waiting:
                raise
            cause = f"It was interrupted by {signal.Signals(_received[0]).name}."
            try:
                for number, handler in waiting.items():
                    handler(number, None)
            except Exception as refusal:
                raise JobInterruptedError(f"{cause} {refusal}") from None
            raise JobInterruptedError(cause) from None


def describe(error: BaseException) -> str:
    if isinstance(error, MpexpError):
        return "\n".join([str(error), *_user_frames(error.__cause__)])
    if isinstance(error, OSError) and error.errno in DISK_TROUBLE:
        place = error.filename or "A file"
        return (
            f"{place} cannot be written or read: {error.strerror}. Check the free space and the permissions, or "
            "send the results elsewhere with hydra.run.dir (hydra.sweep.dir in a sweep)."
        )
    frames = _user_frames(error)
    if frames:
        return "\n".join([f"{type(error).__name__}: {error}", *frames])
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error)).rstrip()}"


def _user_frames(error: BaseException | None) -> list[str]:
    if error is None:
        return []
    specs = filter(None, map(find_spec, FRAMEWORKS))
    theirs = tuple(f"{Path(spec.origin).parent}{os.sep}" for spec in specs if spec.origin)
    standard = str(Path(traceback.__file__).parent)

    def is_users(file: str) -> bool:
        in_standard_library = file.startswith(standard) and "site-packages" not in file
        generated = file.startswith("<") or "__autograph_generated" in file
        return not (file.startswith(theirs) or in_standard_library or generated)

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    if not frames:
        return _user_frames(error.__cause__)
    return ["In your code:", "".join(traceback.format_list(frames[-20:])).rstrip()]


def describe_lost(error: BaseException) -> str:
    """Describes the error of a job that left no outcome. The traceback is left out, since it is only the launcher's."""
    if isinstance(error, MpexpError | OSError):
        return describe(error)
    return f"The launcher lost this job. {type(error).__name__}: {str(error).strip()[:1000]}"
