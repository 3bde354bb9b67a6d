"""Gives `dtype="float32"` to some of the user's calls of constructors: in the text, and in a build."""

import ast
import builtins
import difflib
import functools
import inspect
import linecache
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import keras

from mpexp.keras_support import internals
from mpexp.keras_support.building import Builder, Construction
from mpexp.keras_support.origins import CallSite, call_site

FLOAT32 = '"float32"'


@dataclass(frozen=True)
class ConstructorEdits:
    sites: dict[CallSite, bool]
    """Whether each call names a dtype already."""
    classes: frozenset[type]
    """Those that the calls create."""
    lines: list[str]
    """Each changed stretch: `file:line`, the old lines after a minus, and the new ones after a plus."""

    @staticmethod
    def of(parts: Sequence[Any], rehearsal: Construction) -> "ConstructorEdits | None":
        """Gives None unless the user's code calls the constructor of one of the parts, in a text that can be edited."""
        origins = (rehearsal.origins.get(id(part)) for part in parts)
        sites = list(dict.fromkeys(origin.call for origin in origins if origin and origin.call))
        calls = {site: _call_at(site) for site in sites}
        known = {site: call for site, call in calls.items() if call}
        if not sites or len(known) < len(sites):
            return None
        lines = []
        for file in dict.fromkeys(site.file for site in sites):
            edited = _edited(linecache.getlines(file), [call for site, call in known.items() if site.file == file])
            if not _parsed("".join(edited)):
                return None
            lines += _changes(file, linecache.getlines(file), edited)
        classes = frozenset(type(part) for part in rehearsal.made if rehearsal.origins[id(part)].call in known)
        return ConstructorEdits({site: _dtype_in(call) is not None for site, call in known.items()}, classes, lines)

    def build(self, users_builder: Builder) -> keras.Model:
        """Runs the builder as if its text were edited, so each call gets the argument however often it runs."""
        with ExitStack() as hooks:
            for kind in self.classes:
                hooks.enter_context(internals.replaced(kind, "__init__", self._with_float32))
            return users_builder()

    def _with_float32(self, initialise: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialise)
        def edited(*args: Any, **kwargs: Any) -> None:
            site = call_site(inspect.currentframe().f_back)  # type: ignore[union-attr, arg-type]
            if site not in self.sites:
                return initialise(*args, **kwargs)
            if self.sites[site]:
                del kwargs["dtype"]
            return initialise(*args, **kwargs, dtype="float32")

        # Keras derives a layer's config from this signature, and does not follow `__wrapped__`.
        edited.__signature__ = inspect.signature(initialise)  # type: ignore[attr-defined]
        return edited


def _call_at(site: CallSite) -> ast.Call | None:
    """A call of `list` or `map` may reach a constructor too, but cannot take its argument."""
    module = _parsed("".join(linecache.getlines(site.file)))
    for node in ast.walk(module) if module else ():
        # Python reports a call of an attribute on a later line from there, so only its end is certain.
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (site.span[1], site.span[3]):
            return None if hasattr(builtins, getattr(node.func, "id", "")) else node
    return None


def _parsed(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except SyntaxError:
        return None


def _dtype_in(call: ast.Call) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == "dtype"), None)


def _edited(lines: list[str], calls: list[ast.Call]) -> list[str]:
    text = "".join(lines).encode()

    def offset(line: int | None, column: int | None) -> int:
        return len("".join(lines[: (line or 1) - 1]).encode()) + (column or 0)

    def replacement(call: ast.Call) -> tuple[int, int, str]:
        dtype = _dtype_in(call)
        if dtype:
            return offset(dtype.lineno, dtype.col_offset), offset(dtype.end_lineno, dtype.end_col_offset), FLOAT32
        ends = [offset(one.end_lineno, one.end_col_offset) for one in (*call.args, *call.keywords)]  # type: ignore[attr-defined]
        end = max(ends, default=offset(call.end_lineno, call.end_col_offset) - 1)
        return end, end, f"{', ' if ends else ''}dtype={FLOAT32}"

    for start, end, new in sorted(map(replacement, calls), reverse=True):
        text = text[:start] + new.encode() + text[end:]
    return [line.decode() for line in text.splitlines(keepends=True)]


def _changes(file: str, old: list[str], new: list[str]) -> list[str]:
    lines = []
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            lines.append(f"{file}:{start + 1}")
            lines += [f"- {line.rstrip()}" for line in old[start:end]]
            lines += [f"+ {line.rstrip()}" for line in new[new_start:new_end]]
    return lines
