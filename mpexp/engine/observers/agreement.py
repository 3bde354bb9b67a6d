"""Compares `predict` in a coarse format, where every output moves and only what that changes counts."""

import math
from dataclasses import replace

import numpy as np

from mpexp.engine.bench import Bench
from mpexp.engine.decisions import Decisions, are_distributions
from mpexp.engine.limits import GROSS, ROUNDING
from mpexp.engine.observers.outputs import ComparedOutput, OutputComparer, paired_outputs
from mpexp.engine.rows import RowErrors, as_rows
from mpexp.engine.subject import Batch
from mpexp.evidence import State
from mpexp.formats.closeness import SAME, relative_error
from mpexp.observations import PREDICT, Observation, Quantity, Snapshot
from mpexp.settings import Execution


def compare_agreement(
    bench: Bench, snapshot: Snapshot, state: State, batches: list[int], mode: Execution
) -> list[ComparedOutput]:
    if _is_sampled(bench, state, bench.subject.batches[batches[0]], mode):
        return OutputComparer(bench, snapshot, state, batches, mode).compare()
    bench.reference.load(state)
    bench.candidate.load(state)
    outputs: dict[str, Decisions | RowErrors] = {}
    for index, name, exact, found in paired_outputs(bench, batches, mode):
        if name not in outputs:
            outputs[name] = _figures_for(exact, bench)
        figures = outputs[name]
        if isinstance(figures, Decisions):
            figures.add(index, exact, found, _counted(bench.subject.batches[index], exact.shape[:-1]))
        else:
            figures.add(index, as_rows(exact), as_rows(found))
    blank = Observation(PREDICT, snapshot, Quantity.DISAGREEMENT, 0.0, doubt=bench.inference_doubt)
    compared = []
    for name, figures in outputs.items():
        named = replace(blank, place=replace(PREDICT, part=name))
        compared.append(_of_classes(figures, named) if isinstance(figures, Decisions) else _of_values(figures, named))
    return compared


def _is_sampled(bench: Bench, state: State, batch: Batch, mode: Execution) -> bool:
    """Such outputs agree only in distribution."""
    reference = bench.reference
    reference.load(state)
    carried = reference.carried()
    first = reference.predict(batch, mode)
    reference.carry(carried)
    second = reference.predict(batch, mode)
    pairs = ((first[name], second[name]) for name in first if first[name].size)
    return any(a.shape != b.shape or relative_error(as_rows(a), as_rows(b)) > SAME for a, b in pairs)


def _figures_for(exact: np.ndarray, bench: Bench) -> Decisions | RowErrors:
    if are_distributions(exact):
        return Decisions(are_logits=False)
    may_be_logits = exact.dtype.kind == "f" and exact.ndim > 1 and exact.shape[-1] > 1
    outline = bench.subject.outline
    if may_be_logits and outline.gives_class_logits and not outline.own_predict_step:
        return Decisions(are_logits=True)
    return RowErrors(bench.evidence.format)


def _counted(batch: Batch, shape: tuple[int, ...]) -> np.ndarray:
    """A decision whose sample weight is zero is padding."""
    weights = batch[2] if len(batch) > 2 else None
    return weights != 0 if isinstance(weights, np.ndarray) and weights.shape == shape else np.ones(shape, bool)


def _of_classes(decisions: Decisions, blank: Observation) -> ComparedOutput:
    detail = (
        f"picks another class than float32 in {decisions.disagreement:.1%} of {decisions.count:,} decisions, "
        f"apart from {decisions.ties:,} near a tie"
    )
    disagreement = replace(blank, error=decisions.disagreement, detail=detail)
    divergence = replace(blank, quantity=Quantity.DIVERGENCE, error=decisions.divergence)
    worst_batch = max(decisions.divergences, key=decisions.divergences.__getitem__)
    return ComparedOutput(disagreement, decisions.rows, worst_batch, False, further=(divergence,))


def _of_values(output: RowErrors, blank: Observation) -> ComparedOutput:
    shares = output.shares()
    every_row = np.concatenate(list(shares.values()))
    error = math.inf if every_row.max() == math.inf else output.median / output.spread
    ruined = float(np.mean(every_row > GROSS))
    detail = f"is off by more than {GROSS:.0%} of its spread in {ruined:.1%} of {output.rows:,} rows"
    return ComparedOutput(
        replace(blank, quantity=Quantity.PREDICTION, error=error),
        output.rows,
        max(shares, key=lambda batch: shares[batch].max()),
        output.size_error > ROUNDING,
        further=(replace(blank, error=ruined, detail=detail),),
    )
