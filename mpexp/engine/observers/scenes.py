"""Chooses the weights and the batches at which to replay the stages, and replays them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mpexp.engine.bench import Bench, Record, Scene, candidate_runs
from mpexp.engine.observers.inputs import observe_input
from mpexp.engine.observers.stage import StageMeasurer
from mpexp.engine.stages import PairedPass
from mpexp.engine.subject import Batch
from mpexp.evidence import Run
from mpexp.observations import OPTIMIZER, Observation, Quantity, Snapshot, Weights

MOST_SCANNED = 16
"""Up to this many batches run outside XLA at the trained weights, to find a non-finite loss that a fusion hides."""


def observe_stages(bench: Bench) -> Iterator[Record]:
    """Replays the first weights, the step that went wrong, and the trained weights in both modes."""
    run, subject = bench.run, bench.subject
    snapshot = Snapshot(subject.start_name, batch=0)
    first = Scene(snapshot, bench.baseline.initial_state, subject.batch_at(0), _scale(run, run.first_applied or 0))
    if run.first_broken == 0:
        first = replace(first, draws_as=run.execution)
    yield from replay(bench, [first])
    yield from observe_the_end(bench, run)


def observe_the_end(bench: Bench, run: Run) -> Iterator[Record]:
    """Replays the step of this training that went wrong, and the weights that it ended with."""
    step = _troubled_step(run)
    if step is not None:
        yield from _observe_troubled_step(bench, run, step)
    broken = [name for name in bench.spoilt(run.final_state) if name in run.weight_names]
    if broken:
        yield _broken_weight(
            broken[0], Snapshot(Weights.TRAINED), by_the_update=step is None and run.first_broken is None
        )
    weights, state = bench.last_weights(run)
    subject = bench.subject
    if not subject.outline.has_loss:
        yield from replay(bench, [Scene(Snapshot(weights, batch=0), state, subject.batch_at(0), _scale(run, -1))])
        return
    worst = Scene(Snapshot(weights, batch=run.worst_batch), state, subject.batches[run.worst_batch], _scale(run, -1))
    inference = replace(worst, snapshot=replace(worst.snapshot, training=False))
    yield from replay(bench, [_with_non_finite_loss(bench, worst) or worst, inference])


def scenes_between(bench: Bench, run: Run) -> list[Scene]:
    """For a harm that nothing else explains, gives the steps whose loss rose most, and three that are evenly spaced."""
    steps, epoch = len(run.losses), run.steps_per_epoch
    rises = np.argsort(run.losses[:-epoch] - run.losses[epoch:])[:2] + epoch
    chosen = sorted({*rises.tolist(), steps // 4, steps // 2, 3 * steps // 4} - {0})
    return [_at_step(bench, run, step) for step in chosen]


def last_scale(bench: Bench) -> float:
    return _scale(bench.run, -1) if len(bench.run.loss_scales) else 1.0


def replay(bench: Bench, scenes: Sequence[Scene]) -> Iterator[Record]:
    """Measures each stage's own error: the candidate's layer, alone, on what the float32 model saw."""
    previous: tuple[Batch, float] | None = None
    for scene in scenes:
        snapshot = scene.snapshot
        with bench.subject.drawing_as(scene.draws_as):
            paired = _paired_pass(bench, scene)
            if paired is None:
                continue
            is_repeat = previous is not None and previous[0] is scene.batch and previous[1] == paired.reference_loss
            if is_repeat and not snapshot.training and snapshot.row is None:
                continue  # The model does the same in both modes.
            previous = scene.batch, paired.reference_loss
            with candidate_runs("in the forward pass"):
                measurer = StageMeasurer(bench, scene, paired)
            bench.scenes[snapshot] = scene
            stages = list(measurer.observe_all())
        yield from observe_input(measurer, stages)
        yield from stages
        yield from paired.unexamined()


def _paired_pass(bench: Bench, scene: Scene) -> PairedPass | None:
    """Gives None where even float32 does not run, as on a validation batch that the training step does not take."""
    subject, training = bench.subject, scene.snapshot.training
    with bench.examining(f"the layers {scene.snapshot}", "Float32 cannot be replayed there."):
        state = subject.with_scales(bench.candidate, scene.state, [scene.batch], training)
        return subject.paired_pass(bench.candidate, state, scene.batch, training)
    return None


def _observe_troubled_step(bench: Bench, run: Run, step: int) -> Iterator[Record]:
    scene = _at_step(bench, run, step)
    spoilt = bench.spoilt(scene.state)
    broken = [name for name in spoilt if name in run.weight_names]
    if broken:
        yield _broken_weight(broken[0], scene.snapshot, by_the_update=True)
        return
    # A state that an earlier step spoilt has an observation of its own. Here it would hide this step's fault.
    kept = {name: value for name, value in scene.state.items() if name not in spoilt}
    if not set(spoilt) <= run.initial_state.keys():  # A scale means nothing without its history.
        kept = bench.subject.without_scales(kept)
    yield from replay(bench, [replace(scene, state=run.initial_state | kept)])


def _broken_weight(name: str, snapshot: Snapshot, by_the_update: bool) -> Observation:
    """The update itself did it if the loss and the gradients were finite until then."""
    origin = OPTIMIZER.path if by_the_update else None
    return Observation(replace(OPTIMIZER, part=name), snapshot, Quantity.FINITE_WEIGHT, math.inf, origin=origin)


def _at_step(bench: Bench, run: Run, step: int) -> Scene:
    step, state = bench.subject.state_at(bench.candidate, run, step)
    return Scene(
        Snapshot(Weights.AT_A_STEP, step=step), state, bench.subject.batch_at(step), _scale(run, step), run.execution
    )


def _scale(run: Run, step: int) -> float:
    """A collapsed scale is the result of a fault. A replay at it would show underflow everywhere."""
    scale = float(run.loss_scales[step])
    return max(scale, 1.0) if run.dynamic_scale else scale


def _troubled_step(run: Run) -> int | None:
    """Gives the first non-finite step, or else the last skip that was more than the scale finding its level."""
    if run.first_broken is not None:
        return run.first_broken or None
    skips = np.flatnonzero(run.skipped)
    late = [int(step) for step in skips if step > (run.first_applied or 0)]
    epoch, steps = run.steps_per_epoch, len(run.losses)
    return max((step for step in late if step - epoch in skips or step + epoch >= steps), default=None)


def _with_non_finite_loss(bench: Bench, scene: Scene) -> Scene | None:
    count = bench.baseline.steps_per_epoch
    bench.candidate.load(scene.state)
    for index in range(0, count, math.ceil(count / MOST_SCANNED)):
        batch = bench.subject.batches[index]
        with candidate_runs("in the forward pass"):
            loss = bench.subject.eager_loss(bench.candidate, batch, True)
        if not math.isfinite(loss):
            return replace(scene, snapshot=replace(scene.snapshot, batch=index), batch=batch)
    return None
