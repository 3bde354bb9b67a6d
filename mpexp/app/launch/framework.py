"""Starting Keras on the chosen backend."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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
