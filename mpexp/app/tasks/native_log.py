"""Keeps what native code writes to standard error out of the terminal, since no setting silences all of it."""

import faulthandler
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

STDERR = 2


class NativeLog:
    """Collects what native code writes in a temporary file until it is given one to keep it in."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._collected: IO[bytes] | None = None

    def keep_in(self, file: Path) -> None:
        self._file = file
        if self._collected is None:
            return
        with file.open("ab") as log:
            os.dup2(log.fileno(), STDERR)
            self._collected.seek(0)
            log.write(self._collected.read())
        self._collected = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Python's own `sys.stderr` still reaches the user, and so does the place of a native crash."""
        original = sys.stderr
        if original is not sys.__stderr__ or original is None:
            yield
            return
        original.flush()
        with (
            self._file.open("ab") if self._file else tempfile.TemporaryFile() as native,
            open(os.dup(STDERR), "w", buffering=1, encoding=original.encoding, errors="backslashreplace") as stream,  # noqa: PTH123
        ):
            os.dup2(native.fileno(), STDERR)
            self._collected = None if self._file else native
            sys.stderr = stream
            faulthandler.enable(stream, all_threads=False)
            try:
                yield
            finally:
                faulthandler.disable()
                os.dup2(stream.fileno(), STDERR)
                sys.stderr, self._collected = original, None
