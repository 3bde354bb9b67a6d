"""What may change between a checkpoint and the command that goes on from it, and how that is noticed."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import mpexp
from mpexp.app.config.effects import is_under
from mpexp.app.config.fingerprint import file_digest
from mpexp.formats.precisions import PRECISIONS, WIDE
from mpexp.parts.digests import HIDDEN
from mpexp.parts.sources import is_users
from mpexp.settings import Policy

FREE_KEYS = ("train.epochs", "device")
"""These leave the steps so far as they would have been."""
FILES = "files"
"""This stands in the place of a key when the change is an edit of the user's code or data files."""


def change(step: int, key: str, before: Any = None, after: Any = None) -> dict[str, Any]:
    """Records a change. `step` is the first step that was taken after it."""
    return {"step": step, "key": key, "before": before, "after": after}


def described(one: dict[str, Any]) -> str:
    what = "edited files" if one["key"] == FILES else f"{one['key']}={one['after']} (it was {one['before']})"
    return f"{what} from step {one['step']:,}"


def is_of_the_policy(key: str) -> bool:
    return is_under(key, ["policy"])


def is_no_narrower(policy: Policy, earlier: Mapping[str, str]) -> bool:
    """Tells whether `policy` is wider than that of the settings `earlier`, or is the same with all of its pins."""
    if policy.name != earlier["policy"]:
        known = PRECISIONS.get(earlier["policy"])
        return policy.name in (known.wider if known else WIDE)
    float32, bfloat16 = (_pins(earlier.get(f"policy.keep_{dtype}", "[]")) for dtype in ("float32", "bfloat16"))
    return float32 <= {*policy.keep_float32} and bfloat16 <= {*policy.keep_float32, *policy.keep_bfloat16}


def _pins(setting: str) -> set[str]:
    """Reads the pins from a stored setting. Pins that came from the environment are hidden, so it gives none then."""
    if setting.startswith(HIDDEN):
        return set()
    return set(json.loads(setting)) if setting.startswith("[") else {setting}


def imported_code() -> dict[str, str]:
    """Gives the digest of each of the user's own modules that is loaded, by its path from the current folder."""
    installed = (sys.prefix, sys.base_prefix, str(Path(mpexp.__file__).parent))
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    paths = {Path(str(vars(module).get("__file__"))).absolute() for module in modules}
    user_files = [
        path for path in paths if "site-packages" not in path.parts and not any(map(path.is_relative_to, installed))
    ]
    return {
        os.path.relpath(path): file_digest(path)
        for path in sorted(user_files)
        if _is_code(path) and is_users(str(path))
    }


def is_edited(code: Mapping[str, str]) -> bool:
    """Tells whether a module that `imported_code` once gave is gone or different."""
    paths = {Path(os.path.normpath(Path(name).absolute())): known for name, known in code.items()}
    return any(not _is_code(path) or file_digest(path) != known for path, known in paths.items())


def _is_code(path: Path) -> bool:
    return path.suffix == ".py" and path.is_file()
