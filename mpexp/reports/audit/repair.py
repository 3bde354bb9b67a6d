"""A repair is told as a card, with the arguments that rerun the command with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpexp.reports import wording
from mpexp.reports.document import Card, Code, Span

if TYPE_CHECKING:
    from mpexp.report import Repair, Report


def repair_card(report: Report, repair: Repair, title: str = "Repair") -> Card:
    lines = list(map(wording.nearby, repair.advice))
    if repair.predictions:
        lines.append(f"With it: {repair.predictions}")
    if repair.override:
        lines.append(f"To try it without editing your code, add to the command: {rerun_arguments(report, repair)}")
    if repair.half_share is not None and not repair.curve:
        lines.append(f"{repair.half_share:.0%} of the layers still compute in {wording.precision_name(report.policy)}.")
    return Card(
        (Span(title, "strong"), f", {report.confirmation}"), [Code(lines)], "pass" if repair.verified else "warn"
    )


def rerun_arguments(report: Report, repair: Repair) -> str:
    """The repair's override is quoted for a shell, with one argument for each key that it sets."""
    arguments = [repair.change] if repair.change else []
    if repair.keep_float32 != report.keep_float32:
        arguments.append(_pins_override("keep_float32", repair.keep_float32))
    # A policy that takes the place of a quantized one refuses keep_bfloat16.
    if repair.keep_bfloat16 != report.keep_bfloat16 and not repair.change:
        arguments.append(_pins_override("keep_bfloat16", repair.keep_bfloat16))
    # The override is what was confirmed, so it is printed whole where the fields do not add up to it.
    if repair.override and " ".join(arguments) != repair.override:
        arguments = [repair.override]
    return " ".join(map(wording.for_a_shell, arguments))


def _pins_override(key: str, pins: Sequence[str]) -> str:
    escaped = [pin.replace("'", "\\'") for pin in pins]
    listed = ",".join(f"'{pin}'" for pin in escaped)
    return f"policy.{key}=[{listed}]"
