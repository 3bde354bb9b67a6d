"""This module composes the document of a sweep's summary."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from mpexp.report import Culprit
from mpexp.reports import wording
from mpexp.reports.audit.composer import manual_link
from mpexp.reports.audit.repair import repair_card
from mpexp.reports.document import (
    Block,
    Card,
    Code,
    Column,
    Document,
    Drawing,
    Heading,
    Paragraph,
    Row,
    Section,
    Span,
    Table,
    Verdict,
    badge,
    with_operations,
)
from mpexp.sweeps.comparison import Comparison
from mpexp.sweeps.outcome import SEVERITY, worst
from mpexp.sweeps.ranking import USUAL_METRICS, Ranking
from mpexp.sweeps.recommendation import Recommendation
from mpexp.sweeps.summary import Summary

PHRASES = {"error": "could not run", "fail": "failed", "inconclusive": "undecided", "pass": "passed"}


def summary_document(summary: Summary) -> Document:
    worst_first = sorted(summary.comparisons, key=lambda comparison: -SEVERITY.index(comparison.verdict))
    notes = [Paragraph(note, quiet=True) for note in (_method(summary), *summary.notes)]
    sections = [
        Section(_problems(summary, worst_first)),
        Section([_comparisons(summary), *notes, *_ranking(summary)]),
        Section([Drawing(partial(_draw, summary))]),
    ]
    verdict = Verdict(summary.verdict, _headline(summary), advice=_next_step(summary))
    return Document(verdict, sections, [*_recommendation(summary), *_best_emulated(summary)])


def pins_of(comparison: Comparison) -> str:
    return wording.pins_text(comparison.policy, comparison.keep_float32, comparison.keep_bfloat16)


def explanation(comparison: Comparison) -> str:
    failed = [f"{check} (seed {', '.join(map(str, seeds))})" for check, seeds in comparison.failed_checks.items()]
    return comparison.message + (f" Failed checks: {', '.join(failed)}." if failed else "")


def problem_card(name: str, verdict: str, message: str, culprit: Culprit | None = None) -> Card:
    """An error may quote a traceback, so it keeps its lines."""
    body: list[Block] = [Paragraph(message)]
    if verdict == "error":
        body = [Code(message.splitlines())]
    elif culprit:
        body = [Paragraph(with_operations(message, culprit.where)), manual_link(culprit)]
    return Card((Span(name, "strong"),), body, verdict)


def _recommendation(summary: Summary) -> list[Block]:
    advised = summary.recommendation
    if advised is None:
        return []
    outcomes = [outcome for one in summary.comparisons for outcome in one.outcomes]
    models = dict.fromkeys(outcome.name.partition(f" {outcome.report.policy} ")[0] for outcome in outcomes)
    title = f"{', '.join(models)}: {'likely ' if advised.is_likely else ''}use {_choice(advised)}"
    patches = [one.patch for one in outcomes if one.patch and advised.is_the_result_of(one.report)]
    commands = [wording.apply_command(**patch) for patch in patches if Path(patch["file"]).exists()]
    blocks = [Paragraph(advised.reason)]
    blocks += [Paragraph(f"To apply it: {command}", wraps=False) for command in commands[:1]]
    return [Card((Span(title, "strong"),), blocks, "inconclusive" if advised.is_likely else "pass")]


def _best_emulated(summary: Summary) -> list[Block]:
    best = summary.best_emulated
    if best is None:
        return []
    title = f"Of the emulated formats, {_choice(best)} {'likely holds' if best.is_likely else 'holds'}"
    blocks = [Paragraph(f"{best.reason} Keras has no kernels for it, so it cannot be used today.")]
    return [Card((Span(title, "strong"),), blocks, "inconclusive" if best.is_likely else "pass")]


def _choice(advised: Recommendation) -> str:
    pins = wording.pins_text(advised.policy, advised.keep_float32, advised.keep_bfloat16)
    return " ".join([wording.with_pins(advised.policy, pins), *advised.overrides])


def _headline(summary: Summary) -> str:
    """A policy is named once for each set of pins that it had."""
    if summary.missing:
        return "cut short"
    verdicts: dict[str, str] = {}
    for one in summary.comparisons:
        name = wording.with_pins(wording.marked(one.policy, one.emulated), pins_of(one))
        verdicts[name] = worst([one.verdict, verdicts.get(name, "pass")])
    if len(set(verdicts.values())) == 1:
        return ", ".join(verdicts)
    parts = []
    for verdict, phrase in PHRASES.items():
        names = [name for name in verdicts if verdicts[name] == verdict]
        if names:
            parts.append(f"{', '.join(names)} {phrase}")
    return "; ".join(parts)


def _next_step(summary: Summary) -> str:
    if summary.missing:
        return "A sweep was cut short, so there is no verdict yet. Finish it: rerun its command with resume=true."
    if summary.task == "train" and summary.verdict != "error":
        return "Every training stayed finite." if summary.verdict == "pass" else "Audit a configuration that failed."
    reports = [outcome.report for one in summary.comparisons for outcome in one.outcomes]
    verb = "serve" if summary.task == "scan" else "train"
    if summary.verdict == "fail" and any(report.repair and report.repair.verified for report in reports):
        return f"Do not {verb} in a policy that failed, unless you apply its repair."
    if summary.task == "scan" and summary.verdict == "pass":
        return "Every scan passed. Audit a policy before you train in it."
    return {
        "error": "Some jobs could not run, which says nothing about the precision. Put them right and run them again.",
        "fail": f"Do not {verb} in a policy that failed. Rerun one failing seed with repair=true to search for a fix.",
        "inconclusive": "No audit failed, but these seeds are too few to tell. Run more, then task=compare pools them.",
        "pass": f"Every audit passed, and no policy's loss is more than {summary.margin * 100:g}% above float32's.",
    }[summary.verdict]


def _method(summary: Summary) -> str:
    if summary.task == "train":
        return "A training passes if it stays finite and predicts soundly. Only an audit also trains in float32."
    if summary.task == "scan":
        return "A scan compares predictions at the given weights. Training was not examined."
    is_timed = any(comparison.step_time_ratio for comparison in summary.comparisons)
    return (
        "The loss ratio is the policy's final loss over float32's, paired by seed. "
        f"A policy passes when its whole interval lies under {1 + summary.margin:g}. "
        "Validation is the change from float32's accuracy or loss."
        + (" A step time over 1x is slower than float32's." if is_timed else "")
    )


def _problems(summary: Summary, comparisons: Sequence[Comparison]) -> list[Block]:
    blocks: list[Block] = []
    if summary.missing:
        blocks.append(problem_card("Missing jobs", "error", "\n".join(summary.missing)))
    for comparison in comparisons:
        if comparison.verdict != "pass":
            reports = [outcome.report for outcome in comparison.outcomes]
            culprit = next((report.culprits[0] for report in reports if report.culprits), None)
            blocks.append(problem_card(comparison.name, comparison.verdict, explanation(comparison), culprit))
            title = f"Repair for {comparison.name}"
            blocks += [repair_card(report, report.repair, title) for report in reports if report.repair][:1]
    return blocks


def _comparisons(summary: Summary) -> Table:
    """A column that no comparison fills is left out."""
    cells = [_cells(comparison) for comparison in summary.comparisons]
    columns = [column for column in cells[0] if any(row[column] for row in cells)]
    rows = [
        Row([badge(comparison.verdict), *(row[column] for column in columns)])
        for comparison, row in zip(summary.comparisons, cells, strict=True)
    ]
    return Table([Column(), *columns], rows)


def _cells(comparison: Comparison) -> dict[Column, str]:
    memory = (comparison.peak_memory_bytes or {}).get("candidate")
    return {
        Column("policy", "name"): comparison.name,
        Column("pins", "name"): pins_of(comparison),
        Column("seeds", "number"): str(len(comparison.seeds)),
        Column("loss ratio", "number"): _ratio(comparison.loss_ratio),
        Column("90% interval", "number"): " to ".join(map(_ratio, comparison.interval or ())),
        Column("validation", "number"): _validation(comparison.validation_change),
        Column("step time", "number"): f"{comparison.step_time_ratio:.2f}x" if comparison.step_time_ratio else "",
        Column("weights", "number"): wording.metric_text("weight_bytes", _weight_bytes(comparison)),
        Column("peak memory", "number"): wording.metric_text("peak_memory_bytes", memory),
    }


def _weight_bytes(comparison: Comparison) -> float | None:
    return comparison.outcomes[0].report.metrics.get("candidate", {}).get("weight_bytes")


def _ratio(value: float | None) -> str:
    return f"{value:.3f}" if value is not None and value < 100 else wording.number(value)


def _validation(change: dict[str, float]) -> str:
    if math.isfinite(change.get("val_accuracy", math.nan)):
        return f"{change['val_accuracy'] * 100:+.2f} points"
    if math.isfinite(change.get("val_loss", math.nan)):
        return f"{change['val_loss']:+.2g} loss"
    return ""


def _ranking(summary: Summary) -> list[Block]:
    ranking = summary.ranking
    if ranking is None:
        return []
    # Between policies the table above has the answer, and the order of near ties would mislead.
    has_one_variant = len({one.overrides for one in summary.comparisons}) == 1
    if summary.task != "train" and has_one_variant and ranking.metric in USUAL_METRICS:
        return []
    blocks: list[Block] = [Heading("Ranking", 2), _places(ranking)]
    best, *others = ranking.places
    if best.model:
        blocks.append(Paragraph(f"Best model: {wording.nearby(best.model)}", wraps=False))
    for second in others[:1]:
        if best.seeds == 1 or second.seeds == 1:
            blocks.append(Paragraph("One seed cannot tell a lead from luck. Add seed=0,1,2."))
        elif max(best.lowest, second.lowest) <= min(best.highest, second.highest):
            blocks.append(Paragraph("The ranges of the first two overlap, so other seeds may swap them."))
    return blocks


def _places(ranking: Ranking) -> Table:
    show = partial(wording.metric_text, ranking.metric)
    columns = [Column("rank"), Column("configuration", "name"), Column(ranking.metric, "number")]
    if any(place.seeds > 1 for place in ranking.places):
        columns += [Column("standard deviation", "number"), Column("range", "number")]
    rows = []
    for rank, one in enumerate(ranking.places, 1):
        cells = [str(rank), one.name, show(one.mean), show(one.spread), f"{show(one.lowest)} to {show(one.highest)}"]
        rows.append(Row(cells[: len(columns)]))
    return Table(columns, rows)


def _draw(summary: Summary) -> list[Block]:
    from mpexp.reports.summaries.drawings import summary_drawings

    return summary_drawings(summary)
