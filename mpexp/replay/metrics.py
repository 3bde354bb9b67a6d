"""Compares the metrics of `evaluate`, with the same weights on both sides."""

import math
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from mpexp import backend
from mpexp.errors import tolerated
from mpexp.evidence import Gap, Mechanism, MetricGap, Run, State
from mpexp.keras_support import internals
from mpexp.keras_support.logs import loss_names
from mpexp.keras_support.tensors import as_tensors, is_float, to_array
from mpexp.numerics.closeness import relative_error, widen
from mpexp.numerics.formats import Format
from mpexp.replay.crashes import line_of
from mpexp.replay.mechanisms import mechanism_outside_layers
from mpexp.replay.shaking import SHAKE, Shaker
from mpexp.settings import Execution
from mpexp.training.batches import Batch
from mpexp.training.paired import PairedTrainer
from mpexp.training.runner import Runner

CLOSER_LOOK = 0.01
"""Of float32's value. A smaller error is given no floor."""
SHAKES = 16
MOST_BATCHES = 16
"""On which a metric's own error is told from that of the outputs."""


def compare_metrics(
    trainer: PairedTrainer, candidate: Runner, baseline: Run, state: State, mode: Execution, format_: Format
) -> tuple[MetricGap, ...]:
    reference, batches = trainer.reference, trainer.batches
    exact, own = (trainer.logs(side, state, mode) for side in (reference, candidate))
    gaps = {name: Gap(_error(exact, own, name)) for name in exact if name in own and name not in loss_names(exact)}

    # A threshold inside a metric tips under any rounding, so see how far a jitter moves float32's.
    shaker = Shaker(reference, baseline, state, format_)
    for index in range(SHAKES):
        if not any(gap.error < math.inf and gap.exceeds(CLOSER_LOOK, 2) for gap in gaps.values()):
            break
        shaker.shake_weights(SHAKE, index)
        moved = _quick_logs(reference, [shaker.shaken(batch, SHAKE, index) for batch in batches], mode)
        gaps = {name: Gap(gap.error, max(gap.floor, _error(exact, moved, name))) for name, gap in gaps.items()}

    reference.load(state)
    found = [MetricGap(name, float(np.mean(exact[name])), float(np.mean(own[name])), gap) for name, gap in gaps.items()]
    return tuple(
        _traced(one, reference, candidate, batches[:MOST_BATCHES], format_) if one.gap.exceeds(CLOSER_LOOK, 2) else one
        for one in found
    )


def _quick_logs(reference: Runner, batches: list[Batch], mode: Execution) -> dict[str, Any]:
    """No fusion matters to float32, and XLA's convolutions on a CPU take many times as long as a graph's."""
    if mode == Execution.XLA and Execution.GRAPH in backend.active().executions:
        with tolerated():  # A device may lack a kernel outside XLA.
            return reference.logs(batches, Execution.GRAPH)
    return reference.logs(batches, mode)


def _error(exact: dict[str, Any], own: dict[str, Any], name: str) -> float:
    return relative_error(widen(exact[name]), widen(own[name]))


def _traced(found: MetricGap, reference: Runner, candidate: Runner, batches: list[Batch], format_: Format) -> MetricGap:
    """Whether the outputs or the metric's own arithmetic are to blame, and where in that."""
    metrics = [metric for metric in internals.metrics_of(candidate.model) if found.name.endswith(metric.name)]
    source = line_of(internals.metric_function(metrics[0]) if metrics else type(candidate.model).test_step)
    mechanism = Mechanism("overflow" if found.gap.error == math.inf else "lost resolution", "", source)
    with tolerated():  # A `test_step` of the user's may feed its metrics in a way of its own.
        tensors = list(map(as_tensors, batches))
        exact, own = (_outputs(side, batches) for side in (reference, candidate))
        widened = tree.map_structure(lambda t: ops.cast(t, "float32") if is_float(t) else t, own)
        moved = _error(_scores(reference, tensors, exact), _scores(reference, tensors, widened), found.name)
        if moved >= found.gap.error / 2:
            return replace(found, inherited=True)
        mechanism = mechanism_outside_layers(lambda: _scores(candidate, tensors, own), format_) or mechanism
    return replace(found, mechanism=mechanism)


def _outputs(runner: Runner, batches: list[Batch]) -> list[Any]:
    with runner.arithmetic():
        return [runner.model(as_tensors(batch[0]), training=False) for batch in batches]


def _scores(runner: Runner, batches: list[Batch], outputs: list[Any]) -> dict[str, Any]:
    model = runner.model
    with runner.arithmetic(), keras.StatelessScope():
        model.reset_metrics()
        for batch, predicted in zip(batches, outputs, strict=True):
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
            scores = model.compute_metrics(x, y, predicted, sample_weight)
    return {name: to_array(score) for name, score in scores.items()}
