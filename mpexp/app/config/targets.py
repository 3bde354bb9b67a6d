"""Builds what a `_target_` names, with Hydra's `instantiate`."""

import inspect
import math
from functools import lru_cache, partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig

from mpexp.app.config.mistakes import choose_from, refuse_all
from mpexp.checks import Check
from mpexp.checks.check import make_check
from mpexp.errors import MpexpError


def bind(key: str, node: DictConfig) -> partial:
    """Gives the target with its options, in which nested targets are built.

    Calling it raises what the target raises.
    """
    try:
        # `package.module:function`, as `model.source` writes it, is taken too.
        return instantiate(node, _target_=str(node._target_).replace(":", "."), _partial_=True, _convert_="all")
    except InstantiationException as error:
        # Hydra's own message leaves out why an import failed.
        place, reason = str(error).partition("full_key: ")[2] or key, " ".join(str(error.__cause__ or error).split())
        raise MpexpError(f"{place} cannot be built from its _target_. {reason}") from error.__cause__


def made(key: str, target: Any, *arguments: Any, **changes: Any) -> Any:
    """Calls a bound target, and names the key that it refuses."""
    try:
        return target(*arguments, **changes)
    except (TypeError, ValueError) as error:
        taken = [one.name for one in inspect.signature(target.func).parameters.values() if one.kind != one.VAR_KEYWORD]
        for name in sorted(target.keywords.keys() - {*taken}):
            if name in str(error):
                raise MpexpError(f"{key}.{name} is not a key. {choose_from(name, taken)}") from None
        raise MpexpError(f"{key} is not valid: {error}") from error


@lru_cache(maxsize=1)
def make_checks(configured: Any) -> tuple[Check, ...]:
    """Checks are pure, so the jobs of a sweep that configure them alike share them."""
    if not isinstance(configured, DictConfig) or not any(configured.values()):
        raise MpexpError("No check is configured, so nothing could fail. Use checks=standard or checks=smoke.")
    if "_target_" in configured:
        raise MpexpError("A check's file must hold its keys under its name: start it with NAME:, and indent the rest.")
    checks, problems = [], []
    for name, node in configured.items():
        try:
            if node is not None:
                checks.append(_check(f"checks.{name!s}", node))
        except MpexpError as error:
            problems.append(str(error))
    refuse_all(problems)
    return tuple(checks)


def _check(key: str, node: Any) -> Check:
    if not isinstance(node, DictConfig) or "_target_" not in node:
        raise MpexpError(f"{key} is not a check: it has no _target_. To drop a check, write '~{key}'.")
    target = bind(key, node)
    parameters = inspect.signature(target.func).parameters
    for option, value in target.keywords.items():
        if option not in parameters:
            raise MpexpError(
                f"{key}.{option} is not a key. {choose_from(option, sorted(parameters.keys() - {'evidence'}))}"
            )
        _require_like(f"{key}.{option}", value, parameters[option].default)
    try:
        return make_check(target)
    except (TypeError, ValueError, MpexpError) as error:
        advice = ". If it is the check itself, name its first argument evidence." if type(error) is TypeError else ""
        raise MpexpError(f"{key}: {error}{advice}") from None


def _require_like(key: str, value: Any, default: Any) -> None:
    """Checks have no schema, so a limit is held to its default's type, and sign if that is positive. NaN is refused."""
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise MpexpError(f"{key}={value!r} is not valid. Give true or false.")
    elif isinstance(default, int | float):
        least = -math.inf if default < 0 else 0
        if type(value) not in (int, float) or not value >= least:
            rule = "a number, at least 0" if least == 0 else "a number"
            raise MpexpError(f"{key}={value!r} is not valid. Give {rule}.")
