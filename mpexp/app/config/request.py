"""One job's configuration: checked in full, flattened for comparing and logging, and named. It imports no framework."""

import dataclasses
import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from mpexp.app.config.defaults import overridden_keys
from mpexp.app.config.flattening import flatten
from mpexp.app.config.keys import GROUPS, is_read, is_setting
from mpexp.app.config.mistakes import choose_from, explained, refuse_all
from mpexp.app.config.schema.declaration import is_required, require_ranges
from mpexp.app.config.schema.optimizers import Optimizer
from mpexp.app.config.schema.root import Config
from mpexp.app.config.schema.sections import TrainConfig
from mpexp.app.config.secrets import Concealed, conceal, override_without_secrets, variables_in, without_secrets
from mpexp.app.config.targets import bind, make_checks
from mpexp.checks import Check
from mpexp.errors import MpexpError
from mpexp.parts import catalogue
from mpexp.parts.digests import hidden

CONSTANT = "mpexp.training.learning_rates.constant"
SCRIPT, SCRIPTS_DATA = "mpexp.script.running.Script", "mpexp.script.arguments.dataset_of"
OF_THE_JOB = ("${hydra:", "${now:")
"""Interpolations that tell where or when a job runs. Its params keep them as written."""


@dataclass(frozen=True)
class Request:
    config: Config
    checks: tuple[Check, ...]
    composed: DictConfig
    resolved: dict[str, Any]
    """The configuration as plain containers."""
    concealed: Concealed
    params: dict[str, str]
    """What may be stored of it, by dotted key, with each group's choice under the group's name."""
    compared: dict[str, str]
    """The params, with a digest for each secret."""
    settings: dict[str, str]
    """The values of `compared` that the seeds of one comparison share."""
    overridden: list[str]
    """These settings are not at their defaults, or were removed."""
    written: dict[str, str]
    """Every value by dotted key, with its interpolations unresolved."""

    @property
    def identity(self) -> dict[str, str]:
        """These values make it the same job when it is resumed."""
        return self.identity_with(self.settings)

    def identity_with(self, settings: dict[str, str]) -> dict[str, str]:
        return settings | self.section("task", "seed", "repair")

    @property
    def stored(self) -> dict[str, Any]:
        """Gives the content of config.yaml. What tells where or when a job runs stays as written, for the next job."""

        def kept(shown: Any, key: str) -> Any:
            if isinstance(shown, dict):
                return {name: kept(item, f"{key}.{name}".lstrip(".")) for name, item in shown.items()}
            source = self.written.get(key, "")
            return without_secrets(source, key) if isinstance(shown, str) and _is_of_the_job(source) else shown

        return kept(self.concealed.shown, "")

    @property
    def is_of_script(self) -> bool:
        return self.config.task not in ("calibrate", "compare") and self.resolved["model"]["_target_"] == SCRIPT

    def section(self, *names: str) -> dict[str, str]:
        return {key: value for key, value in self.compared.items() if key.partition(".")[0] in names}

    def call(self, group: str, *arguments: Any) -> Any:
        """Calls the group's `_target_` with its options. Nested targets are built anew each time."""
        return bind(group, self.composed[group])(*arguments)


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
            raise MpexpError(f"{group} has no _target_. Choose an option with {group}=NAME; mpexp --keys lists them.")
    targets = {(resolved[group] or {}).get("_target_") for group in ("model", "dataset")}
    if len(targets & {SCRIPT, SCRIPTS_DATA}) == 1:
        raise MpexpError(
            "A script brings both its model and its data, so model=script and dataset=script go together. For other "
            "data, give the script other arguments, or use model=custom."
        )
    if resolved.get("schedule") is not None and "_target_" not in resolved["schedule"]:
        raise MpexpError("schedule has no _target_. Choose an option with schedule=NAME; mpexp --keys lists them.")
    if config.task != "compare" and find_spec(config.backend) is None:
        raise MpexpError(f"backend={config.backend} is not installed. Install mpexp[{config.backend}].")
    chosen = {group: str(option) for group, option in choices.items() if option and group in (*keys, "experiment")}
    unresolved = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.masked_copy(composed, keys)))
    written, concealed = dict(flatten(unresolved)), conceal(resolved, unresolved)
    values = dict(flatten(resolved))
    params = dict(flatten(concealed.shown))
    compared = {key: value if params[key] == value else hidden(key, value) for key, value in values.items()}
    for key, source in written.items():
        if _is_of_the_job(source):
            params[key], compared[key] = without_secrets(source, key), _compared_as_written(key, source)
    named = chosen | {"policy": config.policy.name}
    params = {
        key: value for key, value in (params | named).items() if is_read(key, config.task) and key != "policy.name"
    }
    compared = {key: value for key, value in (compared | named).items() if key in params}
    settings = _settings(compared, written)
    overridden = overridden_keys(composed, settings, written)
    checks = make_checks(composed.checks)
    return Request(config, checks, composed, resolved, concealed, params, compared, settings, overridden, written)


def _settings(compared: dict[str, str], written: dict[str, str]) -> dict[str, str]:
    settings = {}
    for key, value in compared.items():
        is_absent_group = key in GROUPS and value == "null"
        if not is_setting(key) or is_absent_group:
            continue
        # A value that follows the seed, as in dataset.seed=${seed}, is the same setting for every seed.
        follows_the_seed = "${seed}" in written.get(key, "")
        settings[key] = _compared_as_written(key, written[key]) if follows_the_seed else value
    return settings


def _compared_as_written(key: str, source: str) -> str:
    variables = variables_in(source)
    if not variables and without_secrets(source, key) == source:
        return source
    return hidden(key, json.dumps([source, variables]))


def _section(composed: DictConfig, key: str) -> tuple[Any, Any]:
    node = composed[key]
    if not OmegaConf.is_config(node):
        return node, node
    if key == "dataset" and composed.get("task") == "diagnose" and OmegaConf.is_missing(node, "source"):
        return {"_target_": node._target_}, None  # An incident brings its own batch.
    content = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    schema = OmegaConf.get_type(node)
    if isinstance(content, dict) and dataclasses.is_dataclass(schema):
        _require_known(f"{key}.", list(map(str, content)), schema)
    typed = OmegaConf.to_object(node)
    if dataclasses.is_dataclass(typed):
        require_ranges(f"{key}.", typed)
    for name, value in getattr(typed, "__dict__", {}).items():
        # Hydra converts no value of a key that takes a number or a `_target_`, so its schema does.
        if isinstance(value, float) and isinstance(content, dict) and isinstance(content.get(name), int | str):
            node[name] = content[name] = value
    return content, typed


def changed_keys(request: Request) -> list[str]:
    """Gives the params of the training that differ from the built-in defaults, wherever they were set."""
    dataset = [
        one
        for one in catalogue.options("dataset").values()
        if one["_target_"] == request.resolved["dataset"]["_target_"]
    ]
    optimizer = request.params.get("optimizer", "adam")
    defaults = {"optimizer": "adam", "schedule": "constant"} | dict(
        flatten(
            {
                "train": dataclasses.asdict(TrainConfig()),
                "optimizer": catalogue.options("optimizer").get(optimizer, {}),
                "dataset": dataset[0] if dataset else {},
                "model": {"loss": None, "module": None, "task": None},
            }
        )
    )
    values = request.params | {key: value for key, value in request.written.items() if key in request.params}
    return [
        key
        for key, value in values.items()
        if value != defaults.get(key, None if key.startswith("optimizer.") else value)
    ]


def _require_known(prefix: str, keys: list[str], schema: Any) -> None:
    """A `+` adds any key and a `~` removes any, whatever the schema says."""
    fields = dataclasses.fields(schema)
    known = [field.name for field in fields]
    for key in keys:
        # An optimizer takes further keys, but a slip in one of its own need not wait for Keras to start.
        if key not in known and (not issubclass(schema, Optimizer) or difflib.get_close_matches(key, known, 1, 0.85)):
            raise MpexpError(f"{prefix}{key} is not a key. {choose_from(key, known)}")
    for field in fields:
        if field.name not in keys and is_required(field):
            raise MpexpError(f"{prefix}{field.name} has no value, and cannot be left out.")


def variant(overrides: list[str], swept: tuple[str, ...]) -> list[str]:
    named = ("policy", "seed", "model", "operator")
    telling = [one for one in overrides if key_of(one) in swept and key_of(one) not in named]
    return [override_without_secrets(one).lstrip("+") for one in telling]


def overrides_of(hydra: Any) -> list[str]:
    """Gives the overrides as they were typed.

    Reading the list item by item would resolve their interpolations, with another job's values.
    """
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task))


def _is_of_the_job(source: str) -> bool:
    return any(start in source for start in OF_THE_JOB)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _subject(request: Request) -> str:
    group = "operator" if request.config.task == "calibrate" else "model"
    subject = request.params.get(group, "")
    source = request.params.get(f"{group}.source")
    if subject in ("custom", "script") and source:
        return Path(source).name
    return subject or request.resolved[group]["_target_"].rpartition(".")[2]


def job_name(request: Request, policy: str, overrides: list[str]) -> str:
    subject = _subject(request)
    if request.config.incident:
        return f"{subject} {Path(request.config.incident).name}"
    return " ".join([subject, policy, *overrides, f"seed={request.config.seed}"])


def run_name(request: Request, policy: str, overrides: list[str], swept: tuple[str, ...]) -> str:
    """Gives a job's name in MLflow. In a sweep it leads with what was swept, since the UI cuts long names off."""
    if not swept:
        return job_name(request, policy, overrides)
    last_words = [key_of(one).rpartition(".")[2] for one in overrides]
    is_distinct = len(set(last_words)) == len(last_words)
    short = [word + one.removeprefix(key_of(one)) for word, one in zip(last_words, overrides, strict=True)]
    parts = {"model": _subject(request), "policy": policy, "seed": f"seed={request.config.seed}"}
    leading = [parts.pop(key) for key in list(parts) if key in swept or (key == "model" and "operator" in swept)]
    rest = [parts[key] for key in ("policy", "seed", "model") if key in parts]
    return " ".join([*(short if is_distinct else overrides), *leading, *rest])


def run_params(params: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in params.items() if not key.endswith("._target_")}
