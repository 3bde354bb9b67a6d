"""How a key is declared: as one field of a schema, which carries all that mpexp knows of the key."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from omegaconf import MISSING

from mpexp.app.config.schema.ranges import Range
from mpexp.settings import TASKS


class Effect(Enum):
    """This is how far a key's value reaches. Runs are pooled only if they agree in the first two kinds."""

    BASELINE = auto()
    """The float32 training depends on the key, and so does what the job measures."""
    MEASUREMENT = auto()
    """The key changes what the job measures, but not its float32 training."""
    JOB = auto()
    """The key may differ between the jobs of a sweep, which still measure the same thing."""
    COMMAND = auto()
    """The key belongs to the command as a whole, so it cannot be swept."""


@dataclass(frozen=True)
class Declaration:
    meaning: str
    effect: Effect | None
    read_by: tuple[str, ...] | None
    """These tasks read the key. Here and in `effect`, None takes the value of the section or group above."""
    values: Range | None = None
    """The field's type applies as well, and decides whether the value may be null."""
    sweep_only_for: tuple[str, ...] = ()
    """These tasks read the key only in a sweep."""
    required: bool = False
    """A required top-level key cannot be removed with `~`. Any other then takes its default."""
    is_group: bool = False
    default_option: str | None = None


def key(
    default: Any,
    meaning: str,
    values: Range | None = None,
    *,
    effect: Effect | None = None,
    read_by: tuple[str, ...] | None = None,
    sweep_only_for: tuple[str, ...] = (),
    required: bool = False,
) -> Any:
    """Declares a key. A `default` that can be called makes the default: `list`, or the schema of a section."""
    metadata = {"mpexp": Declaration(meaning, effect, read_by, values, sweep_only_for, required)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def group(
    default_option: str | None, meaning: str, *, effect: Effect, read_by: tuple[str, ...], required: bool = False
) -> Any:
    """Declares a key whose value is chosen from the files in the folder of conf/ that has its name."""
    declaration = Declaration(meaning, effect, read_by, required=required, is_group=True, default_option=default_option)
    return dataclasses.field(default=MISSING if required else None, metadata={"mpexp": declaration})


def all_but(*tasks: str) -> tuple[str, ...]:
    return tuple(task for task in TASKS if task not in tasks)


def declared_in(schema: Any) -> Iterator[tuple[dataclasses.Field, Declaration]]:
    for field in dataclasses.fields(schema):
        if "mpexp" in field.metadata:
            yield field, field.metadata["mpexp"]


def is_required(field: dataclasses.Field) -> bool:
    if "mpexp" in field.metadata:
        return field.metadata["mpexp"].required
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def require_ranges(prefix: str, section: Any) -> None:
    """Refuses the first value of the section that is outside its declared range."""
    for field, declaration in declared_in(section):
        value = getattr(section, field.name)
        is_allowed_null = value is None and field.type is not Any
        if declaration.values is not None and not is_allowed_null:
            declaration.values.require(prefix + field.name, value)
