"""Chooses the weights and batches at which to replay."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mpexp import keras_internals
from mpexp.diagnosis.capture import Pass
from mpexp.evidence import Run, State
from mpexp.progress import Silent
from mpexp.training.batches import Batch
from mpexp.training.bench import Bench
from mpexp.training.trainee import Trainee

MOST_SCANNED = 16
"""Batches run outside XLA at the trained weights, to find a non-finite loss that a fusion hides."""


@dataclass(frozen=True)
class Moment:
    name: str
    state: State
    batch: Batch
    loss_scale: float
    training: bool = True
    decisive: bool = True


def choose_moments(bench: Bench, candidate: Trainee, baseline: Run, run: Run) -> tuple[list[Moment], str | None]:
    """The first weights, the step that went wrong and the trained weights; and any weight that an update broke."""
    schedule, broken = bench.schedule, None
    moments = [Moment("at the first weights", baseline.initial_state, schedule[0], _scale(run, run.first_applied or 0))]
    if (step := _troubled_step(run)) is not None:
        state = _state_before(step, bench, candidate, run)
        broken = _non_finite(state, run.weight_names)
        if not broken:
            mended = {
                name: value if np.isfinite(value).all() else run.initial_state[name] for name, value in state.items()
            }
            moments.append(Moment(f"at step {step}", mended, schedule[step], _scale(run, step)))
    usable = run.first_applied is not None and not _non_finite(run.final_state, tuple(run.final_state))
    trained = Moment(
        "at trained weights", run.final_state if usable else baseline.final_state, schedule[0], _scale(run, -1)
    )
    if keras_internals.has_loss(candidate.model):
        trained = replace(trained, batch=[*schedule.batches, *bench.validation][run.worst_batch])
        moments.append(replace(trained, batch=_non_finite_batch(bench, candidate, trained) or trained.batch))
        moments.append(replace(trained, name="in inference mode", training=False, decisive=baseline.inference_settled))
    else:
        moments.append(trained)
    return moments, broken


def moments_between(bench: Bench, candidate: Trainee, run: Run) -> list[Moment]:
    """For a harm that the usual moments do not explain: the steps whose loss rose most, and three evenly spaced."""
    steps, epoch = len(run.losses), run.steps_per_epoch
    rises = np.argsort(run.losses[:-epoch] - run.losses[epoch:])[:2] + epoch
    chosen = sorted({*rises.tolist(), steps // 4, steps // 2, 3 * steps // 4} - {0})
    return [
        Moment(f"at step {step}", _state_before(step, bench, candidate, run), bench.schedule[step], _scale(run, step))
        for step in chosen
    ]


def _state_before(step: int, bench: Bench, candidate: Trainee, run: Run) -> State:
    """Training is deterministic, so stopping short gives the weights that the step saw."""
    schedule, scale = bench.schedule.first(step), float(run.loss_scales[0])
    return candidate.train(schedule, run.initial_state, run.execution, Silent(), scale).final_state


def _scale(run: Run, step: int) -> float:
    """A collapsed scale is the result of a fault. Replaying at it would show underflow everywhere."""
    scale = float(run.loss_scales[step])
    return max(scale, 1.0) if run.dynamic_scale else scale


def _troubled_step(run: Run) -> int | None:
    """The first non-finite step, else the last skip that was more than the scale finding its level."""
    broke = ~np.isfinite(run.losses) | (~np.isfinite(run.gradient_norms).all(axis=1) & ~run.skipped)
    if broke.any():
        return int(broke.argmax()) or None
    skips = np.flatnonzero(run.skipped)
    late = [int(step) for step in skips if step > (run.first_applied or 0)]
    epoch, steps = run.steps_per_epoch, len(run.losses)
    return max((step for step in late if step - epoch in skips or step + epoch >= steps), default=None)


def _non_finite(state: State, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if not np.isfinite(state[name]).all()), None)


def _non_finite_batch(bench: Bench, candidate: Trainee, moment: Moment) -> Batch | None:
    batches = bench.schedule.batches
    candidate.load(moment.state)
    sample = batches[:: math.ceil(len(batches) / MOST_SCANNED)]
    return next((batch for batch in sample if not math.isfinite(Pass(candidate, batch, True).loss)), None)
