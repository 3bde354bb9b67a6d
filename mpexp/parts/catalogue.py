"""The built-in options, read from conf/ without Hydra, so that Python and the command line offer the same ones."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""The folder of built-in options, which lies inside the package in a wheel and beside it in a checkout."""
CAUSES = CONF.with_name("docs") / "causes.md"
"""This page of the manual is installed too, since each culprit links to it."""
FURTHER_CHECKS = "further_checks"
"""standard.yaml includes, under this name, every check that it does not list."""


@cache
def options(group: str) -> dict[str, dict[str, Any]]:
    """Gives the content of each of the group's files."""
    return {file.stem: yaml.safe_load(file.read_bytes()) for file in sorted((CONF / group).glob("*.yaml"))}


@cache
def own_values(group: str, option: str) -> dict[str, Any]:
    """Returns the file's own keys, nested as they are in the whole configuration."""
    values = {name: value for name, value in options(group)[option].items() if name != "defaults"}
    is_global = (CONF / group / f"{option}.yaml").read_bytes().startswith(b"# @package _global_")
    return values if is_global else {group: values}


def picked_options(group: str, option: str) -> dict[str, str]:
    """Returns the options that the file chooses in other groups, as a model's does for its dataset."""
    entries = [entry for entry in options(group)[option].get("defaults", []) if isinstance(entry, dict)]
    return {name.removeprefix("override /"): picked for entry in entries for name, picked in entry.items()}


def further_checks() -> list[str]:
    files = options("checks")
    return [name for name in files if name in files[name] and name not in files["standard"]["defaults"]]


def check_options(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Gives the `_target_` and limits of each check in these files. A later file overrides an earlier one."""
    merged: dict[str, dict[str, Any]] = {}
    for name in names:
        content = dict(options("checks")[name])
        included = content.pop("defaults", [])
        further = further_checks() if f"/{FURTHER_CHECKS}@_here_" in included else []
        inherited = check_options(other for other in (*included, *further) if other in options("checks"))
        for check, values in (*inherited.items(), *content.items()):
            merged[check] = {**merged.get(check, {}), **values}
    return merged
