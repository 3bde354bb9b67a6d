"""The user's code that builds the model, in files that can be patched: a script, or a function."""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import keras

from mpexp.errors import ModelError, MpexpError, raise_if_out_of_memory, summarise
from mpexp.keras_support import internals
from mpexp.keras_support.building import Construction
from mpexp.parts.edits import Edit, Patch, call_at, inserting, lines_of, parsed
from mpexp.parts.sources import Line
from mpexp.script.calls import Call, call_of
from mpexp.script.modules import afresh, is_of_program
from mpexp.script.running import Script
from mpexp.script.switching import Switches, switch_lines
from mpexp.settings import FLOAT32


class Program(Protocol):
    def switch_to(self, policy: str) -> list[Edit | None]:
        """Gives the edits that switch the policy on. None stands for one that cannot be made."""

    def finished_model(self) -> tuple[Line, str] | None:
        """Gives a statement before which the model is finished, and the expression for it there."""

    def patched(self, patch: Patch) -> AbstractContextManager[None]:
        """Inside it, the builder runs the patched text, which alone sets the policy."""


class ScriptProgram:
    """A script. Its first run is in float32, and shows the data and how the script treats the policy."""

    def __init__(self, script: Script, methods: Sequence[str], seed: int) -> None:
        self.script, self._methods, self._seed = script, methods, seed
        self._switches = Switches()
        self._patch: Patch | None = None
        self.first = Construction(FLOAT32, postpones=True)
        self.called: list[keras.Layer] = []
        """The layers that the first run called on data."""

    @property
    def call(self) -> Call:
        return call_of(self.first.model)

    @property
    def policy(self) -> str | None:
        """The policy that the script sets itself."""
        return self._switches.policy

    @property
    def place(self) -> str:
        """Says which call is examined."""
        site = self.call.site
        line = f"{Path(site.file).name}:{site.line[1]}" if site else self.script.path.name
        if self.script.call == 1:
            return f"the first call of {self.call.method}, at {line}"
        return f"call {self.script.call}, of {self.call.method} at {line}"

    def run_first(self) -> None:
        keras.utils.set_random_seed(self._seed)
        try:
            with internals.noting_calls(self.called):
                self.first.run(lambda: self._run(self._switches))
        except MpexpError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            # TensorFlow's own text begins with a traceback.
            cause = getattr(getattr(error, "ag_error_metadata", None), "cause_message", None) or summarise(error)
            raise ModelError(
                f"{self.script.source} raised in float32, before the call that is examined, so the precision is not "
                f"the cause. Mend it until `python {self.script.source}` runs from this folder, and give its arguments "
                f"after --.\n  {cause}"
            ) from error

    def build(self) -> keras.Model:
        return self._run(Switches())

    def switch_to(self, policy: str) -> list[Edit | None]:
        return self._switches.edits(policy)

    def finished_model(self) -> tuple[Line, str] | None:
        site = self.call.site
        call = site and call_at(site)
        if not (site and call and isinstance(call.func, ast.Attribute)):
            return None
        return _named(site.line, call.func.value)

    @contextmanager
    def patched(self, patch: Patch) -> Iterator[None]:
        self._patch = patch
        try:
            yield
        finally:
            self._patch = None

    def _run(self, switches: Switches) -> keras.Model:
        """A script that lowers the precision itself does so where it says, so what it makes earlier stays float32."""
        instead = None if self._patch else keras.config.dtype_policy().name
        with switches.noting(bool(self._patch or self.policy), instead), internals.default_seeds_from(self._seed):
            return self.script.run(self._methods, self._patch).model


class FunctionProgram:
    """A builder that is imported anew at each call, as `model.source` is."""

    def __init__(self, file: str, definition: ast.FunctionDef, knows_keras: bool) -> None:
        self._file, self._definition, self._knows_keras = file, definition, knows_keras

    @staticmethod
    def of(function: Callable[..., Any]) -> "FunctionProgram | None":
        """Gives None unless the function is defined in a file of the user's."""
        function = inspect.unwrap(function)
        file = function.__code__.co_filename if inspect.isfunction(function) else ""
        module = parsed(lines_of(file)) if is_of_program(file, Path(file)) else None
        for node in module.body if module else ():
            if isinstance(node, ast.FunctionDef) and node.name == function.__name__:
                return FunctionProgram(file, node, "keras" in function.__globals__)
        return None

    def switch_to(self, policy: str) -> list[Edit | None]:
        body = self._definition.body[1:] if ast.get_docstring(self._definition) else self._definition.body
        first = next(node for node in body if not isinstance(node, ast.Import | ast.ImportFrom))
        return [inserting((self._file, first.lineno), switch_lines(policy, self._knows_keras))]

    def finished_model(self) -> tuple[Line, str] | None:
        last = self._definition.body[-1]
        return _named((self._file, last.lineno), last.value) if isinstance(last, ast.Return) else None

    @contextmanager
    def patched(self, patch: Patch) -> Iterator[None]:
        with afresh(Path(self._file), patch), internals.global_policy("float32"):
            yield


def _named(line: Line, model: ast.expr | None) -> tuple[Line, str] | None:
    """An expression that calls something might give another model each time."""
    if model is None or any(isinstance(node, ast.Call) for node in ast.walk(model)):
        return None
    return line, ast.unparse(model)
