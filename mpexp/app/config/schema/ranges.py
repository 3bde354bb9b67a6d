"""The values that a key may take. A range describes itself for --help, and refuses a value outside it."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from mpexp.app.config.schema.rules import require_number
from mpexp.errors import MpexpError
from mpexp.settings import require_choice, require_integer


class Range(Protocol):
    def describe(self) -> str: ...

    def require(self, key: str, value: Any) -> None:
        """Raises an `MpexpError` that names the key, the value and the rule."""


@dataclass(frozen=True)
class Choice:
    words: tuple[str, ...]

    def describe(self) -> str:
        return ", ".join(self.words)

    def require(self, key: str, value: str) -> None:
        require_choice(key, value, self.words)


@dataclass(frozen=True)
class WholeNumber:
    least: int
    most: float = math.inf

    def describe(self) -> str:
        if self.most == math.inf:
            return f"at least {self.least}"
        return f"from {self.least} to {self.most}"

    def require(self, key: str, value: int) -> None:
        require_integer(key, value, self.least, self.most)


@dataclass(frozen=True)
class Number:
    """The value is finite and not negative."""

    may_be_zero: bool = True

    def describe(self) -> str:
        return "at least 0" if self.may_be_zero else "above 0"

    def require(self, key: str, value: float) -> None:
        require_number(key, value, zero=self.may_be_zero)


@dataclass(frozen=True)
class Share:
    def describe(self) -> str:
        return "at least 0 and below 1"

    def require(self, key: str, value: float) -> None:
        if not 0 <= value < 1:
            raise MpexpError(f"{key}={value!r} is not valid. Give a share, {self.describe()}.")


@dataclass(frozen=True)
class Text:
    longest: int

    def describe(self) -> str:
        return f"1 to {self.longest} characters"

    def require(self, key: str, value: str) -> None:
        if not 0 < len(value.strip()) <= self.longest:
            raise MpexpError(f"{key}={value!r} is not valid. Give {self.describe()}.")


@dataclass(frozen=True)
class Pins:
    def describe(self) -> str:
        return "layer paths, globs or class names"

    def require(self, key: str, value: Any) -> None:
        if not isinstance(value, str | list):
            raise MpexpError(f"{key}={value!r} is not valid. Give a list of layer paths.")


@dataclass(frozen=True)
class Metrics:
    def describe(self) -> str:
        return "Keras names, or objects with a _target_"

    def require(self, key: str, value: list[Any]) -> None:
        for metric in value:
            is_object = isinstance(metric, dict) and "_target_" in metric
            if not isinstance(metric, str) and not is_object:
                raise MpexpError(f"{key} holds {metric!r}. Give {self.describe()}.")
