"""What the audit is doing now."""

import sys
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from mpexp.reports.messages import printable


class ProgressBar:
    """A bar that vanishes when done. Where output goes to a log, one line a stage instead, if `log_stages`."""

    def __init__(self, title: str, *, animate: bool, log_stages: bool) -> None:
        console = Console(stderr=True)
        animate = animate and console.is_terminal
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
        self._task = self._bar.add_task(self._title, total=None, detail="")

    def __enter__(self) -> "ProgressBar":
        if self._animate:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._animate:
            self._bar.stop()

    def begin(self, stage: str, steps: int | None) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(f"{self._title}: {stage}", total=steps, detail="")
        if self._log_stages:
            print(f"{stage}, {steps:,} steps" if steps else stage, file=sys.stderr, flush=True)

    def advance(self, detail: str = "") -> None:
        if self._animate:
            self._bar.update(self._task, advance=1, detail=detail)
