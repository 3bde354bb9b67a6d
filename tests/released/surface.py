"""How surface.json describes a released name and a released option."""

import functools
import inspect


def arguments(thing):
    """Each as `name`, `name=default` or `*name`, with a lone `*` before those that take only a keyword."""
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, BaseException)):
        return None
    signature = inspect.signature(thing)
    if isinstance(thing, type) and hasattr(thing, "call"):
        # For a layer that inherits its __init__, some versions of Python describe Keras's __new__ instead.
        signature = inspect.signature(functools.partial(thing.__init__, None))
    bare = [
        one.replace(annotation=one.empty, default=one.default if _is_literal(one.default) else ...)
        for one in signature.parameters.values()
    ]
    words = [str(one).replace("=Ellipsis", "=...") for one in bare]
    first = next((index for index, one in enumerate(bare) if one.kind is one.KEYWORD_ONLY), len(bare))
    return [*words[:first], *["*"] * (first < len(bare)), *words[first:]]


def _is_literal(value):
    return value is inspect.Parameter.empty or isinstance(value, int | float | str | tuple | None)


def members(kind):
    """The public methods and properties that mpexp itself gives a class."""
    bases = [base for base in getattr(kind, "__mro__", ()) if base.__module__.startswith("mpexp")]
    found = {name for base in bases for name, value in vars(base).items() if callable(value) or type(value) is property}
    return sorted(name for name in found if not name.startswith("_"))


def flat_keys(config, prefix=""):
    if not isinstance(config, dict) or not config:
        return [prefix.rstrip(".")]
    return [key for name, value in config.items() for key in flat_keys(value, f"{prefix}{name}.")]


def holds(now, stored):
    """Whether `now` has all that was stored. An object may have gained keys."""
    if isinstance(stored, dict) and isinstance(now, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list) and isinstance(now, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored
