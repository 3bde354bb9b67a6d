"""A sweep's page ends with charts that have all its comparisons on the same axes."""

import math
from collections.abc import Sequence

from mpexp.reports.audit.drawings import curve_panels, panel, tables, worst_stages
from mpexp.reports.charts import canvas, layers
from mpexp.reports.charts.training import Series
from mpexp.reports.colours import PALETTE, policy_colour
from mpexp.reports.document import Block, Fold, Panels, Paragraph
from mpexp.reports.summaries import charts
from mpexp.sweeps.comparison import Comparison
from mpexp.sweeps.outcome import SEVERITY
from mpexp.sweeps.summary import Summary

MOST_DRAWN = len(PALETTE)
"""Up to this many comparisons get a curve, the worst first."""


def summary_drawings(summary: Summary) -> list[Block]:
    # In an audit, float32 is drawn as the others' baseline.
    wanted = [one for one in summary.comparisons if one.policy != "float32" or summary.task == "train"]
    wanted = wanted or list(summary.comparisons)
    worst = sorted(wanted, key=lambda one: -SEVERITY.index(one.verdict))[:MOST_DRAWN]
    drawn = [one for one in wanted if one in worst]
    series = _series(drawn)
    with canvas.styled():
        panels = [*_outcomes(summary), *curve_panels([*_baselines(drawn), *series]), *_errors(series)]
    blocks: list[Block] = [Panels(panels)]
    if len(wanted) > len(drawn):
        note = (
            f"{len(wanted) - len(drawn)} more comparisons, none with a worse verdict, are in the table but not drawn."
        )
        blocks.append(Paragraph(note, quiet=True))
    for one in series:
        details = tables(one.seeds)
        blocks += [Fold(f"The layers under {one.label}", details)] if details else []
    return blocks


def _series(comparisons: Sequence[Comparison]) -> list[Series]:
    """Colours follow the policy, unless that would give two curves the same."""
    colours = [policy_colour(one.policy) for one in comparisons]
    if len(set(colours)) < len(colours):
        colours = list(PALETTE)
    is_one_policy = len({one.policy for one in comparisons}) == 1 < len(comparisons)
    series = []
    for one, colour in zip(comparisons, colours, strict=False):
        label = " ".join(one.overrides) if is_one_policy else one.name
        series.append(Series(label or one.policy, colour, [outcome.traces for outcome in one.outcomes]))
    return series


def _baselines(comparisons: Sequence[Comparison]) -> list[Series]:
    """Comparisons that differ only in their policy have the same float32 trainings."""
    shared = {}
    for one in sorted(comparisons, key=lambda one: len(one.seeds)):
        if one.outcomes[0].task != "train" and one.policy != "float32":
            shared[tuple(override for override in one.overrides if not override.startswith("policy."))] = one
    colour = policy_colour("float32")
    return [Series("float32", colour, [each.traces for each in one.outcomes], "baseline") for one in shared.values()]


def _outcomes(summary: Summary) -> list[list[Block]]:
    panels = []
    ratios = charts.ratio_chart(summary.comparisons, summary.margin)
    if ratios:
        caption = ["A policy passes when its whole interval lies left of the margin."]
        panels.append(panel("Final loss against float32", caption, [ratios]))
    ranking, variants = summary.ranking, {one.overrides for one in summary.comparisons}
    if ranking and len(ranking.places) > 1 and (len(variants) > 1 or not ratios):
        caption = ["A dot is the mean of the seeds, and a bar their whole range."]
        panels.append(panel(ranking.metric, caption, [charts.ranking_chart(ranking, summary.comparisons)]))
    return panels


def _errors(series: Sequence[Series]) -> list[list[Block]]:
    stages = [(one.label, one.colour, worst_stages(one.seeds)) for one in series]
    errors = [(label, colour, {stage.where: stage.output_error for stage in own}) for label, colour, own in stages]
    errors = [one for one in errors if one[2]]
    if not errors:
        return []
    caption = [
        "Each layer is run alone on what the float32 model saw, on its worst seed.",
        "Plain rounding costs about one roundoff. Under float8 that is bfloat16's, and otherwise the policy's own.",
    ]
    if any(not math.isfinite(error) for _, _, own in errors for error in own.values()):
        caption.append("A cross marks an output that is not finite.")
    return [panel("Error by layer", caption, [layers.compared_errors_chart(errors)])]
