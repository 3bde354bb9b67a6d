"""The TensorFlow backend."""

import logging
import math
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.framework import op_callbacks

from mpexp.backend.gradients import by_slot, measure_gradients, optimizers_of
from mpexp.backend.protocol import Backend, Function, Gpu, GradientTap, Operation, StepGradients
from mpexp.keras_support.internals import (
    DirectFeed,
    optimizer_weights,
    passes_through_layer,
    replaced,
    takes_direct_feed,
)
from mpexp.keras_support.paths import trained_paths
from mpexp.parts.sources import stack_lines, telling_line
from mpexp.settings import Execution

# Outside XLA, a CPU adds these up in half precision. A GPU and XLA use float32.
ACCUMULATING = {"Sum", "Mean", "Cumsum", "BiasAddGrad", "AvgPool", "AvgPoolGrad", "AvgPool3D", "AvgPool3DGrad"} | {
    f"{kind}{part}" for kind in ("Conv2D", "DepthwiseConv2dNative") for part in ("", "BackpropInput", "BackpropFilter")
}


class TensorFlowBackend:
    version: str = tf.__version__
    executions: tuple[Execution, ...] = (Execution.XLA, Execution.GRAPH, Execution.EAGER)
    gpu_fix = 'Install the CUDA libraries with pip install ".[gpu]", and check CUDA_VISIBLE_DEVICES.'
    accumulates_in_half = True

    def first_gpu(self) -> Gpu | None:
        gpus = tf.config.get_visible_devices("GPU")
        for gpu in gpus:
            with suppress(RuntimeError):  # It is too late to change once the caller has used the GPU.
                tf.config.experimental.set_memory_growth(gpu, True)
        if not gpus:
            return None
        details = tf.config.experimental.get_device_details(gpus[0])
        return details.get("device_name", gpus[0].name), details.get("compute_capability")

    @contextmanager
    def running_on(self, kind: str) -> Iterator[set[str]]:
        enabled, level = tf.config.experimental.tensor_float_32_execution_enabled(), tf.get_logger().level
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.get_logger().setLevel(logging.ERROR)  # An audit traces many functions on purpose.
        try:
            with tf.device("CPU:0") if kind == "cpu" and tf.config.get_visible_devices("GPU") else nullcontext():
                yield set()
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(enabled)
            tf.get_logger().setLevel(level)

    @contextmanager
    def preserved_seed(self) -> Iterator[None]:
        # Each unseeded operation draws its own seed from `_rng`. TensorFlow has no public way to read either.
        state = vars(context.context())
        seed, stream = state["_seed"], state.get("_rng")
        try:
            yield
        finally:
            tf.random.set_seed(seed)
            state["_rng"] = stream

    def take_peak_memory(self) -> int | None:
        peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
        tf.config.experimental.reset_memory_stats("GPU:0")
        return peak

    def allow_float64(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_concrete(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.__internal__.EagerTensor)

    def as_tensor(self, value: Any) -> Any:
        return tf.convert_to_tensor(value)

    def shared(self, array: np.ndarray) -> Any:
        return tf.__internal__.EagerTensor(array, context.context().device_name)  # `tf.constant` makes a copy.

    def differentiate(self, function: Callable[[list], tuple], primals: list) -> tuple[Any, list]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(primals)
            scalar, extra = function(primals)
        return extra, tape.gradient(scalar, primals, unconnected_gradients=tf.UnconnectedGradients.ZERO)

    def operations(self, function: Callable[[], Any], most: int) -> list[Operation]:
        seen: list[Operation] = []
        callers = set(stack_lines())
        forward: list[tuple[str, tuple, str]] = []

        def numbers(tensors: tuple) -> list[np.ndarray]:
            concrete = filter(self.is_concrete, tf.nest.flatten(tensors))
            return [tensor.numpy() for tensor in concrete if tensor.dtype.is_floating or tensor.dtype.is_integer]

        def note(kind: str, inputs: tuple, attrs: Any, outputs: tuple, op_name: Any = None, graph: Any = None) -> None:
            if graph is None and len(seen) < most:
                lines, backward = stack_lines(), _forward_line(forward)
                if (source := backward or telling_line(lines, callers)) is not None:
                    forward.append((kind, (*inputs, *outputs), source))
                name, in_layer = kind.removesuffix("V2").lower(), bool(backward) or passes_through_layer(lines, callers)
                seen.append(Operation(name, numbers(inputs), numbers(outputs), source, in_layer))

        with _op_callback(note):
            function()
        return seen

    def multiply_adds(self, function: Callable[[], Any]) -> Counter[str]:
        counts: Counter[str] = Counter()

        def note(kind: str, inputs: tuple, attrs: Any, outputs: tuple, op_name: Any = None, graph: Any = None) -> None:
            if graph is None and (count := _multiply_adds(kind, inputs, attrs, outputs)):
                counts[outputs[0].dtype.name] += count

        with _op_callback(note):
            function()
        return counts

    def lacks_kernel(self, error: BaseException) -> bool:
        message = error.message.lower() if isinstance(error, tf.errors.OpError) else ""
        return "kernel" in message and "regist" in message

    def compiled(self, function: Function) -> Function:
        return tf.function(function, autograph=False, jit_compile=True)

    def unfused(self, function: Function) -> Function:
        @tf.function(autograph=False, reduce_retracing=True)
        def traced(*args: Any) -> Any:
            with _op_callback(_widen):
                return function(*args)

        return traced

    def mapped(self, function: Callable[..., list], execution: Execution) -> Callable[..., list]:
        traced = tf.function(function, autograph=False)

        def eager(*columns: Any) -> list:
            rows = [function(*row) for row in zip(*columns, strict=True)]
            return [tf.stack(results) for results in zip(*rows, strict=True)]

        # Calling a compiled function from Python takes longer than a small layer does, so the loop is compiled too.
        @tf.function(autograph=False, jit_compile=execution == Execution.XLA)
        def loop(*columns: Any) -> list:
            once = traced.get_concrete_function(*(tf.TensorSpec(column.shape[1:], column.dtype) for column in columns))
            dtypes = [result.dtype for result in once.structured_outputs]
            return tf.map_fn(lambda row: once(*row), columns, parallel_iterations=1, fn_output_signature=dtypes)

        return lambda *arrays: (eager if execution == Execution.EAGER else loop)(*map(tf.constant, arrays))

    def feed(self, model: keras.Model, batches: keras.utils.PyDataset) -> Any:
        return DirectFeed(batches, tf.constant) if takes_direct_feed(model) else batches

    def reshuffling(self, arrays: Any, batch_size: int, seed: int) -> tf.data.Dataset:
        """Once there is a global seed, `fit` gives arrays the same order in every epoch."""
        with tf.device("CPU:0"):
            tensors = keras.tree.map_structure(tf.constant, arrays, none_is_leaf=False)
        count = len(next(tensor for tensor in keras.tree.flatten(tensors) if tensor is not None))

        @tf.autograph.experimental.do_not_convert
        def take(rows: Any) -> Any:
            return keras.tree.map_structure(lambda tensor: tf.gather(tensor, rows), tensors, none_is_leaf=False)

        return tf.data.Dataset.range(count).shuffle(count, seed).batch(batch_size).map(take).prefetch(2)

    def fresh_logs(self, model: keras.Model, train_step: Function) -> Function:
        @tf.autograph.experimental.do_not_convert
        def step(data: Any) -> Any:
            model.reset_metrics()
            return train_step(data)

        return step

    def eager_train_step(self, model: keras.Model, batch: tuple) -> dict[str, Any]:
        return model.train_step(batch)

    def eager_predict_step(self, model: keras.Model, data: Any) -> Any:
        return model.predict_step(data)

    def tap_gradients(self, model: keras.Model) -> GradientTap:
        return VariableTap(model)


BACKEND: Backend = TensorFlowBackend()


class VariableTap:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.weights: dict[str, keras.Variable] = {}
        self._slots: dict[int, int] = {}
        # The norms, then the loss scale and the count of skipped updates: one variable is one transfer.
        self._record = tf.Variable([1.0, 0.0], trainable=False)
        self._watch_new_weights()
        self._skipped = 0
        self.updates: set[tuple[int, ...]] = set()
        self._hooks = ExitStack()
        for optimizer in optimizers_of(model):
            self._hooks.enter_context(replaced(optimizer, "apply", self._observed))

    def read(self) -> StepGradients:
        # `Variable.numpy` takes several times as long, which shows at every step of a small model.
        values = tf.raw_ops.ReadVariableOp(resource=self._record.handle, dtype=tf.float32).numpy()
        before, self._skipped = self._skipped, int(values[-1])
        return StepGradients(values[:-2], float(values[-2]), self._skipped - before)

    def attach(self) -> None:
        """The record is a variable, so it needs no way out of the step."""

    def close(self) -> None:
        self._hooks.close()

    def _watch_new_weights(self) -> None:
        """On TensorFlow, `fit` leaves it to the first step to build the model."""
        if new := {
            name: weight for name, weight in trained_paths(self._model).items() if id(weight) not in self._slots
        }:
            self.weights |= new
            self._slots = {id(weight): slot for slot, weight in enumerate(self.weights.values())}
            with tf.init_scope():
                values = tf.concat([self._record[:-2], tf.zeros(len(new)), self._record[-2:]], axis=0)
                self._record = tf.Variable(values, trainable=False)

    def _observed(self, apply: Function) -> Function:
        optimizer = apply.__self__  # type: ignore[attr-defined]

        @tf.autograph.experimental.do_not_convert
        def observed(grads: Any, trainable_variables: Any = None) -> Any:
            weights = optimizer_weights(optimizer) if trainable_variables is None else trainable_variables
            if any(id(weight) not in self._slots for weight in weights):
                self._watch_new_weights()
            if given := by_slot(grads, weights, self._slots):
                self.updates.add(tuple(given))
                norms, scale, skipped = measure_gradients(optimizer, [_dense(g) for g in given.values()])
                slots = [[slot] for slot in (*given, len(self._slots), len(self._slots) + 1)]
                values = tf.concat([norms, [scale, self._record[-1] + skipped]], axis=0)
                self._record.assign(tf.tensor_scatter_nd_update(self._record, slots, values))
            return apply(grads, trainable_variables)

        return observed


def _dense(gradient: Any) -> Any:
    """Adds up repeated rows of a sparse gradient, without allocating the rows it leaves out."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    _, rows = tf.unique(gradient.indices)
    return tf.math.unsorted_segment_sum(tf.cast(gradient.values, tf.float32), rows, tf.size(rows))


def _forward_line(forward: list[tuple[str, tuple, str]]) -> str | None:
    """Inside a backward pass, the line of the latest operation that fits what the tape kept of it."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    taped = next((frame.f_locals for frame in frames if frame.f_code.co_name == "_gradient_function"), None)
    if taped is None:
        return None
    kept = {id(tensor) for tensor in (*(taped["inputs"] or ()), *(taped["outputs"] or ()))}
    same = [(len(kept & set(map(id, used))), line) for kind, used, line in forward[::-1] if kind == taped["op_name"]]
    return max(same, key=lambda match: match[0])[1] if same else None


def _multiply_adds(kind: str, inputs: tuple, attrs: tuple | None, outputs: tuple) -> int:
    if not kind.startswith(("MatMul", "BatchMatMul", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv")):
        return 0
    options = dict(zip((attrs or ())[::2], (attrs or ())[1::2], strict=True))
    first, second, result = (tuple(np.shape(tensor)) for tensor in (inputs[0], inputs[-1], outputs[0]))
    if "MatMul" in kind:
        return math.prod(result) * first[-2 if options.get("transpose_a") or options.get("adj_x") else -1]
    if kind == "Einsum":
        operands, kept = tf.compat.as_str(options["equation"]).split("->")
        left, _, right = operands.split(",")[0].partition("...")
        sizes = dict(zip(left, first, strict=False)) | dict(zip(right[::-1], first[::-1], strict=False))
        summed = [size for label, size in sizes.items() if label not in kept]
        return math.prod(result) * math.prod(summed) if summed and len(inputs) == 2 else 0
    kernel = tuple(inputs[1].shape)
    # A transposed convolution is the gradient of one, whose result is its last operand.
    return math.prod(second if "Backprop" in kind else result) * math.prod(kernel[: -2 if "Depthwise" in kind else -1])


def _widen(kind: str, inputs: tuple, attrs: tuple, outputs: tuple, op_name: Any = None, graph: Any = None) -> Any:
    if graph is None or kind not in ACCUMULATING or outputs[0].dtype not in (tf.float16, tf.bfloat16):
        return None
    half, op = outputs[0].dtype, outputs[0].op
    attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    attributes["T"] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
    with record.stop_recording():
        wide = [tf.cast(tensor, tf.float32) if tensor.dtype == half else tensor for tensor in op.inputs]
        result = tf.cast(graph.create_op(kind, wide, [tf.float32], attrs=attributes).outputs[0], half)
    return [result]


@contextmanager
def _op_callback(callback: Function) -> Iterator[None]:
    def named(kind: str | bytes, *details: Any, **options: Any) -> Any:
        return callback(tf.compat.as_str(kind), *details, **options)  # Some operations give their name as bytes.

    op_callbacks.add_op_callback(named)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(named)
