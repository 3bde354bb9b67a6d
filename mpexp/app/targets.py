"""Imports what a `_target_` names, and makes the configured checks."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from mpexp.app.mistakes import choose_from, refuse_all
from mpexp.errors import MpexpError


def import_target(key: str, path: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise MpexpError(f"{key}._target_={path} cannot be imported: {error}.") from error


def make_checks(configured: Any) -> tuple[Any, ...]:
    if not isinstance(configured, dict) or not any(configured.values()):
        raise MpexpError("No check is configured, so nothing could fail. Use checks=standard or checks=smoke.")
    checks, problems = [], []
    for name, options in configured.items():
        try:
            if options is not None:
                checks.append(_check(f"checks.{name}", options))
        except MpexpError as error:
            problems.append(str(error))
    refuse_all(problems)
    return tuple(checks)


def _check(key: str, configured: Any) -> Any:
    if not isinstance(configured, dict) or "_target_" not in configured:
        raise MpexpError(f"{key} is not a check: it has no _target_. To drop a check, write '~{key}'.")
    options = dict(configured)
    kind = import_target(key, options.pop("_target_"))
    parameters = inspect.signature(kind).parameters
    for option, value in options.items():
        if option not in parameters:
            raise MpexpError(f"{key}.{option} is not a key. {choose_from(option, parameters)}")
        _require_like(f"{key}.{option}", value, parameters[option].default)
    try:
        return kind(**options)
    except (TypeError, ValueError, MpexpError) as error:
        raise MpexpError(f"{key}: {error}") from None


def _require_like(key: str, value: Any, default: Any) -> None:
    """Checks have no schema, so a limit is held to the type of its default. A NaN limit could never be exceeded."""
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise MpexpError(f"{key}={value!r} is not valid. Give true or false.")
    elif isinstance(default, int | float) and (type(value) not in (int, float) or not value >= 0):
        raise MpexpError(f"{key}={value!r} is not valid. Give a number, at least 0.")
