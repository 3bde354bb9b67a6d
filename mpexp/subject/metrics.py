"""Runs a metric apart from the model, to tell its own error from that of the outputs which it gets."""

from functools import cache
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from mpexp.engine.causes.trace import Trace
from mpexp.engine.subject import Batch, MetricTrace
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import as_tensors, is_float, to_array
from mpexp.subject.crashes import line_of
from mpexp.subject.runner import Runner
from mpexp.subject.tracing import trace_in_layers

MOST_BATCHES = 16


def trace_metric(reference: Runner, candidate: Runner, batches: list[Batch], name: str) -> MetricTrace:
    metrics = [metric for metric in internals.metrics_of(candidate.model) if name.endswith(metric.name)]
    tensors = list(map(as_tensors, batches[:MOST_BATCHES]))

    @cache
    def outputs(runner: Runner) -> list[Any]:
        with runner.arithmetic():
            return [runner.model(as_tensors(batch[0]), training=False) for batch in batches[:MOST_BATCHES]]

    def in_float32() -> tuple[np.ndarray, np.ndarray]:
        widened = tree.map_structure(
            lambda leaf: ops.cast(leaf, "float32") if is_float(leaf) else leaf, outputs(candidate)
        )
        exact, found = (to_array(_scores(reference, tensors, given)[name]) for given in (outputs(reference), widened))
        return exact, found

    def trace(of_candidate: bool) -> Trace:
        runner = candidate if of_candidate else reference
        given = outputs(runner)
        return trace_in_layers(runner, lambda: [ops.convert_to_tensor(_scores(runner, tensors, given)[name])])

    source = line_of(internals.metric_function(metrics[0]) if metrics else type(candidate.model).test_step)
    return MetricTrace(source, in_float32, trace)


def _scores(runner: Runner, batches: list[Batch], outputs: list[Any]) -> dict[str, Any]:
    model = runner.model
    with runner.arithmetic(), keras.StatelessScope():
        model.reset_metrics()
        for batch, predicted in zip(batches, outputs, strict=True):
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
            scores = model.compute_metrics(x, y, predicted, sample_weight)
    return scores
