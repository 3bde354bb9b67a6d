"""Composes a stored config.yaml again, as built-in options and the values that differ from theirs.

Further overrides then work as they do on any command, and the job pools with the one that was stored.
"""

import argparse
import copy
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mpexp.app.config import yaml_files
from mpexp.app.config.composer import Composer
from mpexp.app.config.defaults import option_values
from mpexp.app.config.effects import is_under
from mpexp.app.config.flattening import flatten
from mpexp.app.config.keys import GROUPS, is_read
from mpexp.app.config.request import key_of
from mpexp.app.config.secrets import REDACTED, without_secrets
from mpexp.errors import MpexpError
from mpexp.parts import catalogue

PRIMARY = "stored_configuration"
NOT_REPEATED = ("resume", "rerun", "hydra")
"""These keys say how one command went about its work."""
Values = dict[str, Any]


def named_file(arguments: argparse.Namespace) -> Values | None:
    """Gives the whole configuration that the flags name, if they name one. It has a task, and no defaults list."""
    for folder in filter(None, [arguments.config_dir, arguments.config_path]):
        source, name = yaml_files.FileConfigSource("", str(Path(folder).absolute())), arguments.config_name or "config"
        content = OmegaConf.to_container(source.load_config(name).config) if source.is_config(name) else None
        if isinstance(content, dict) and "task" in content and "defaults" not in content:
            return {str(key): value for key, value in content.items()}
    return None


def closest_options(stored: Values) -> list[str]:
    """Chooses each group's most similar built-in option. A part that has the user's own `_target_` gets none."""
    overrides = []
    for group in GROUPS:
        if isinstance(stored.get(group), dict) and is_read(group, stored["task"]):
            option = _closest(group, dict(flatten(stored[group], group)))
            overrides.append(f"{group}={option}" if option else f"~{group}")
    return overrides


def _closest(group: str, values: dict[str, str]) -> str | None:
    distances = {}
    for option in catalogue.options(group):
        own = {key: value for key, value in option_values(group, option).items() if key.startswith(f"{group}.")}
        if _kind(group, own) == _kind(group, values):
            distances[option] = len(own.items() ^ values.items())
    return min(distances, key=distances.__getitem__, default=None)


def _kind(group: str, values: dict[str, str]) -> tuple[str | None, bool]:
    """Options of one kind have the same schema: they share a `_target_`, or are recipes."""
    return values.get(f"{group}._target_"), "policy.elements" in values


def restored(base: argparse.Namespace, stored: Values, further: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Gives the arguments that compose `stored` with the `further` overrides, and the keys in which `base` differs."""
    composed = Composer(base).compose(base.overrides, sweep=False)
    stored = {key: value for key, value in stored.items() if key not in NOT_REPEATED}
    values = _differing(stored, composed, "")
    removals = [key for key in _absent(stored, composed, "") if not is_under(key, map(key_of, further))]
    overrides = _on_top([*base.overrides, *(f"~{key}" for key in removals)], further)
    hidden = [key for key, value in flatten(values) if REDACTED in value]
    require_given(hidden, further)
    arguments = copy.copy(base)
    arguments.overrides = overrides
    if values:
        ConfigStore.instance().store(PRIMARY, {"defaults": [base.config_name or "config", "_self_"], **values})
        arguments.config_name = PRIMARY
    return arguments, [*dict(flatten(values)), *removals]


def require_given(hidden: list[str], further: list[str]) -> None:
    missing = [key for key in hidden if not is_under(key, map(key_of, further))]
    if missing:
        settings = " ".join(f"{key}=..." for key in missing)
        raise MpexpError(f"A secret was not stored, so give it again. Add to the command: {settings}")


def _differing(stored: Values, composed: DictConfig, prefix: str) -> Values:
    """An interpolation that still gives the stored value is kept, so that it follows a further override."""
    written: Any = OmegaConf.to_container(composed)
    values: Values = {}
    for name, value in stored.items():
        key, forms = f"{prefix}{name}", [written[name]] if name in written else []
        if isinstance(value, dict) and isinstance(written.get(name), dict):
            inner = _differing(value, composed[name], f"{key}.")
            values |= {name: inner} if inner else {}
            continue
        with suppress(OmegaConfBaseException):
            now = composed[name]
            forms.append(OmegaConf.to_container(now, resolve=True) if OmegaConf.is_config(now) else now)
        if value not in [*forms, *(without_secrets(form, key) for form in forms)]:
            values[name] = value
    return values


def _absent(stored: Values, composed: DictConfig, prefix: str) -> Iterator[str]:
    """Yields what the stored job lacked, such as a check. A schema's key that it lacks is only newer."""
    written: Any = OmegaConf.to_container(composed)
    for name, value in written.items():
        if name not in stored and OmegaConf.get_type(composed) is dict:
            yield f"{prefix}{name}"
        elif isinstance(stored.get(name), dict) and isinstance(value, dict):
            yield from _absent(stored[name], composed[name], f"{prefix}{name}.")


def _on_top(earlier: list[str], further: list[str]) -> list[str]:
    """A further override takes the place of an earlier one of its key, and keeps that one's `+`."""
    added = {key_of(one) for one in earlier if one.startswith("+")}
    kept = [one for one in earlier if key_of(one) not in map(key_of, further)]
    return [*kept, *(f"+{one}" if key_of(one) in added and one[0] not in "+~" else one for one in further)]
