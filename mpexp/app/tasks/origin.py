"""What is recorded of the command itself: its words and Hydra's files, all without secrets."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from mpexp.app.config.request import key_of
from mpexp.app.config.secrets import REDACTED, command_without_secrets, override_without_secrets, without_secrets
from mpexp.app.tasks.results import write
from mpexp.tracking.provenance import provenance

HYDRA_FOLDER, MULTIRUN_FILE = ".hydra", "multirun.yaml"
CONFIG_FILE, COMMAND_FILE = "config.yaml", "command.json"
COMMAND_VERSION = 1


def origin_tags() -> dict[str, str]:
    return provenance(shlex.join(["mpexp", *command_without_secrets(sys.argv[1:])]))


def command_record(overrides: list[str], flags: Mapping[str, str | None]) -> dict[str, Any]:
    """Gives the content of command.json, from which `rerun` repeats one job."""
    shown = list(map(override_without_secrets, overrides))
    return {
        "schema_version": COMMAND_VERSION,
        "folder": str(Path.cwd()),
        "overrides": shown,
        "redacted": [key_of(typed) for typed, stored in zip(overrides, shown, strict=True) if typed != stored],
        **flags,
    }


def write_hydra_files(folder: Path, composed: DictConfig, hydra: DictConfig) -> None:
    """Writes the three files that Hydra would write."""
    (folder / HYDRA_FOLDER).mkdir(exist_ok=True)
    settings = _hydra_settings(hydra)
    files = {
        "config.yaml": _unresolved(composed),
        "hydra.yaml": {"hydra": settings},
        "overrides.yaml": settings["overrides"]["task"],
    }
    for name, content in files.items():
        write(folder / HYDRA_FOLDER / name, as_yaml(content))


def write_multirun_file(folder: Path, sweep: DictConfig) -> None:
    content = _unresolved(sweep) | {"hydra": _hydra_settings(sweep.hydra)}
    write(folder / MULTIRUN_FILE, as_yaml(content))


def as_yaml(content: Any) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _unresolved(config: DictConfig) -> dict[str, Any]:
    return without_secrets(OmegaConf.to_container(config, enum_to_str=True))


def _hydra_settings(hydra: DictConfig) -> dict[str, Any]:
    settings = _unresolved(hydra)
    typed = settings["overrides"]
    settings["overrides"] = {kind: list(map(override_without_secrets, words)) for kind, words in typed.items()}
    if settings["overrides"] != typed:
        settings["job"]["override_dirname"] = REDACTED  # It joins the overrides as they were typed.
    for name in settings["job"]["env_copy"]:  # Hydra has put their values here.
        settings["job"]["env_set"][name] = f"${{oc.env:{name}}}"
    return settings
