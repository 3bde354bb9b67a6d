"""Single messages and the progress bar in the terminal, with users' text kept as text."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from mpexp.reports.wording import printable

WIDTH = 120


def literal(text: object, style: str = "") -> Text:
    """Gives text that is never read as markup."""
    return Text(printable(text), style)


def open_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    return console


def say(text: str) -> None:
    """Prints text without wrapping it, so that paths and commands can be copied."""
    open_console().print(literal(text), soft_wrap=True)


@cache
def say_once(text: str) -> None:
    say(text)


def warn(text: str) -> None:
    open_console(stderr=True).print(Text.assemble(("Warning: ", "bold yellow"), literal(text)), soft_wrap=True)


@cache
def warn_once(text: str) -> None:
    warn(text)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows mpexp's own warnings as messages, without a file and a line of code."""
    show, package = warnings.showwarning, str(Path(__file__).parents[1])

    def show_plainly(
        message: Warning | str, category: type[Warning], filename: str, *rest: Any, **options: Any
    ) -> None:
        if filename.startswith(package) or category.__module__.startswith("mpexp."):
            warn_once(str(message))
        else:
            show(message, category, filename, *rest, **options)

    with warnings.catch_warnings():
        warnings.showwarning = show_plainly
        yield


def complain(text: str) -> None:
    open_console(stderr=True).print(Text.assemble(("Error: ", "bold red"), literal(text)), soft_wrap=True)


def say_where(folder: Path, page: str, how_to_view: str) -> None:
    place = folder / page if (folder / page).exists() else folder
    say(f"Results: {place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place}")
    say(f"MLflow:  {how_to_view}")


class ProgressBar:
    """Shows a bar that vanishes when done. Where output goes to a log, `log_stages` prints one line a stage instead."""

    def __init__(self, title: str, *, animate: bool, log_stages: bool) -> None:
        console = Console(stderr=True)
        # Rich's bar needs widgets in a notebook, where one line that is written over does as well.
        self._in_notebook, self._line = animate and console.is_jupyter, ""
        animate = animate and console.is_terminal and not console.is_jupyter
        self._title = printable(title)
        self._log_stages = log_stages and not animate
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False, style="dim"),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
            disable=not animate,
        )
        self._animate = animate
        self._stage: tuple[str, int | None] = self._title, None
        self._task = self._bar.add_task(self._title, total=None, detail="")

    def __enter__(self) -> "ProgressBar":
        if self._animate:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._animate:
            self._bar.stop()
        self._write_over("")

    def begin(self, stage: str, steps: int | None) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(f"{self._title}: {stage}", total=steps, detail="")
        self._stage = f"{self._title}: {stage}", steps
        self._write_over(self._stage[0])
        if self._log_stages:
            print(f"{stage}, {steps:,} steps" if steps else stage, file=sys.stderr, flush=True)

    def step(self, index: int, metrics: dict[str, float]) -> None:
        detail, (stage, steps) = f"loss {metrics['loss']:.4g}" if "loss" in metrics else "", self._stage
        if self._animate:
            self._bar.update(self._task, completed=index + 1, detail=detail)
        elif steps and index % max(steps // 100, 1) == 0:
            self._write_over(f"{stage} {index + 1:,} of {steps:,} {detail}")

    def epoch(self, step: int, metrics: dict[str, float]) -> None:
        """The bar counts steps."""

    def tell(self, verdict: str) -> None:
        if self._in_notebook:
            self._write_over("")
            print(printable(verdict), flush=True)
        elif self._animate or self._log_stages:
            self._bar.console.print(literal(verdict), soft_wrap=True, highlight=False)

    def _write_over(self, line: str) -> None:
        if self._in_notebook:
            print(f"\r{line:{len(self._line)}}\r{line}", end="", flush=True)
            self._line = line
