"""Edits of the user's source files: as new text, as lines to print, and as a patch for `git apply`."""

import ast
import builtins
import difflib
import io
import linecache
import os
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mpexp.parts.sources import Line

Position = tuple[int, int]
"""A line, from 1, and a column in bytes of UTF-8, from 0."""


class CallSite(NamedTuple):
    """One call in a file."""

    file: str
    span: tuple[int | None, ...]
    """Its first and last line, and its first and last column."""

    @property
    def line(self) -> Line:
        return self.file, self.span[0] or 0


@dataclass(frozen=True)
class Edit:
    """Puts a text in the place of what lies between two positions."""

    file: str
    start: Position
    end: Position
    text: str


@dataclass(frozen=True)
class Patch:
    """The lines of each edited file, before and after."""

    files: dict[str, tuple[list[str], list[str]]]

    @staticmethod
    def of(edits: Sequence[Edit]) -> "Patch | None":
        """Gives None if the result would not be Python."""
        files = {}
        for file in dict.fromkeys(edit.file for edit in edits):
            old = lines_of(file)
            files[file] = old, _edited(old, [edit for edit in dict.fromkeys(edits) if edit.file == file])
        return Patch(files) if all(parsed(new) for _, new in files.values()) else None

    def changes(self) -> list[str]:
        """Gives each changed stretch: `file:line`, the old lines after a minus, and the new ones after a plus."""
        lines = []
        for file, (old, new) in self.files.items():
            for kind, start, end, new_start, new_end in _stretches(old, new):
                if kind != "equal":
                    lines.append(f"{file}:{start + 1}")
                    lines += [f"- {line.rstrip()}" for line in old[start:end]]
                    lines += [f"+ {line.rstrip()}" for line in new[new_start:new_end]]
        return lines

    def old_numbers(self, file: str) -> list[int]:
        """Gives, for each new line, the number of the old line that it stands for or before."""
        numbers: list[int] = []
        for _, start, end, new_start, new_end in _stretches(*self.files[file]):
            numbers += [min(start + 1 + offset, max(end, start + 1)) for offset in range(new_end - new_start)]
        return numbers

    def folder(self) -> Path:
        """Gives the folder in which the diff applies: the current one, unless a file lies outside it."""
        return Path(os.path.commonpath([Path.cwd(), *self.files]))

    def diff(self) -> bytes:
        lines: list[bytes] = []
        for file, sides in self.files.items():
            encoding, name = _encoding_of(file), os.fsencode(Path(file).relative_to(self.folder()).as_posix())
            old, new = ("".join(side).encode(encoding).splitlines(keepends=True) for side in sides)
            lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def lines_of(file: str) -> list[str]:
    """Gives the lines with their own endings. Python's cache has those of a notebook's cell."""
    if not Path(file).is_file():
        return linecache.getlines(file)
    return io.StringIO(Path(file).read_bytes().decode(_encoding_of(file)), newline="").readlines()


def parsed(lines: list[str]) -> ast.Module | None:
    try:
        return ast.parse("".join(lines))
    except SyntaxError:
        return None


def call_at(site: CallSite) -> ast.Call | None:
    """A call of `list` or `map` may reach a constructor too, but cannot take its argument."""
    for node in _nodes(site.file):
        # Python reports a call of an attribute on a later line from there, so only its end is certain.
        if isinstance(node, ast.Call) and _end(node) == (site.span[1], site.span[3]):
            return None if hasattr(builtins, getattr(node.func, "id", "")) else node
    return None


def replacing(file: str, node: ast.expr, text: str) -> Edit:
    return Edit(file, (node.lineno, node.col_offset), _end(node), text)


def keyword_in(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def with_keyword(file: str, call: ast.Call, name: str, value: str) -> Edit:
    given = keyword_in(call, name)
    if given:
        return replacing(file, given, value)
    line, column = _end(call)
    ends = [*map(_end, call.args), *map(_end, call.keywords)]
    end = max(ends, default=(line, column - 1))
    return Edit(file, end, end, f"{', ' if ends else ''}{name}={value}")


def inserting(place: Line, code: Sequence[str], after: bool = False) -> Edit | None:
    """Puts lines of code before or after the innermost statement around a line, indented as that is."""
    file, number = place
    lines = lines_of(file)
    around = [
        node
        for node in _nodes(file)
        if isinstance(node, ast.stmt) and node.lineno <= number <= _end(node)[0] and _begins_its_line(node, lines)
    ]
    if not around:
        return None
    statement = max(around, key=lambda node: node.lineno)
    first = lines[statement.lineno - 1]
    indent, ending = first[: statement.col_offset], "\r\n" if first.endswith("\r\n") else "\n"
    text = "".join(f"{indent}{line}{ending}" for line in code)
    decorators = getattr(statement, "decorator_list", [])
    before = _end(statement)[0] + 1 if after else min(node.lineno for node in (statement, *decorators))
    # A comment above a statement stays with it.
    while not after and before > 1 and lines[before - 2].startswith(f"{indent}# "):
        before -= 1
    return Edit(file, (before, 0), (before, 0), text)


def _begins_its_line(statement: ast.stmt, lines: list[str]) -> bool:
    line = lines[statement.lineno - 1]
    return len(line) - len(line.lstrip()) == statement.col_offset and not line.lstrip().startswith("elif ")


def _nodes(file: str) -> Iterator[ast.AST]:
    module = parsed(lines_of(file))
    return ast.walk(module) if module else iter(())


def _end(node: ast.expr | ast.stmt | ast.keyword) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def _encoding_of(file: str) -> str:
    with tokenize.open(file) as stream:
        return stream.encoding


def _edited(lines: list[str], edits: list[Edit]) -> list[str]:
    def offset(position: Position) -> int:
        return len("".join(lines[: position[0] - 1]).encode()) + position[1]

    text = "".join(lines).encode()
    for edit in sorted(edits, key=lambda edit: edit.start)[::-1]:
        text = text[: offset(edit.start)] + edit.text.encode() + text[offset(edit.end) :]
    return io.StringIO(text.decode(), newline="").readlines()


def _stretches(old: list[str], new: list[str]) -> Sequence[tuple[str, int, int, int, int]]:
    return difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
