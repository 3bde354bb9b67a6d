"""Chooses the weights and batches at which to replay, and replays them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpexp.evidence import Evidence, Replay, Run, State
from mpexp.replay.capture import Capture
from mpexp.replay.pair import Probe
from mpexp.replay.replaying import replay_all
from mpexp.replay.scales import with_scales
from mpexp.settings import Execution
from mpexp.training.batches import Batch
from mpexp.training.paired import PairedTrainer
from mpexp.training.runner import Runner

MOST_SCANNED = 16
"""Batches run outside XLA at the trained weights, to find a non-finite loss that a fusion hides."""


@dataclass(frozen=True)
class Snapshot:
    """Weights, and a batch to replay at them."""

    name: str
    state: State
    batch: Batch
    loss_scale: float
    training: bool = True
    decisive: bool = True
    row: int | None = None


def choose_snapshots(
    trainer: PairedTrainer, candidate: Runner, baseline: Run, run: Run
) -> tuple[list[Snapshot], str | None]:
    """The first weights, the step that went wrong and the trained weights; and any weight that an update broke."""
    schedule, first_scale, broken = trainer.schedule, _scale(run, run.first_applied or 0), None
    snapshots = [Snapshot(trainer.start_name, baseline.initial_state, schedule[0], first_scale)]
    if (step := _troubled_step(run)) is not None:
        troubled = _at_step(step, trainer, candidate, run)
        if not (broken := _non_finite(troubled.state, run.weight_names)):
            start = candidate.first_scales | run.initial_state
            lost = {name: start[name] for name, v in troubled.state.items() if not np.isfinite(v).all()}
            snapshots.append(replace(troubled, state=troubled.state | lost))
    trained = Snapshot("at trained weights", trained_state(baseline, run), schedule[0], _scale(run, -1))
    if not candidate.has_loss:
        return [*snapshots, trained], broken
    trained = replace(trained, batch=trainer.batches[run.worst_batch])
    inference = replace(trained, name="in inference mode", training=False, decisive=baseline.inference_settled)
    trained = replace(trained, batch=_non_finite_batch(trainer, candidate, trained) or trained.batch)
    return [*snapshots, trained, inference], broken


def trained_state(baseline: Run, run: Run | None) -> State:
    """The candidate's last weights, unless it never took a step or broke them."""
    if run is None or run.first_applied is None or _non_finite(run.final_state, tuple(run.final_state)):
        return baseline.final_state
    return run.final_state


def predicting_state(trainer: PairedTrainer, candidate: Runner, evidence: Evidence) -> State:
    """The last weights, with the scales that a float8 layer would have learnt from the training data."""
    state = trained_state(evidence.baseline, evidence.candidate)
    return with_scales(state, trainer.reference, candidate, trainer.schedule.batches, False)


def snapshots_of_rows(trainer: PairedTrainer, evidence: Evidence, state: State) -> list[Snapshot]:
    """The rows that `predict` gets most wrong. Until inference has settled, only training mode can decide."""
    baseline, run = evidence.baseline, evidence.candidate
    rows = {found.worst_row for found in evidence.predictions if found.worst_row and trainer.reference.has_loss}
    scale, settled = _scale(run, -1) if run else 1.0, baseline.inference_settled
    return [
        Snapshot(f"in row {row} of batch {batch}", state, trainer.batches[batch], scale, not settled, True, row)
        for batch, row in sorted(rows)
    ]


def snapshots_of_scan(trainer: PairedTrainer, evidence: Evidence, state: State) -> list[Snapshot]:
    """The batch in which each output of `predict` is worst, and then the worst rows."""
    worst = {found.worst_batch for found in evidence.predictions}
    batches = [Snapshot(f"in batch {at}", state, trainer.batches[at], 1.0, False) for at in sorted(worst or {0})]
    return batches + snapshots_of_rows(trainer, evidence, state)


def snapshots_between(trainer: PairedTrainer, candidate: Runner, run: Run) -> list[Snapshot]:
    """For a harm that the usual snapshots do not explain: the steps whose loss rose most, and three evenly spaced."""
    steps, epoch = len(run.losses), run.steps_per_epoch
    rises = np.argsort(run.losses[:-epoch] - run.losses[epoch:])[:2] + epoch
    chosen = sorted({*rises.tolist(), steps // 4, steps // 2, 3 * steps // 4} - {0})
    return [_at_step(step, trainer, candidate, run) for step in chosen]


def _at_step(step: int, trainer: PairedTrainer, candidate: Runner, run: Run) -> Snapshot:
    schedule = trainer.schedule
    step, state = candidate.state_at(run, step, schedule, trainer.epochs(candidate, run.execution))
    return Snapshot(f"at step {step}", state, schedule[step], _scale(run, step))


def _scale(run: Run, step: int) -> float:
    """A collapsed scale is the result of a fault. Replaying at it would show underflow everywhere."""
    scale = float(run.loss_scales[step])
    return max(scale, 1.0) if run.dynamic_scale else scale


def _troubled_step(run: Run) -> int | None:
    """The first non-finite step, else the last skip that was more than the scale finding its level."""
    if run.first_broken is not None:
        return run.first_broken or None
    skips = np.flatnonzero(run.skipped)
    late = [int(step) for step in skips if step > (run.first_applied or 0)]
    epoch, steps = run.steps_per_epoch, len(run.losses)
    return max((step for step in late if step - epoch in skips or step + epoch >= steps), default=None)


def _non_finite(state: State, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if not np.isfinite(state[name]).all()), None)


def _non_finite_batch(trainer: PairedTrainer, candidate: Runner, snapshot: Snapshot) -> Batch | None:
    batches = trainer.schedule.batches
    candidate.load(snapshot.state)
    sample = batches[:: math.ceil(len(batches) / MOST_SCANNED)]
    return next((batch for batch in sample if not math.isfinite(Capture(candidate, batch, True).loss)), None)


def with_replays(
    evidence: Evidence, trainer: PairedTrainer, candidate: Runner, snapshots: Sequence[Snapshot]
) -> Evidence:
    measurements = evidence.measurements
    previous: tuple[Batch, float] | None = None
    # A GPU gives a kernel that adds up in half precision to whoever trains without XLA.
    as_xla = evidence.baseline.execution == Execution.XLA
    for snapshot in snapshots:
        state = with_scales(snapshot.state, trainer.reference, candidate, [snapshot.batch], snapshot.training)
        trainer.reference.load(state)
        reference = Capture(trainer.reference, snapshot.batch, snapshot.training)
        repeated = previous and previous[0] is snapshot.batch and previous[1] == reference.loss
        if repeated and not snapshot.training and snapshot.row is None:
            continue  # The model does the same in both modes.
        previous = snapshot.batch, reference.loss
        candidate.load(state)
        own = Capture(candidate, snapshot.batch, snapshot.training)
        loss_size = float(np.nanmax(np.abs([*evidence.baseline.losses[:1], reference.loss])))
        probe = Probe(snapshot.name, reference, own, evidence.format, snapshot.loss_scale, loss_size, snapshot.decisive)
        found, unexamined = replay_all(replace(probe, row=snapshot.row, sums_as_xla=as_xla))
        measurements = (*measurements, *found)
        for stage in unexamined:
            evidence = evidence.without(stage.where, stage.reason)
    return replace(evidence, measurements=measurements, replays=_worst_replays(measurements))


def _worst_replays(measurements: tuple[Replay, ...]) -> tuple[Replay, ...]:
    """One for each stage, with the largest of each error. Errors that cannot move the loss count last."""
    groups: dict[tuple[str, str], list[Replay]] = {}
    for replay in measurements:
        groups.setdefault((replay.where, replay.role), []).append(replay)

    def largest(values: list[float | None]) -> float | None:
        return max((value for value in values if value is not None), default=None)

    return tuple(
        replace(
            max(group, key=lambda replay: (replay.decisive, not replay.negligible, replay.output_error)),
            gradient_error=largest([replay.gradient_error for replay in group]),
            state_error=largest([replay.state_error for replay in group]),
            largest=max(replay.largest for replay in group),
        )
        for group in groups.values()
    )
