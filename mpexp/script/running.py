"""Runs a script as `python` would, up to the call that is examined."""

import atexit
import importlib.util
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from mpexp.errors import ModelError
from mpexp.keras_support import internals
from mpexp.parts.edits import Patch
from mpexp.parts.sources import is_users, stack_lines
from mpexp.script.calls import Call, Stopper
from mpexp.script.modules import Stop, afresh

LAST_LINES = 6
"""So much of what a script printed is quoted when it exits."""
OWN_LOOP = """\
If it trains in a loop of its own, make the loop's body a step, and let fit run the loop:
  class Trainer(keras.Model):
      def train_step(self, batch):
          ...  # one pass of the loop's body, on self and self.optimizer
          return {"loss": loss}

  trainer = Trainer(model.input, model.output)
  trainer.compile(optimizer)
  trainer.fit(dataset, epochs=epochs)
If it only predicts, use task=scan. If it needs arguments, give them last: mpexp train.py -- --epochs 3"""


@dataclass(frozen=True)
class Script:
    source: str
    argv: Sequence[Any] = ()
    call: int = 1
    """The number of the call that is examined."""

    @property
    def path(self) -> Path:
        return Path(self.source).expanduser().resolve()

    def run(self, methods: Sequence[str], patch: Patch | None = None) -> Call:
        """Gives the call of one of these methods. Raises what the script raises."""
        stopper, printed = Stopper(methods, self.call), _Printed()
        try:
            with afresh(self.path, patch), redirect_stdout(printed), redirect_stderr(printed), stopper.watching():
                self._execute()
        except Stop:
            assert stopper.call
            return stopper.call
        except SystemExit as exit_:
            if exit_.code:
                reason = f"status {exit_.code}" if isinstance(exit_.code, int) else repr(str(exit_.code))
                raise ModelError(
                    f"{self.source} exited with {reason} before it called {_listed(methods)}. Its arguments go last, "
                    f"as in: mpexp {self.source} -- --epochs 3{printed.end()}"
                ) from None
        if stopper.count:
            raise ModelError(
                f"model.call={self.call}, but {self.source} makes only {stopper.count} of the calls that count, which "
                f"are those of {_listed(methods)}."
            )
        raise ModelError(f"{self.source} ran to its end and never called a model's {_listed(methods)}.\n{OWN_LOOP}")

    def _execute(self) -> None:
        spec = importlib.util.spec_from_file_location("__main__", self.path)
        assert spec and spec.loader
        module, folder = importlib.util.module_from_spec(spec), str(self.path.parent)
        # A pipeline may import a neighbour only when it is read.
        if folder not in sys.path:
            sys.path.append(folder)
        with (
            mock.patch.object(sys, "argv", [self.source, *map(str, self.argv)]),
            mock.patch.object(sys, "path", [folder, *sys.path]),
            mock.patch.dict(os.environ),
            chdir(Path.cwd()),
            _as_main(module),
            internals.replaced(atexit, "register", _only_of_libraries),
        ):
            spec.loader.exec_module(module)


class _Printed(io.TextIOWrapper):
    """Takes the place of the terminal, where a script that runs several times would bury the verdict."""

    def __init__(self) -> None:
        self._bytes = io.BytesIO()
        super().__init__(self._bytes, "utf-8", "backslashreplace", write_through=True)

    def end(self) -> str:
        lines = self._bytes.getvalue().decode(errors="replace").splitlines()[-LAST_LINES:]
        return "".join(f"\n  {line}" for line in lines)


@contextmanager
def _as_main(module: Any) -> Iterator[None]:
    before, sys.modules["__main__"] = sys.modules["__main__"], module
    try:
        yield
    finally:
        sys.modules["__main__"] = before


def _only_of_libraries(register: Callable[..., Any]) -> Callable[..., Any]:
    """What a script leaves for the exit comes after the call too."""

    def registering(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callers = (file for file, _ in stack_lines() if not file.startswith(str(Path(__file__).parents[1])))
        return function if is_users(next(callers, "<")) else register(function, *args, **kwargs)

    return registering


def _listed(methods: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(methods[:-1]), methods[-1]]))
