"""One job's configuration: checked in full, and flattened for comparing and logging. No framework is imported."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mpexp.app.mistakes import choose_from, explained, refuse_all
from mpexp.app.schema.root import Config
from mpexp.app.targets import import_target, make_checks
from mpexp.errors import MpexpError

NOT_SETTINGS = ("task", "seed", "repair", "tracking", "margin", "strict", "compare")
"""Keys that do not change what a job measures, and the seed, which samples it."""
BASELINE_KEYS = ("model", "dataset", "optimizer", "train", "device", "backend")
"""With the seed, all that a float32 training depends on."""
CALIBRATION_KEYS = ("operator", "trials", "rtol", "atol", "etol", "replay")
TRAINING_KEYS = ("model", "dataset", "optimizer", "checks", "repair", "margin", "strict", "compare")
TRAINING_VALUES = ("train.epochs", "train.batch_size", "policy.loss_scale", "policy.keep_float32")


@dataclass(frozen=True)
class Request:
    config: Config
    checks: tuple[Any, ...]
    resolved: dict[str, Any]
    """The configuration as plain containers."""
    params: dict[str, str]
    """The same by dotted key, with each group's choice under the group's name."""
    settings: dict[str, str]
    """The params that the seeds of one comparison share."""

    def section(self, *names: str) -> dict[str, str]:
        return {key: value for key, value in self.params.items() if key.partition(".")[0] in names}

    def call(self, group: str, *arguments: Any) -> Any:
        """Calls the group's `_target_` with its options."""
        options = dict(self.resolved[group])
        return import_target(group, options.pop("_target_"))(*arguments, **options)


def read_request(composed: DictConfig, choices: Mapping[str, Any]) -> Request:
    """Raises one `MpexpError` that lists the problems of every section."""
    keys = [str(key) for key in composed if key != "hydra"]
    problems: list[str] = []
    resolved: dict[str, Any] = {}
    typed: dict[str, Any] = {}
    for key in keys:
        try:
            with explained():
                resolved[key], typed[key] = _section(composed, key)
        except MpexpError as error:
            problems.append(str(error))
    refuse_all(problems)
    _require_known("", keys, Config)
    config = Config(**typed)
    for group in ("operator",) if config.task == "calibrate" else ("model", "dataset", "optimizer"):
        if not isinstance(resolved[group], dict) or "_target_" not in resolved[group]:
            raise MpexpError(f"{group} has no _target_. Choose an option with {group}=NAME; mpexp --help lists them.")
    if config.task != "compare" and find_spec(config.backend) is None:
        raise MpexpError(f"backend={config.backend} is not installed. Install mpexp[{config.backend}].")
    chosen = {group: str(option) for group, option in choices.items() if option and group in (*keys, "experiment")}
    params = {**dict(_flatten(resolved)), **chosen, "policy": config.policy.name}
    unused = (*TRAINING_KEYS, *TRAINING_VALUES) if config.task == "calibrate" else CALIBRATION_KEYS
    params = {
        key: value for key, value in params.items() if not {key, key.partition(".")[0]} & {*unused, "policy.name"}
    }
    # A value that follows the seed, as in dataset.seed=${seed}, is the same setting for every seed.
    written = dict(_flatten(OmegaConf.to_container(OmegaConf.masked_copy(composed, keys))))
    settings = {
        key: written[key] if "${seed}" in written.get(key, "") else value
        for key, value in params.items()
        if key.partition(".")[0] not in NOT_SETTINGS
    }
    return Request(config, make_checks(resolved["checks"]), resolved, params, settings)


def _section(composed: DictConfig, key: str) -> tuple[Any, Any]:
    node = composed[key]
    if not OmegaConf.is_config(node):
        return node, node
    content = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    if isinstance(content, dict) and dataclasses.is_dataclass(schema := OmegaConf.get_type(node)):
        _require_known(f"{key}.", list(map(str, content)), schema)
    return content, OmegaConf.to_object(node)


def _require_known(prefix: str, keys: list[str], schema: Any) -> None:
    """A `+` adds any key and a `~` removes any, whatever the schema says."""
    fields = dataclasses.fields(schema)
    known = [field.name for field in fields]
    for key in keys:
        if key not in known:
            raise MpexpError(f"{prefix}{key} is not a key. {choose_from(key, known)}")
    for field in fields:
        if field.name not in keys and field.default is dataclasses.MISSING:
            raise MpexpError(f"{prefix}{field.name} has no value, and cannot be left out.")


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{prefix}.{key}" if prefix else str(key))
    elif isinstance(value, str):
        yield prefix, value
    else:
        yield prefix, json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
