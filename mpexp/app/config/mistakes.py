"""Hydra's and OmegaConf's complaints, as short messages that list the valid choices."""

import difflib
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from mpexp.app.config.schema import DEFAULT_OPTIONS
from mpexp.errors import MpexpError


def choose_from(wrong: str, choices: Iterable[str]) -> str:
    names = [name for name in choices if not name.startswith("_") and name != "hydra"]
    guess = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(wrong, names, 1))
    return f"{guess}Choose from: {', '.join(names)}."


def parsable(override: str) -> str:
    """Gives the override, with its value quoted if Hydra would trip over a plain path such as `données/é.laz`."""
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException as error:
        key, equals, value = override.partition("=")
        if not equals:
            raise MpexpError(f"{override!r} is not a setting. Write key=value, as in policy=mixed_bfloat16.") from None
        if not re.fullmatch(r"[~+]*[\w./@]+", key, re.ASCII):
            raise MpexpError(f"{key!r} is not a key. Keys look like train.epochs; mpexp --keys lists them.") from None
        if re.match(r"\w+\(.*\)$", value):
            raise MpexpError(" ".join(str(error).partition("See https")[0].split())) from None
        quoted = f"{key}={in_quotes(value)}"
        if "," not in value and not value.startswith(("[", "{", "'", '"', "$")):
            return quoted
        if value.startswith("[") and value.endswith("]"):
            quoted = f"{key}=[{','.join(in_quotes(item.strip()) for item in value[1:-1].split(','))}]"
        raise MpexpError(
            f"Hydra cannot parse {override}. Quote each value that holds special characters, inside the shell's "
            f"own quotes:\n  {shlex.quote(quoted)}"
        ) from None
    return override


def in_quotes(value: str) -> str:
    def escape(match: re.Match[str]) -> str:
        backslashes, quote = match.groups()
        return backslashes * 2 + ('\\"' if quote else "")

    return '"' + re.sub(r'(\\*)("|$)', escape, value) + '"'


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise MpexpError(_explain(error)) from None


def _explain(error: BaseException) -> str:
    if isinstance(error, MissingConfigException):
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group and error.options:
            extra = " The extras joblib, submitit and ray install more." if group == "hydra/launcher" else ""
            return f"{group}={option} is not an option. {choose_from(option, error.options)}{extra}"
        problem = str(error).partition("Config search path")[0].strip()
        problem = problem.replace(f"In '{DEFAULT_OPTIONS}'", "In 'config'")  # Users know only the file.
        return f"{problem} Check the name, and give the folder of your own files with --config-dir."
    chain = error, error.__cause__, error.__context__
    cause = next((one for one in chain if isinstance(one, OmegaConfBaseException)), None)
    if cause is None:
        return str(error).strip()
    file = re.match(r"In '(.*?)':", str(error))
    if file and file[1].startswith(f"{cause.full_key}/"):
        # Without the header, a file's keys go under its folder's name.
        return f"{file[1]}.yaml needs this as its first line: # @package _global_"
    return (f"In {file[1]}.yaml: " if file else "") + _explain_value(cause)


def _explain_value(error: OmegaConfBaseException) -> str:
    key, parent = error.full_key, error.parent_node
    if isinstance(error, MissingMandatoryValue):
        return f"{key} has no value. Add {key}=... to the command."
    if isinstance(error, ConfigAttributeError | ConfigKeyError) and isinstance(parent, DictConfig):
        return f"{key} is not a key. {choose_from(str(error.key), map(str, parent.keys()))}"
    problem = str(error).partition("\n")[0].rstrip(".")
    return f"{key} is not valid: {problem}." if key else f"{problem}."


def refuse_all(problems: list[str]) -> None:
    if problems:
        raise MpexpError("\n".join(dict.fromkeys(problems)))
