"""Keeps secrets out of what is stored: text from the environment, and text under a key such as `token`."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mpexp.app.config.keys import keys_with_choices
from mpexp.tracking.redaction import redacted

REDACTED = "<redacted>"
SECRET_NAME = re.compile(
    r"(token|pass(word|wd|phrase)|pwd|secrets?|credentials?|authorization|(api|access|secret|private)[_-]?key)$",
    re.IGNORECASE,
)
OWN_CHOICES = (*keys_with_choices(), "policy.name", "policy.loss_scale", "dataset.label_type", "dataset.unit")
"""These keys take one of a few words of mpexp's."""
VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
WHOLE_REFERENCE = re.compile(r"\$\{[\w.:]+\}")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
NOT_TEXT = re.compile(rf"{NUMBER.pattern}|null|true|false|", re.IGNORECASE)
ITEM_OF_A_DICT = re.compile(r"""([{,]\s*)([\w-]+)(\s*:\s*)("[^"]*"|'[^']*'|\$\{[^}]*\}|\{[^}]*\}|\[[^]]*\]|[^,}]*)""")
VALUE_OF_A_FLAG = re.compile(r"""(--?\w[\w-]*)(=|["']?\s*,\s*["']?(?!["'-]))([^"',\]]*)""")
SHORTEST_SCRUBBED = 6
"""A shorter value is as likely to be an ordinary word of a message."""


@dataclass(frozen=True)
class Concealed:
    shown: dict[str, Any]
    """The resolved configuration, as it may be stored."""
    stand_ins: dict[str, str]
    """The text that is stored in the place of each secret."""

    def scrubbed(self, message: str) -> str:
        """An error may quote a secret, as one of a failed download does."""
        for secret in sorted(self.stand_ins, key=len, reverse=True):
            if len(secret) >= SHORTEST_SCRUBBED:
                message = message.replace(secret, self.stand_ins[secret])
        return redacted(message)


def conceal(resolved: dict[str, Any], written: Mapping[str, Any]) -> Concealed:
    """Takes the secrets out of a resolved configuration.

    `written` is the same configuration with its interpolations unresolved.
    """
    stand_ins = {}
    for key, value, source in _texts("", resolved, written):
        stand_in = _stand_in(key, value, source)
        if stand_in:
            stand_ins[value] = stand_in
            stand_ins |= {text: f"${{oc.env:{name}}}" for name, text in variables_in(source).items()}

    def show(key: str, value: Any, source: Any) -> Any:
        if isinstance(value, dict):
            return {name: show(_joined(key, name), item, _part(source, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [show(name, value[index], _part(source, index)) for index, name in enumerate(_keys_of(key, value))]
        if not isinstance(value, str) or key in OWN_CHOICES:
            return value
        stand_in = _stand_in(key, value, str(source))
        if stand_in:
            return stand_in
        quotes_a_secret = "${" in str(source) and any(secret in value for secret in stand_ins)
        return redacted(str(source) if quotes_a_secret else value)

    return Concealed(show("", resolved, written), stand_ins)


def variables_in(source: str) -> dict[str, str]:
    """Gives the environment variables that a value reads, if they are set."""
    return {name: os.environ[name] for name in VARIABLE.findall(source) if os.environ.get(name)}


def without_secrets(written: Any, key: str = "") -> Any:
    """Gives an unresolved configuration, as it may be stored."""
    if isinstance(written, dict):
        return {name: without_secrets(item, _joined(key, name)) for name, item in written.items()}
    if isinstance(written, list):
        return list(map(without_secrets, written, _keys_of(key, written)))
    if not isinstance(written, str):
        return written
    return _as_typed(written) if _is_secret(key) else redacted(written)


def override_without_secrets(override: str) -> str:
    """Gives a word of the command line, as it may be stored."""
    # A sweep writes its jobs' overrides with escapes, as in http\://, which would hide a URI from the patterns.
    unescaped = re.sub(r"\\([:=])", r"\1", override)
    hidden = _hidden(unescaped)
    return override if hidden == unescaped else hidden


def _hidden(override: str) -> str:
    key, equals, value = override.partition("=")
    if _is_secret(key.lstrip("+~")):
        return key + equals + _unless_numbers(value)

    def item(match: re.Match[str]) -> str:
        opening, name, colon, text = match.groups()
        return opening + name + colon + (_unless_numbers(text) if _is_secret(name) else ITEM_OF_A_DICT.sub(item, text))

    def argument(match: re.Match[str]) -> str:
        return match[1] + match[2] + (_unless_numbers(match[3]) if _is_secret(match[1]) else match[3])

    return redacted(key + equals + VALUE_OF_A_FLAG.sub(argument, ITEM_OF_A_DICT.sub(item, value)))


def command_without_secrets(words: list[str]) -> list[str]:
    """Gives the words of the command line, as they may be stored."""
    end = words.index("--") if "--" in words else len(words)
    return [*map(override_without_secrets, words[:end]), *without_secrets(words[end:])]


def _unless_numbers(typed: str) -> str:
    return typed if all(NOT_TEXT.fullmatch(one.strip()) for one in typed.split(",")) else _as_typed(typed)


def _as_typed(source: str) -> str:
    """A bare reference gives nothing away. Its default, or text beside it, might."""
    return source if WHOLE_REFERENCE.fullmatch(source.strip("'\"")) else REDACTED


def _stand_in(key: str, value: str, source: str) -> str | None:
    """Gives what to store in the place of a text. Gives None if it is no secret by itself."""
    if key in OWN_CHOICES or not value:
        return None
    if _is_secret(key):
        return _as_typed(source)
    # With its variable unset, the value is the default that the reference spells out.
    is_default = value in source and not variables_in(source)
    if "oc.env:" in source and not is_default and not NUMBER.fullmatch(value):
        return redacted(source)
    return None


def _is_secret(key: str) -> bool:
    return any(SECRET_NAME.search(name) for name in key.split("."))


def _texts(key: str, value: Any, source: Any) -> Iterator[tuple[str, str, str]]:
    """Yields each text with its key, and how it was written."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(_joined(key, name), item, _part(source, name))
    elif isinstance(value, list):
        for index, name in enumerate(_keys_of(key, value)):
            yield from _texts(name, value[index], _part(source, index))
    elif isinstance(value, str):
        yield key, value, str(source)


def _keys_of(key: str, items: list[Any]) -> list[str]:
    """Gives each item's key. In a script's arguments, a flag such as `--token` is part of its value's key."""
    keys = []
    for before, item in pairwise(["", *map(str, items)]):
        flag, equals, _ = (item if item.startswith("-") else f"{before}=" if "=" not in before else "").partition("=")
        keys.append(_joined(key, flag) if equals and flag.startswith("-") and _is_secret(flag) else key)
    return keys


def _part(source: Any, place: Any) -> Any:
    """Gives what was written for one part of a list or section.

    Where one interpolation gives a whole list or section, it is the source of every part.
    """
    return source[place] if isinstance(source, dict | list) else source


def _joined(key: str, name: Any) -> str:
    return f"{key}.{name}" if key else str(name)
