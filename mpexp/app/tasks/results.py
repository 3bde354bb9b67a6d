"""Writes result files, each to its folder and to its MLflow run. A full disk costs neither the verdict nor the run."""

import json
import os
from pathlib import Path
from typing import Any

from mpexp.report import plain
from mpexp.reports import messages
from mpexp.reports.document import Document
from mpexp.reports.writers.html import page
from mpexp.reports.writers.junit import Suite, junit
from mpexp.reports.writers.markdown import markdown
from mpexp.reports.writers.terminal import print_document
from mpexp.sweeps.outcome import EXIT_STATUS
from mpexp.tracking.tracker import TrackedRun

Content = bytes | str | dict | list
SUMMARY_FILES = ("summary.json", "summary.md", "summary.html", "junit.xml")


class ResultFiles:
    def __init__(self, folder: Path, run: TrackedRun) -> None:
        self.folder, self.run = folder, run
        self.refused: dict[str, OSError] = {}
        """What the disk did not take, by name."""

    def save(self, name: str, content: Content) -> None:
        encoded = _encoded(content)
        try:
            write(self.folder / name, encoded)
        except OSError as error:
            self.refused[name] = error
        self.run.attach_content(name, encoded)

    def publish_summary(self, content: dict[str, Any], document: Document, suite: Suite) -> None:
        """A sweep's summary is printed, tagged and saved. `content` is that of summary.json."""
        messages.say("")
        print_document(document)
        verdicts = {f"verdict.{name}": policy["verdict"] for name, policy in content["policies"].items()}
        self.run.set_tags({"verdict": content["verdict"], **verdicts})
        advised = content.get("recommendation")
        self.run.set_tags({"recommendation": advised["policy"] if advised else None})
        self.save("summary.json", content)
        self.save("summary.md", markdown(document))
        self.save("junit.xml", junit(suite))
        self.save("summary.html", page(document))

    def exit_status(self, of_the_verdict: int) -> int:
        """Tells the user what was not written. A failure stays one, and a pass without its files is an error."""
        complaint = self.complaint()
        if complaint:
            messages.complain(complaint)
            return of_the_verdict or EXIT_STATUS["error"]
        return of_the_verdict

    def complaint(self) -> str | None:
        """Says in words what was not written."""
        if not self.refused:
            return None
        cause = next(iter(self.refused.values()))
        return (
            f"{', '.join(self.refused)} could not be written in {self.folder}: {cause.strerror or cause}. Check the "
            "free space and the permissions, or send the results elsewhere with hydra.run.dir (hydra.sweep.dir in a "
            "sweep)."
        )


def write(file: Path, content: Content) -> None:
    """The file is either whole or absent."""
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(_encoded(content))
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _encoded(content: Content) -> bytes:
    """A dict or a list becomes strict JSON."""
    if isinstance(content, dict | list):
        content = json.dumps(plain(content), indent=2, allow_nan=False) + "\n"
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content
