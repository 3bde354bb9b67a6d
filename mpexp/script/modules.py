"""Runs the user's files afresh: patched if need be, and so that a script can be stopped for good."""

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from mpexp.keras_support import internals
from mpexp.parts.edits import Patch, lines_of
from mpexp.parts.sources import is_users

STOP = f"__import__({__name__!r}, fromlist=['Stop']).Stop"
GUARDS = f"""
try:
    pass
except {STOP}:
    raise
finally:
    if not isinstance(__import__('sys').exception(), {STOP}):
        pass
"""


class Stop(BaseException):
    """Ends a script. None of its `except` or `finally` blocks runs, since they often save the model."""


@contextmanager
def afresh(entry: Path, patch: Patch | None = None) -> Iterator[None]:
    """Inside it, an import of a file beside `entry` or in the current folder runs that file again.

    It leaves no `__pycache__`.
    """
    hidden = {
        name: module
        for name, module in sys.modules.items()
        if name != "__main__" and is_of_program(getattr(module, "__dict__", {}).get("__file__") or "", entry)
    }

    def wrap(get_code: Callable[[SourceFileLoader, str], CodeType]) -> Callable[[SourceFileLoader, str], CodeType]:
        def compiling(loader: SourceFileLoader, name: str) -> CodeType:
            return _compiled(loader.path, patch) if is_of_program(loader.path, entry) else get_code(loader, name)

        return compiling

    for name in hidden:
        del sys.modules[name]
    try:
        with internals.replaced(SourceFileLoader, "get_code", wrap):
            yield
    finally:
        sys.modules.update(hidden)


def is_of_program(file: str, entry: Path) -> bool:
    is_near = file.startswith((f"{entry.parent}/", f"{Path.cwd()}/"))
    return file.endswith(".py") and is_near and is_users(file)


def _compiled(file: str, patch: Patch | None) -> CodeType:
    if patch and file in patch.files:
        module = ast.parse("".join(patch.files[file][1]), file)
        _renumber(module, patch.old_numbers(file))
    else:
        module = ast.parse("".join(lines_of(file)), file)
    for node in [node for node in ast.walk(module) if isinstance(node, ast.Try)]:
        _guard(node)
    return compile(module, file, "exec", dont_inherit=True)


def _renumber(module: ast.Module, numbers: list[int]) -> None:
    """A culprit's line must be one of the user's own file, and TensorFlow reads a function's text from there."""
    for node in ast.walk(module):
        fields = vars(node)
        if "lineno" in fields:
            node.lineno, node.end_lineno = numbers[node.lineno - 1], numbers[node.end_lineno - 1]  # type: ignore[attr-defined]
            fields["end_col_offset"] = max(fields["col_offset"], fields["end_col_offset"])


def _guard(statement: ast.Try) -> None:
    guards = ast.parse(GUARDS).body[0]
    for node in ast.walk(guards):
        ast.copy_location(node, statement)
    assert isinstance(guards, ast.Try) and isinstance(guards.finalbody[0], ast.If)
    statement.handlers = guards.handlers + statement.handlers
    if statement.finalbody:
        guards.finalbody[0].body = statement.finalbody
        statement.finalbody = guards.finalbody
