"""Reads a recipe without Hydra: a built-in one by its name, or the user's from a YAML file or a dict."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mpexp.errors import MpexpError
from mpexp.formats.recipes import OPERANDS, Recipe
from mpexp.parts import catalogue

SCHEMA = "/recipe_schema"
SUFFIXES = (".yaml", ".yml")
ARGUMENTS = {"loss_scale": "auto", "keep_float32": [], "keep_bfloat16": []}
"""In Python these keys of a policy's file are arguments."""


def built_in_names() -> list[str]:
    return [name for name, content in catalogue.options("policy").items() if SCHEMA in content["defaults"]]


def names_a_recipe(policy: object) -> bool:
    if isinstance(policy, str):
        return policy.endswith(SUFFIXES) or policy in built_in_names()
    return isinstance(policy, Mapping | os.PathLike)


def read_recipe(policy: Any) -> tuple[str, Recipe]:
    """Gives the name and the recipe. A file without a name has that of the file."""
    if isinstance(policy, Mapping):
        content = {"name": "recipe"} | _with_defaults(policy, Path.cwd())
    else:
        content = _of_file(Path(policy).expanduser() if policy not in built_in_names() else _built_in(policy))
    for key, default in ARGUMENTS.items():
        if content.pop(key, default) != default:
            raise MpexpError(f"The recipe sets {key}, which in Python is an argument. Pass it as {key}=... instead.")
    return content.pop("name"), Recipe.from_dict(content)


def _built_in(name: str) -> Path:
    return catalogue.CONF / "policy" / f"{name}.yaml"


def _of_file(file: Path, includers: tuple[Path, ...] = ()) -> dict[str, Any]:
    try:
        content = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise MpexpError(f"The recipe {file} cannot be read. {error}") from None
    if not isinstance(content, dict) or file in includers:
        raise MpexpError(f"{file} is no recipe. It must give elements, block and scale, or list one under defaults.")
    return _with_defaults({"name": file.stem} | content, file.parent, (*includers, file))


def _with_defaults(content: Mapping[str, Any], folder: Path, includers: tuple[Path, ...] = ()) -> dict[str, Any]:
    """As with Hydra, `defaults` lists the recipes that this one starts from: built-in ones, or files beside it."""
    merged: dict[str, Any] = {}
    bases = [name for name in content.get("defaults") or () if name not in (SCHEMA, "_self_")]
    files = [_built_in(name) if name in built_in_names() else folder / f"{name}.yaml" for name in bases]
    for part in (*(_of_file(file, includers) for file in files), content):
        for key, value in part.items():
            is_section = key in OPERANDS and isinstance(value, Mapping)
            merged[key] = {**(merged.get(key) or {}), **value} if is_section else value
    merged.pop("defaults", None)
    return merged
