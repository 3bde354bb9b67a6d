"""Observes `predict` on every row, with the same weights on both sides, and replays the worst rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mpexp.engine.bench import Bench, Record, Scene, candidate_runs, in_first_that_runs
from mpexp.engine.judge import FLOOR_FACTOR
from mpexp.engine.limits import GROSS, ROUNDING, StageLimits
from mpexp.engine.observers.agreement import compare_agreement
from mpexp.engine.observers.outputs import ComparedOutput, OutputComparer
from mpexp.engine.observers.scenes import last_scale, replay
from mpexp.engine.observers.shaking import inference_state, why_no_inference
from mpexp.errors import raise_if_out_of_memory, summarise
from mpexp.evidence import State
from mpexp.observations import PREDICT, Doubt, Observation, Quantity, Snapshot, Unexamined
from mpexp.settings import Execution

SAMPLED = "They are compared in distribution, not row by row."
UNSETTLED = "Float32's own has not settled, so errors there only warn."


def observe_predictions(bench: Bench) -> Iterator[Record]:
    reason = why_no_inference(bench)
    if not bench.subject.outline.can_predict:
        reason = "The model has neither a call nor a predict_step."
    if reason:
        yield Unexamined(PREDICT.path, reason)
        return
    snapshot, state = inference_state(bench)
    outputs = _compare(bench, snapshot, state)
    bench.evidence = replace(bench.evidence, rows=max((output.rows for output in outputs), default=0))
    if bench.evidence.is_scan:
        batches = sorted({output.worst_batch for output in outputs} or {0})
        yield from replay(
            bench, [Scene(replace(snapshot, batch=at), state, bench.subject.batches[at]) for at in batches]
        )
    if not bench.fault_is_plain:
        yield from replay(bench, _scenes_of_rows(bench, outputs, state))
    for output in outputs:
        yield from (output.typical, *output.further)
        yield from _lost_columns(bench, output)
        if output.row:
            is_sensitive = output.row_is_steep and not output.row.origin and _only_rounds(bench, output.row.snapshot)
            yield replace(output.row, doubt=output.row.doubt or Doubt.SENSITIVE_ROW) if is_sensitive else output.row
        if output.typical.quantity == Quantity.DISTRIBUTION:
            yield Unexamined(f"{PREDICT.path}/samples", SAMPLED)
    if outputs and bench.inference_doubt:
        yield Unexamined("inference", UNSETTLED)


def observe_agreement(bench: Bench) -> Iterator[Record]:
    """Compares `predict` and replays nothing, which is all that a point on the curve of a trade needs."""
    if not why_no_inference(bench) and bench.subject.outline.can_predict:
        outputs = _compare(bench, *inference_state(bench))
        bench.evidence = replace(bench.evidence, rows=max((output.rows for output in outputs), default=0))
        for output in outputs:
            yield from (output.typical, *output.further)


def _compare(bench: Bench, snapshot: Snapshot, state: State) -> list[ComparedOutput]:
    """The data of a model's own `train_step` need not suit its `predict`, which then gets only the other batches."""
    count, everything = bench.baseline.steps_per_epoch, range(len(bench.subject.batches))

    def compare(batches: list[int], mode: Execution) -> list[ComparedOutput]:
        if bench.evidence.is_coarse:
            return compare_agreement(bench, snapshot, state, batches, mode)
        return OutputComparer(bench, snapshot, state, batches, mode).compare()

    groups = [group for group in (everything[:count], everything[count:]) if group]
    try:
        return in_first_that_runs(bench.unfused_first(), partial(compare, list(everything)))
    except Exception as error:
        raise_if_out_of_memory(error)
        failure = summarise(error)
    usable = [index for group in groups if _runs_in_float32(bench, group, is_all=len(groups) == 1) for index in group]
    if not usable:
        return []
    _require_candidate_predicts(bench, usable)
    if len(usable) < len(everything):
        with bench.examining(f"{PREDICT.path}/outputs", "They could not be compared."):
            return in_first_that_runs(bench.unfused_first(), partial(compare, usable))
    bench.record([Unexamined(PREDICT.path, f"Its outputs could not be compared. {failure}")])
    return []


def _runs_in_float32(bench: Bench, group: range, is_all: bool) -> bool:
    rows = "this" if is_all else "the validation" if group.start else "the training"
    bench.reference.load(bench.baseline.initial_state)
    with bench.examining(PREDICT.path, f"It does not run on {rows} data even in float32."):
        for index in group:
            bench.reference.predict(bench.subject.batches[index], bench.baseline.execution)
        return True
    return False


def _require_candidate_predicts(bench: Bench, usable: list[int]) -> None:
    with candidate_runs("in predict"):
        # An eager traceback holds the layer and the line.
        for mode, chosen in (Execution.EAGER, usable[:1]), (bench.baseline.execution, usable):
            bench.candidate.load(bench.baseline.initial_state)
            for index in chosen:
                bench.candidate.predict(bench.subject.batches[index], mode)


def _scenes_of_rows(bench: Bench, outputs: list[ComparedOutput], state: State) -> list[Scene]:
    """Until inference has settled, only a replay in training mode can decide."""
    if not bench.subject.outline.has_loss:
        return []
    snapshots = {output.row.snapshot for output in outputs if output.row and output.row_stands_out}
    training = not bench.baseline.inference_settled
    return [
        Scene(
            replace(snapshot, training=training), state, bench.subject.batches[snapshot.batch or 0], last_scale(bench)
        )
        for snapshot in sorted(snapshots, key=lambda snapshot: (snapshot.batch, snapshot.row))
    ]


def _lost_columns(bench: Bench, output: ComparedOutput) -> Iterator[Observation]:
    """A column that the cast wipes out is harm as soon as it shows, since the model has yet to learn to use it."""
    typical = output.typical
    shows = output.is_beyond_rounding and typical.error > FLOOR_FACTOR * (typical.floor or 0.0)
    lost = [one for one in bench.evidence.observed(Quantity.COLUMN) if GROSS < one.error < math.inf]
    if shows and lost:
        yield replace(lost[0], doubt=bench.inference_doubt, detail=f"{lost[0].detail} That shows in the predictions.")


def _only_rounds(bench: Bench, row: Snapshot) -> bool:
    """Tells whether every stage was replayed in that row, and within rounding. A deep network has a sensitive row."""
    evidence = bench.evidence
    if any(one.where in evidence.paths for one in evidence.unexamined):
        return False
    judged = StageLimits().judge(evidence)
    in_the_row = [
        one for one in judged if (one.observation.snapshot.batch, one.observation.snapshot.row) == (row.batch, row.row)
    ]
    outputs = (Quantity.OUTPUT, Quantity.WEIGHTED_OUTPUT, Quantity.COLUMN)
    limit = ROUNDING * evidence.format.roundoff
    return bool(in_the_row) and not any(
        one.observation.error > limit if one.observation.quantity in outputs else one.status != "pass"
        for one in in_the_row
    )
