"""Which of a job's settings are not at their defaults. `mpexp.sweeps.matching` compares runs by that.

A default is what the schemas and the chosen files of conf/ give. What a user's own file gives is an override.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mpexp.app.config.flattening import flatten
from mpexp.app.config.keys import GROUPS, is_read, is_setting
from mpexp.app.config.schema.root import Config
from mpexp.parts import catalogue

Values = Mapping[str, str]


def overridden_keys(composed: DictConfig, settings: Values, written: Values) -> list[str]:
    """Returns the settings that were changed, added or removed. `written` has the interpolations unresolved."""
    defaults = _defaults(composed, settings)
    removed = [key for key in defaults if key not in settings and is_setting(key) and is_read(key, composed.task)]
    changed = [
        key
        for key, value in settings.items()
        if not _is_same(value, defaults.get(key)) and not _is_same(written.get(key), defaults.get(key))
    ]
    return sorted([*changed, *removed])


def _defaults(composed: DictConfig, settings: Values) -> dict[str, str]:
    """Each source overrides those before it, as it does when Hydra composes them."""
    groups = [group for group in (*GROUPS, "experiment") if is_read(group, composed.task)]
    chosen = {group: settings[group] for group in groups if settings.get(group) in catalogue.options(group)}
    # Hydra records no choice for a list of options, and a user's own option may include built-in ones.
    unchosen = [group for group in groups if group in GROUPS and group not in chosen]
    defaults = dict(_schema_values("", Config))
    for group in groups:
        default_option = GROUPS.get(group)
        if default_option:
            defaults[group] = default_option
        if default_option and group in unchosen:
            defaults |= option_values(group, default_option)
        if group in GROUPS and OmegaConf.is_config(composed.get(group)):
            schema: Any = OmegaConf.get_type(composed[group])
            defaults |= _schema_values(group, schema)
    for group in unchosen:
        defaults |= _values_of_built_in_targets(group, settings)
        defaults |= _values_of_held_sets(group, settings)
    for group, option in chosen.items():
        defaults |= option_values(group, option)
    defaults.pop("policy.name", None)  # The settings have it under `policy`.
    return defaults


def _values_of_built_in_targets(group: str, settings: Values) -> Iterator[tuple[str, str]]:
    """A part with a built-in `_target_` has the defaults of that file. That the job has the part is no default."""
    for option in catalogue.options(group):
        values = option_values(group, option)
        targets = {key: value for key, value in values.items() if key.endswith("._target_")}
        if len(targets) == 1 and targets.items() <= settings.items():
            yield from ((key, value) for key, value in values.items() if key in settings and key not in targets)


def _values_of_held_sets(group: str, settings: Values) -> Iterator[tuple[str, str]]:
    """A set such as `smoke` counts as a member of a list if the job has every value that the set's own file gives."""
    for option in catalogue.options(group):
        file_values = dict(flatten(catalogue.own_values(group, option)))
        is_set = not any(key.endswith("._target_") for key in file_values)
        if is_set and all(_is_same(settings.get(key), value) for key, value in file_values.items()):
            yield from file_values.items()


@cache
def option_values(group: str, option: str) -> Values:
    """Returns what choosing the option gives, with the options that it picks in other groups."""
    if group == "checks":
        return dict(flatten(catalogue.check_options([option]), group))
    return dict(flatten(catalogue.own_values(group, option))) | catalogue.picked_options(group, option)


@cache
def _schema_values(prefix: str, schema: Any) -> Values:
    if not dataclasses.is_dataclass(schema):
        return {}
    return dict(flatten(OmegaConf.to_container(OmegaConf.structured(schema)), prefix))


def _is_same(value: str | None, default: str | None) -> bool:
    """A schema turns a file's 3 into 3.0, so numbers are compared as numbers."""
    if value is None or default is None:
        return False
    try:
        return value == default or json.loads(value) == json.loads(default)
    except ValueError:
        return False
