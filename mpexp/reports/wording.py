"""The words and numbers that every kind of report shares."""

import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from mpexp.report import Finding, Repair, Report, precision_name
from mpexp.sweeps.summary import Comparison, Summary

STATUSES = ("fail", "warn", "pass", "skip")
METRICS = {
    "final_loss": "training loss, last epoch",
    "val_loss": "validation loss",
    "val_accuracy": "validation accuracy",
    "step_seconds": "step time",
    "peak_memory_bytes": "peak memory",
}
NOT_SHOWN = ("epoch", "step", "grad_norm", "loss_scale", "skipped_steps", "learning_rate", "headroom/", "underflow")
SUMMARY_COLUMNS = ("loss ratio", "90% interval", "validation", "step time", "peak memory")


def shortened(text: str, width: int) -> str:
    """Keeps more of the end, where a layer's own name is."""
    head = width // 3
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"


def nearby(source: str) -> str:
    """A place in the user's code, from the current folder if it lies there."""
    return source.removeprefix(f"{Path.cwd()}{os.sep}")


def number(value: float | None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return str(float(value)).replace("nan", "NaN")
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value:.3g}"


def by_severity(report: Report) -> list[Finding]:
    return sorted(report.findings, key=lambda finding: STATUSES.index(finding.status))


def setting(report: Report) -> str:
    how = ", ".join(part for part in (report.backend, report.execution) if part)
    return f"seed {report.seed}, {report.device}" + (f" ({how})" if how else "")


def tally(report: Report) -> str:
    counts: Counter[str] = Counter(finding.status for finding in report.findings)
    words = dict(zip(STATUSES, ("failed", "warned", "passed", "skipped"), strict=True))
    return ", ".join(f"{counts[status]} {words[status]}" for status in STATUSES if counts[status])


def extent(report: Report) -> str:
    """The tally, and what it is about."""
    return "; ".join(filter(None, (tally(report), report.extent)))


def unexamined_lines(report: Report) -> list[str]:
    """One for each reason."""
    places: dict[str, list[str]] = {}
    for one in report.coverage.unexamined if report.coverage else ():
        places.setdefault(one.reason, []).append(one.where)
    return [f"{', '.join(names)}: {reason}" for reason, names in places.items()]


def next_step(report: Report) -> str:
    """What to do first."""
    if report.verdict == "error":
        return "The audit could not run, so it says nothing about the precision."
    if report.passed and report.is_scan:
        return "No harm found in predicting with these weights. Training was not examined: audit it before you train."
    if report.passed:
        warned = any(finding.status == "warn" for finding in report.findings)
        return "No harm found on this seed. " + (
            "Read the warnings: they are risks that did no harm here."
            if warned
            else "To show that training is as good, sweep several: -m seed=0,1,2,3,4"
        )
    if report.repair and report.repair.verified and report.is_diagnosis:
        return "Apply the repair. The step that failed passes with it; audit it before the next long run."
    if report.repair and report.repair.verified:
        off = " and TensorFloat-32 off" * report.repair.needs_true_float32
        return f"Apply the repair. A whole {'scan' if report.is_scan else 'audit'} passed with it{off}."
    if report.repair:
        return "No repair was confirmed. Start from the advice and the first culprit."
    if report.culprits:
        return f"Start with {report.culprits[0].where}. repair=true searches for the smallest fix and confirms it."
    return "No culprit was found. Start with the first failed check."


def repair_lines(repair: Repair, policy: str) -> list[str]:
    lines = list(repair.advice)
    if repair.override:
        lines.append(f"To audit it, rerun with: {for_a_shell(repair.override)}")
    if repair.half_share is not None:
        lines.append(f"{repair.half_share:.0%} of the layers still compute in {precision_name(policy)}.")
    if repair.casts:
        lines.append(f"Casts that the pins add to a forward pass: {repair.casts}.")
    return lines


def metric_rows(report: Report) -> list[tuple[str, str, str]]:
    """The name, float32's value and the candidate's, for the metrics that people ask about."""
    baseline, candidate = (report.metrics.get(side, {}) for side in ("baseline", "candidate"))
    extra = [name for name in baseline if name.startswith("val_") and name not in METRICS and "loss" not in name]
    names = sorted([*METRICS, *extra], key=lambda name: name in ("step_seconds", "peak_memory_bytes"))
    return [
        (METRICS.get(name, _metric_name(name)), _metric(name, baseline[name]), _metric(name, candidate.get(name)))
        for name in names
        if name in baseline
    ]


def logs_line(logs: Mapping[str, float]) -> str:
    """Of a training's epoch."""
    shown = [name for name in logs if not name.startswith(NOT_SHOWN) or (name == "skipped_steps" and logs[name])]
    return ", ".join(f"{name} {logs[name]:.4g}" for name in shown)


def _metric_name(name: str) -> str:
    return name.replace("val_", "validation ").replace("_", " ").replace("iou", "IoU")


def _metric(name: str, value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return number(value)
    if name == "step_seconds":
        return f"{number(value * 1000)} ms"
    if name == "peak_memory_bytes":
        return f"{number(value / 2**20)} MiB"
    return f"{value:.2%}" if name == "val_accuracy" else f"{value:.4g}"


def comparison_cells(comparison: Comparison) -> dict[str, str]:
    def ratio(value: float | None) -> str:
        return f"{value:.3f}" if value is not None and value < 100 else number(value)

    change, memory = comparison.validation_change, comparison.peak_memory_bytes
    validation = ""
    if math.isfinite(change.get("val_accuracy", math.nan)):
        validation = f"{change['val_accuracy'] * 100:+.2f} points"
    elif math.isfinite(change.get("val_loss", math.nan)):
        validation = f"{change['val_loss']:+.2g} loss"
    cells = (
        ratio(comparison.loss_ratio),
        " to ".join(map(ratio, comparison.interval or ())),
        validation,
        f"{comparison.step_time_ratio:.2f}x" if comparison.step_time_ratio else "",
        _metric("peak_memory_bytes", memory["candidate"]) if memory else "",
    )
    return dict(zip(SUMMARY_COLUMNS, cells, strict=True))


def summary_table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """The header and one row a comparison, without the columns that nothing fills."""
    cells = [comparison_cells(comparison) for comparison in summary.comparisons]
    columns = [column for column in SUMMARY_COLUMNS if any(row[column] for row in cells)]
    rows = [
        [comparison.verdict.upper(), comparison.name, str(len(comparison.seeds)), *(row[name] for name in columns)]
        for comparison, row in zip(summary.comparisons, cells, strict=True)
    ]
    return ["verdict", "policy", "seeds", *columns], rows


def ranking_table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """The header and one row a configuration, best first."""
    if not (ranking := summary.ranking) or (len(summary.comparisons) == 1 and summary.task != "train"):
        return [], []
    show = partial(_metric, ranking.metric)
    rows = [
        [str(number), one.name, show(one.mean), show(one.spread), f"{show(one.lowest)} to {show(one.highest)}"]
        for number, one in enumerate(ranking.places, 1)
    ]
    width = 5 if any(place.seeds > 1 for place in ranking.places) else 3
    return ["rank", "configuration", ranking.metric, "standard deviation", "range"][:width], [
        row[:width] for row in rows
    ]


def ranking_lines(summary: Summary) -> list[str]:
    """What to make of the first place."""
    if not summary.ranking:
        return []
    best, *others = summary.ranking.places
    lines = [f"Best model: {nearby(best.model)}"] if best.model else []
    for second in others[:1]:
        if best.seeds == 1 or second.seeds == 1:
            lines.append("One seed cannot tell a lead from luck. Add seed=0,1,2.")
        elif max(best.lowest, second.lowest) <= min(best.highest, second.highest):
            lines.append("The ranges of the first two overlap, so other seeds may swap them.")
    return lines


def explanation(comparison: Comparison) -> str:
    failed = [f"{check} (seed {', '.join(map(str, seeds))})" for check, seeds in comparison.failed_checks.items()]
    return comparison.message + (f" Failed checks: {', '.join(failed)}." if failed else "")


def summary_headline(summary: Summary) -> str:
    phrases = {"error": "could not run", "fail": "failed", "inconclusive": "undecided", "pass": "passed"}
    if summary.missing:
        return "cut short"
    if len(set(summary.policies.values())) == 1:
        return ", ".join(summary.policies)
    parts = []
    for verdict, phrase in phrases.items():
        if names := [name for name, own in summary.policies.items() if own == verdict]:
            parts.append(f"{', '.join(names)} {phrase}")
    return "; ".join(parts)


def summary_next_step(summary: Summary) -> str:
    if summary.missing:
        return "A sweep was cut short, so there is no verdict yet. Finish it: rerun its command with resume=true."
    if summary.task == "train" and summary.verdict != "error":
        return "Every training stayed finite." if summary.verdict == "pass" else "Audit a configuration that failed."
    if summary.task == "scan" and summary.verdict == "pass":
        return "Every scan passed. Audit a policy before you train in it."
    return {
        "error": "Some jobs could not run, which says nothing about the precision. Put them right and run them again.",
        "fail": "Do not train in a policy that failed. Rerun one failing seed with repair=true to search for a fix.",
        "inconclusive": "No audit failed, but these seeds are too few to tell. Run more, then task=compare pools them.",
        "pass": f"Every audit passed, and no policy's loss is more than {summary.margin * 100:g}% above float32's.",
    }[summary.verdict]


def summary_method(summary: Summary) -> str:
    if summary.task == "train":
        return "A training passes if it stays finite and predicts soundly. Only an audit also trains in float32."
    if summary.task == "scan":
        return "A scan compares predictions at the given weights. Training was not examined."
    return (
        "The loss ratio is the policy's final loss over float32's, paired by seed. "
        f"A policy passes when its whole interval lies under {1 + summary.margin:g}."
    )


def for_a_shell(override: str) -> str:
    """Double quotes where they are safe, since the pins inside have single ones."""
    if " policy.keep_" in override:
        return " ".join(map(for_a_shell, re.split(r" (?=policy\.keep_)", override)))
    quoted = shlex.quote(override)
    return quoted if quoted == override or set(override) & set('"$`\\!') else f'"{override}"'
