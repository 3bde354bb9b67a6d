"""Rules that schemas hold their values to."""

import ast
import math
import symtable
import tokenize
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from mpexp.errors import MpexpError
from mpexp.parts.sources import require_arguments
from mpexp.settings import require_integer


def require_number(key: str, value: float, least: float = 0, below: float = math.inf, *, zero: bool = True) -> None:
    """Requires `least <= value < below`, which NaN fails. `zero=False` refuses zero too."""
    if not least <= value < below or (value == 0 and not zero):
        rule = f"at least {least:g}" if zero else "above 0"
        rule += "" if below == math.inf else f" and below {below:g}"
        raise MpexpError(f"{key}={value!r} is not valid. Give a finite number, {rule}.")


def require_sizes(key: str, sizes: Iterable[int]) -> None:
    for index, size in enumerate(sizes):
        require_integer(f"{key}[{index}]", size, 1)


def require_file(key: str, path: str | Path) -> None:
    file = Path(path).expanduser()
    if file.is_dir():
        raise MpexpError(f"{key}: {path} is a folder. Give the path of a file.")
    if not file.is_file():
        similar = sorted(other.name for other in file.parent.glob("*") if other.suffix == file.suffix)
        beside = f" Files of that kind in its folder: {', '.join(similar[:12])}." if similar and file.suffix else ""
        raise MpexpError(f"{key}: there is no file {file.absolute()}.{beside}")


def module_file(module: str) -> Path | None:
    """Finds the file behind `file.py` or `package.module` without running it.

    Gives None if only an import can tell.
    """
    if module.endswith(".py"):
        return Path(module).expanduser()
    spec, folders = None, None
    for name in module.split("."):
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or [])
    return Path(spec.origin) if spec and spec.origin else None


def require_function(key: str, source: str, args: Mapping[str, Any] | None = None) -> None:
    """Refuses a `file.py:function` or `package.module:function` that cannot exist, or cannot take the `args` beside
    `key`, without running the user's code."""
    module, _, function = source.rpartition(":")
    if not module or not function:
        raise MpexpError(f"{key}={source!r} names no function. Give file.py:function or package.module:function.")
    file = module_file(module)
    if file is None or file.suffix != ".py":
        return
    require_file(key, file)
    try:
        with tokenize.open(file) as stream:
            code = stream.read()
        symbols = symtable.symtable(code, str(file), "exec").get_symbols()
    except (SyntaxError, ValueError, OSError) as error:
        raise MpexpError(f"{key}: {file} cannot be read as Python: {error}") from None
    dynamic = any(marker in code for marker in ("import *", "__getattr__", "globals()"))
    if not dynamic and function.split(".")[0] not in [symbol.get_name() for symbol in symbols]:
        defined = ", ".join(symbol.get_name() for symbol in symbols if symbol.is_namespace()) or "none"
        raise MpexpError(f"{key}: {file} has no function {function!r}. It defines: {defined}.")
    if args is None:
        return
    signature = _signature(ast.parse(code), function)
    if signature:
        require_arguments(f"{key.partition('.')[0]}.args", source, signature, args)


def _signature(module: ast.Module, name: str) -> Signature | None:
    """Reads a function's signature from its source, or gives None unless the name is bound once, by a plain `def`.

    The job checks any other function when it has imported it.
    """
    definitions = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == name]
    stored = (node.id for node in ast.walk(module) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    if len(definitions) != 1 or definitions[0].decorator_list or name in stored:
        return None
    listed = definitions[0].args
    defaults = [*[None] * len(listed.args), *listed.defaults][len(listed.defaults) :] + listed.kw_defaults
    parameters = [
        Parameter(one.arg, Parameter.KEYWORD_ONLY, default=default or Parameter.empty)
        for one, default in zip(listed.args + listed.kwonlyargs, defaults, strict=True)
    ]
    return Signature(parameters + ([Parameter(listed.kwarg.arg, Parameter.VAR_KEYWORD)] if listed.kwarg else []))
