"""Runs the replays at each chosen moment, and keeps the worst of each stage."""

from dataclasses import replace

import numpy as np

from mpexp.diagnosis.capture import Pass
from mpexp.diagnosis.moments import Moment
from mpexp.diagnosis.replay import replay_all
from mpexp.diagnosis.twins import Probe
from mpexp.evidence import Replay, Run
from mpexp.formats import Format
from mpexp.training.batches import Batch
from mpexp.training.bench import Bench
from mpexp.training.trainee import Trainee


def replay_moments(
    bench: Bench, candidate: Trainee, moments: list[Moment], format_: Format, baseline: Run
) -> tuple[list[Replay], list[str]]:
    measurements, notes = [], []
    previous: tuple[Batch, float] | None = None
    for moment in moments:
        bench.reference.load(moment.state)
        reference = Pass(bench.reference, moment.batch, moment.training)
        if not moment.training and previous and previous[0] is moment.batch and previous[1] == reference.loss:
            continue  # The model does the same in both modes.
        previous = moment.batch, reference.loss
        candidate.load(moment.state)
        passes = reference, Pass(candidate, moment.batch, moment.training)
        loss_size = float(np.nanmax(np.abs([baseline.losses[0], reference.loss])))
        found, skipped = replay_all(Probe(moment.name, *passes, format_, moment.loss_scale, loss_size, moment.decisive))
        measurements += found
        notes += skipped
    return measurements, notes


def worst_replays(measurements: tuple[Replay, ...]) -> tuple[Replay, ...]:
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
