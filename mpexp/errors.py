"""The errors that mpexp raises on purpose."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_EXHAUSTED = re.compile(
    r"resource_?exhausted|out ?of ?memory|can't allocate memory|alloc_failed|Dst tensor is not initialized",
    re.IGNORECASE,
)
_PROBABLY_EXHAUSTED = re.compile(r"CU(BLAS|DNN)_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)|valid cuDNN algorithm")
"""NVIDIA's libraries fail so when they find no room for their workspace, and seldom for another reason."""
AUDIT_MEMORY = (
    "The audit ran out of memory, so it says nothing about the precision. It holds two models, and a replay peaks at "
    "about three times a training's memory."
)


class MpexpError(Exception):
    """The job could not run. The message gives the value, the rule and the way out, and needs no traceback.

    When the user's own code raised, that exception is the `__cause__`.
    """


class DataError(MpexpError):
    """The data is unusable in any precision."""


class NotFiniteError(DataError):
    """The data holds NaN or infinity."""


class ModelError(MpexpError):
    """The model cannot be built or trained even in float32."""


class CannotResumeError(MpexpError):
    """The checkpoint is of another training, or cannot be read. Nothing has been changed."""

    def __init__(self, reason: str, way_out: str = "") -> None:
        super().__init__(f"{reason} {way_out}".strip())
        self.reason = reason


class OutOfMemoryError(MpexpError):
    """The machine is too small for the audit, which says nothing about the precision."""


def raise_if_out_of_memory(error: BaseException, what: str = AUDIT_MEMORY) -> None:
    """Call wherever an error would become evidence, or be passed over."""
    if isinstance(error, OutOfMemoryError):
        raise error
    cause: BaseException | None = error
    while cause is not None:
        text = f"{type(cause).__name__}: {cause}"
        is_certain = isinstance(cause, MemoryError) or _EXHAUSTED.search(text)
        if is_certain or _PROBABLY_EXHAUSTED.search(text):
            doubt = "" if is_certain else f" That is the usual cause of this error: {summarise(cause)}."
            raise OutOfMemoryError(
                f"{what}{doubt} Reduce batch_size (train.batch_size on the command line) or the size of each row, "
                "or use device=cpu."
            ) from error
        cause = cause.__cause__ or cause.__context__


def summarise(error: BaseException) -> str:
    """Gives the error's type and the lines that matter, without the graph dump that TensorFlow appends."""
    text = str(getattr(error, "message", error)).rpartition("Error encountered:")[2]
    lines = [line.strip() for line in text.splitlines()]
    noise = ("File ", "Graph execution", "Detected at", "in user")
    lines = [line for line in lines if line and not line.startswith(noise)]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300]}"


@contextmanager
def tolerated() -> Iterator[None]:
    """Passes over any error but running out of memory."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
