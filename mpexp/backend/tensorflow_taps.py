"""Measuring inside TensorFlow's training step, also under `tf.distribute`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from mpexp.backend import gradients
from mpexp.backend.probes import CAST, MAGNITUDES, OUTPUT, Probes, Sighting, growing_kind, half_tensors
from mpexp.backend.protocol import Around, Copy, Function, StepGradients
from mpexp.keras_support.internals import optimizer_weights
from mpexp.keras_support.paths import is_trained, trained_paths

FEW_READS = 10
"""This many reads of a variable take about as long as one call of a `tf.function`."""


class VariableTap:
    """Keeps its record in a variable, which an update inside a `tf.cond` can write too."""

    def __init__(self, model: keras.Model, tiny: float | None) -> None:
        self._model, self._tiny = model, tiny
        self.weights: dict[str, keras.Variable] = {}
        self._slots: dict[int, int] = {}
        with model.distribute_strategy.scope():
            self._hold(gradients.blank_record(0, tiny))
            self._watch_new_weights()
        self._skipped = 0
        self.updates: set[tuple[int, ...]] = set()
        self._hooks = ExitStack()
        self._hooks.enter_context(gradients.hooked_optimizers(model, "apply", self._observed))

    def read(self) -> StepGradients:
        return self.read_later()()

    def read_later(self) -> Callable[[], StepGradients]:
        return partial(self._unpack, _read(self._first))

    def _unpack(self, record: Any) -> StepGradients:
        values = record.numpy()
        before, self._skipped = self._skipped, int(values[1])
        return gradients.read_record(values, self._skipped - before, self._tiny)

    def attach(self) -> None:
        """The record is a variable, so it needs no way out of the step."""

    def close(self) -> None:
        self._hooks.close()

    def _hold(self, values: Any) -> None:
        """Each replica writes the same values to a copy of its own."""
        self._record = tf.Variable(values, trainable=False, synchronization=tf.VariableSynchronization.ON_READ)
        self._first = self._model.distribute_strategy.experimental_local_results(self._record)[0]

    def _watch_new_weights(self) -> None:
        """On TensorFlow, `fit` leaves it to the first step to build the model."""
        new = {name: weight for name, weight in trained_paths(self._model).items() if id(weight) not in self._slots}
        if new:
            self.weights |= new
            self._slots = {id(weight): slot for slot, weight in enumerate(self.weights.values())}
            with tf.init_scope():
                self._hold(tf.concat([self._first, gradients.blank_record(len(new), self._tiny)[2:]], axis=0))

    def _observed(self, apply: Function) -> Function:
        optimizer = apply.__self__  # type: ignore[attr-defined]

        @tf.autograph.experimental.do_not_convert
        def observed(grads: Any, trainable_variables: Any = None) -> Any:
            weights = optimizer_weights(optimizer) if trainable_variables is None else trainable_variables
            if any(id(weight) not in self._slots and is_trained(weight) for weight in weights):
                self._watch_new_weights()
            given = gradients.by_slot(grads, weights, self._slots)
            if not given:
                return apply(grads, trainable_variables)
            self.updates.add(tuple(given))
            scale, whole = gradients.loss_scale(optimizer), _of_all_replicas(list(given.values()))
            watched = list(self.weights.values())
            dense = [_dense(gradient, watched[slot]) for slot, gradient in zip(given, whole, strict=True)]
            rows = gradients.measure_gradients(dense, scale, self._tiny)
            result = apply(grads, trainable_variables)
            skipped = gradients.was_skipped(rows, scale, gradients.loss_scale(optimizer))
            record, places = self._record.read_value(), gradients.places_of(list(given), self._tiny)
            values = tf.concat([[scale, record[1] + skipped], tf.reshape(rows, [-1])], axis=0)
            if not np.array_equal(places, range(record.shape[0])):
                values = tf.tensor_scatter_nd_update(record, places[:, None], values)
            self._record.assign(values)
            return result

        return observed


def _read(variable: Any) -> Any:
    """The variable's own methods take several times as long, which shows at every step of a small model."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _replicas() -> Any | None:
    context = tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None


def _of_all_replicas(parts: list[Any]) -> list[Any]:
    """Adds up each part over all replicas.

    Each replica has the gradient of its share of the loss. The optimizer adds them up in the same way.
    """
    replicas = _replicas()
    return replicas.all_reduce("SUM", parts) if replicas else parts


def agreed(check_finite: Function) -> Function:
    """Has all replicas agree on whether the gradients are finite.

    Keras's loss scaler asks one replica alone, and so applies another's routine overflow to the weights.
    """

    def on_all(optimizer: keras.Optimizer, grads: Any) -> Any:
        (overflows,) = _of_all_replicas([1 - tf.cast(check_finite(optimizer, grads), tf.float32)])
        return tf.equal(overflows, 0)

    return on_all


def _dense(gradient: Any, weight: keras.Variable) -> Any:
    """Adds up repeated rows of a sparse gradient, in no more rows than it or its weight has."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows, count = gradient.indices, weight.shape[0]
    if count > (rows.shape[0] or 0):
        # Each row goes to the place where it first comes. `tf.unique` would have a GPU wait for the host in the middle
        # of the step, and `tf.searchsorted` is quadratic under XLA.
        first = tf.math.unsorted_segment_min(tf.range(tf.size(rows)), rows, count)
        rows, count = tf.gather(first, rows), tf.size(rows)
    return tf.math.unsorted_segment_sum(tf.cast(gradient.values, tf.float32), rows, count)


def probed(train_step: Function, probes: Probes) -> Function:
    """Gives a training step that also logs the largest magnitude at each probe.

    It only reads the step's tensors, so the step computes what it did before.
    """

    @tf.autograph.experimental.do_not_convert
    def step(data: Any) -> Any:
        own = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        running: list[keras.Layer] = []
        sightings: list[Sighting] = []

        def see(layer: keras.Layer, kind: str, outputs: Any) -> None:
            # A tensor inside a loop or a branch cannot leave it.
            plain = [one for one in half_tensors(outputs) if isinstance(one, tf.Tensor)]
            sightings.extend(Sighting(layer, kind, one) for one in plain if getattr(one, "graph", None) is own)

        def call(layer: keras.Layer, run: Callable[[], Any]) -> Any:
            running.append(layer)
            try:
                outputs = run()
            finally:
                running.pop()
            see(layer, OUTPUT, outputs)
            return outputs

        def note(name: str, inputs: tuple, attrs: Any, outputs: tuple, op_name: Any = None, graph: Any = None) -> Any:
            if running and graph is not None:
                shapes = [tuple(one.shape) if one.shape.rank is not None else (None,) for one in inputs]
                kind = growing_kind(running[-1], name.removesuffix("V2").lower(), shapes)
                if kind and not (kind == CAST and (inputs[0].op.type == "ReadVariableOp" or not _is_wide(inputs[0]))):
                    see(running[-1], kind, outputs[0])
            return None if graph is None else outputs  # For the next callback, such as another replica's.

        with probes.following(call), op_callback(note):
            logs = train_step(data)
        sizes = [0.0 if tensor is None else _largest(tensor) for tensor in probes.arrange(sightings)]
        magnitudes = tf.stack(sizes) if sizes else tf.zeros(0)
        replicas = _replicas() if sizes else None
        if replicas:
            magnitudes = tf.reduce_max(replicas.all_gather(magnitudes[None], axis=0), axis=0)
        return {**logs, MAGNITUDES: magnitudes}

    return step


def _is_wide(tensor: Any) -> bool:
    return tensor.dtype in (tf.float32, tf.float64)


def _largest(tensor: Any) -> Any:
    """Gives the largest magnitude, in float32. A CPU reduces half precision in half the time of its float32 copy."""
    return tf.cast(tf.reduce_max(tf.abs(tf.reshape(tensor, [-1]))), tf.float32)


class IteratorStepper:
    """Takes the batches from the iterator itself, and hands them to Keras one at a time."""

    def __init__(self, model: keras.Model, make: Callable[[], None], around: Around) -> None:
        make()
        self._strategy, single = model.distribute_strategy, model.train_function

        def train_function(iterator: Any) -> Any:
            logs = None
            for batch in islice(iterator, model.steps_per_execution):
                logs = around(batch, lambda batch=batch: single([batch]))  # type: ignore[misc]
            if logs is None:
                raise StopIteration
            return logs

        model.train_function = train_function

    def copier(self, variables: list[keras.Variable]) -> Callable[[], Copy]:
        # A read shares the variable's memory, and a step then writes its update elsewhere.
        firsts = [self._strategy.experimental_local_results(variable.value)[0] for variable in variables]

        def read() -> list[Any]:
            return list(map(_read, firsts))

        read_all = tf.function(read, autograph=False).get_concrete_function() if len(firsts) > FEW_READS else read

        def copy() -> Copy:
            values = read_all()
            return lambda: list(map(np.asarray, values))

        return copy

    def to_array(self, tensor: Any) -> np.ndarray | None:
        def dense(part: Any) -> np.ndarray:
            if isinstance(part, tf.SparseTensor | tf.RaggedTensor):
                part = part.to_tensor() if isinstance(part, tf.RaggedTensor) else tf.sparse.to_dense(part)
            return np.asarray(part)

        parts = self._strategy.experimental_local_results(tensor)
        if parts[0] is None or isinstance(parts[0], tf.experimental.Optional):
            return None
        parts = list(map(dense, parts))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@contextmanager
def op_callback(callback: Function) -> Iterator[None]:
    def named(kind: str | bytes, *details: Any, **options: Any) -> Any:
        return callback(tf.compat.as_str(kind), *details, **options)  # Some operations give their name as bytes.

    op_callbacks.add_op_callback(named)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(named)
