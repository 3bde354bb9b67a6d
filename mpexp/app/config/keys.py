"""What follows from the declarations in `schema`: which tasks read a key, and how far its value reaches."""

import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mpexp.app.config.schema.declaration import Declaration, Effect, declared_in
from mpexp.app.config.schema.ranges import Choice
from mpexp.app.config.schema.recipes import RecipeConfig
from mpexp.app.config.schema.root import Config


def _declarations(schema: Any, prefix: str = "", above: Declaration | None = None) -> Iterator[tuple[str, Declaration]]:
    for field, declaration in declared_in(schema):
        name = prefix + field.name
        if above is not None:
            declaration = replace(
                declaration,
                effect=declaration.effect or above.effect,
                read_by=declaration.read_by or above.read_by,
                sweep_only_for=declaration.sweep_only_for or above.sweep_only_for,
            )
        if declaration.effect is None or declaration.read_by is None:
            raise TypeError(f"The declaration of {name} needs effect and read_by.")
        yield name, declaration
        inner = RecipeConfig if name == "policy" else field.type  # A recipe has every key that a policy can have.
        if dataclasses.is_dataclass(inner):
            yield from _declarations(inner, f"{name}.", declaration)


KEYS = dict(_declarations(Config))
"""This holds every declaration by its dotted key. Those in a section follow the section's own."""
GROUPS = {name: one.default_option for name, one in KEYS.items() if one.is_group}
"""Each group is given with its default option."""
BASELINE_KEYS = tuple(
    dict.fromkeys(name.partition(".")[0] for name, one in KEYS.items() if one.effect is Effect.BASELINE)
)
"""A float32 training depends only on the seed and on what is under these top-level keys."""


def declaration_of(key: str) -> Declaration | None:
    """Returns the key's own declaration, or else that of the nearest section or group above it."""
    while key and key not in KEYS:
        key = key.rpartition(".")[0]
    return KEYS.get(key)


def is_read(key: str, task: str) -> bool:
    """Every task reads a key that has no declaration, such as the choice of an `experiment`."""
    declaration = declaration_of(key)
    return declaration is None or task in (declaration.read_by or ())


def is_setting(key: str) -> bool:
    """A setting changes what a job measures, so the seeds of one comparison share it."""
    declaration = declaration_of(key)
    return declaration is None or declaration.effect in (Effect.BASELINE, Effect.MEASUREMENT)


def keys_of_the_command() -> list[str]:
    return [name for name, declaration in KEYS.items() if declaration.effect is Effect.COMMAND]


def keys_with_choices() -> list[str]:
    return [name for name, declaration in KEYS.items() if isinstance(declaration.values, Choice)]
