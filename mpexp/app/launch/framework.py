"""Starting Keras on the chosen backend, quietly."""

import faulthandler
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpexp.errors import MpexpError


def start_keras(backend: str) -> None:
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = backend
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with loading_for_good("keras"):
        import keras

    if keras.backend.backend() != backend:
        raise MpexpError(
            f"backend={backend} cannot run in a process where Keras has started on {keras.backend.backend()}. "
            "Run one command for each backend, then task=compare."
        )
    for name in ("tensorflow", "absl", "jax"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def loading_for_good(module: str) -> Iterator[None]:
    """A large import makes a great many objects and frees few. The collector need not search them, now or at exit."""
    if module in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def quiet(log: Path) -> Iterator[None]:
    """Sends what native code writes to standard error into `log`, since no setting silences all of it.

    Python's own `sys.stderr` still reaches the user, and so does the place of a native crash.
    """
    original = sys.stderr
    if original is not sys.__stderr__ or original is None:
        yield
        return
    original.flush()
    with (
        log.open("ab") as native,
        open(os.dup(2), "w", buffering=1, encoding=original.encoding, errors="backslashreplace") as stream,  # noqa: PTH123
    ):
        os.dup2(native.fileno(), 2)
        sys.stderr = stream
        faulthandler.enable(stream, all_threads=False)
        try:
            yield
        finally:
            faulthandler.disable()
            os.dup2(stream.fileno(), 2)
            sys.stderr = original
