"""Single messages in the terminal, and keeping users' text as text."""

import re
from functools import cache
from pathlib import Path

from rich.console import Console
from rich.text import Text

WIDTH = 120
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """Control characters spelt out: they would steer a terminal, and XML cannot hold them."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def literal(text: object, style: str = "") -> Text:
    """Never read as markup."""
    return Text(printable(text), style)


def open_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    return console


def say(text: str) -> None:
    """Unwrapped, so that paths and commands can be copied."""
    open_console().print(literal(text), soft_wrap=True)


def warn(text: str) -> None:
    open_console(stderr=True).print(Text.assemble(("Warning: ", "bold yellow"), literal(text)), soft_wrap=True)


@cache
def warn_once(text: str) -> None:
    warn(text)


def complain(text: str) -> None:
    open_console(stderr=True).print(Text.assemble(("Error: ", "bold red"), literal(text)), soft_wrap=True)


def say_where(folder: Path, page: str, how_to_view: str) -> None:
    place = folder / page if (folder / page).exists() else folder
    say(f"Results: {place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place}")
    say(f"MLflow:  {how_to_view}")
