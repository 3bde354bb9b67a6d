"""The TensorFlow backend."""

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_math_ops, stateless_random_ops

from mpexp.backend import tensorflow_kernels, tensorflow_scaler, tensorflow_trace, tracing
from mpexp.backend.probes import Probes
from mpexp.backend.protocol import MOVES, Around, Backend, Function, Gpu, GradientTap, Memory, Stepper
from mpexp.backend.tensorflow_taps import IteratorStepper, VariableTap, agreed, op_callback, probed
from mpexp.engine.causes.trace import Trace
from mpexp.errors import MpexpError
from mpexp.formats.floats import is_narrow
from mpexp.keras_support import internals
from mpexp.keras_support.internals import DirectFeed, replaced
from mpexp.keras_support.tensors import as_tensors
from mpexp.parts.sources import is_users, stack_lines, telling_line
from mpexp.settings import Execution

STATELESS_DRAWS = (
    *((tf.random, f"stateless_{name}") for name in ("uniform", "normal", "truncated_normal")),
    (stateless_random_ops, "stateless_random_uniform"),  # Dropout draws its mask here.
)


class TensorFlowBackend:
    version: str = tf.__version__
    executions: tuple[Execution, ...] = (Execution.XLA, Execution.GRAPH, Execution.EAGER)
    gpu_fix = 'Install the CUDA libraries with pip install ".[gpu]", and check CUDA_VISIBLE_DEVICES.'
    tensor_float32_off = "tf.config.experimental.enable_tensor_float_32_execution(False)"
    accumulates_in_half = True
    analyses_freely = False
    splits_evenly = False
    is_stateless = False

    def spare_memory(self) -> None:
        for gpu in tf.config.get_visible_devices("GPU"):
            # It is too late once the caller has used the GPU, and needless once they have set a memory_limit.
            with suppress(RuntimeError, ValueError):
                tf.config.experimental.set_memory_growth(gpu, True)

    def other_accelerator(self) -> str | None:
        kinds = (device.device_type for device in tf.config.list_physical_devices())
        return next((kind for kind in kinds if not kind.endswith(("CPU", "GPU"))), None)

    def first_gpu(self) -> Gpu | None:
        gpus = tf.config.get_visible_devices("GPU")
        if not gpus:
            return None
        details = tf.config.experimental.get_device_details(gpus[0])
        return details.get("device_name", gpus[0].name), details.get("compute_capability")

    @contextmanager
    def running_on(self, kind: str) -> Iterator[set[str]]:
        with ExitStack() as scopes:
            scopes.callback(tf.get_logger().setLevel, tf.get_logger().level)
            tf.get_logger().setLevel(logging.ERROR)  # An audit traces many functions on purpose.
            if kind == "cpu":
                scopes.enter_context(internals.without_cudnn())
                if tf.config.get_visible_devices("GPU"):
                    scopes.enter_context(tf.device("CPU:0"))
            yield set()

    def uses_tensor_float32(self) -> bool:
        return tf.config.experimental.tensor_float_32_execution_enabled()

    @contextmanager
    def exact_float32(self) -> Iterator[None]:
        enabled = self.uses_tensor_float32()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(enabled)

    def imitated_tensor_float32(self) -> AbstractContextManager[Any]:
        return tensorflow_kernels.with_ten_bits()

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

    def reseed(self, seed: int) -> None:
        """Does nothing, since TensorFlow's global seed acts only while a step is traced."""

    def stream_state(self) -> None:
        return None

    def restore_stream(self, state: np.ndarray) -> None:
        """Does nothing, since a running model draws from no global stream of TensorFlow's."""

    def take_memory(self) -> Memory | None:
        memory = tf.config.experimental.get_memory_info("GPU:0")
        tf.config.experimental.reset_memory_stats("GPU:0")
        return Memory(memory["current"], memory["peak"])

    def allow_float64(self) -> AbstractContextManager[None]:
        return nullcontext()

    def inside_functions(self) -> AbstractContextManager[None]:
        """Keras's and mpexp's own functions stay compiled, since their kernels differ from the eager ones."""

        def wrap(call: Function) -> Function:
            @tf.autograph.experimental.do_not_convert
            def calling(compiled: Any, *args: Any, **kwargs: Any) -> Any:
                code = getattr(inspect.unwrap(compiled.python_function), "__code__", None)
                if code and is_users(code.co_filename):
                    return compiled.python_function(*args, **kwargs)
                return call(compiled, *args, **kwargs)

            return calling

        return replaced(tf.__internal__.function.Function, "__call__", wrap)

    def is_concrete(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.__internal__.EagerTensor)

    def as_tensor(self, value: Any) -> Any:
        return tf.convert_to_tensor(value)

    def as_array(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor)

    def shared(self, array: np.ndarray) -> Any:
        return tf.__internal__.EagerTensor(array, context.context().device_name)  # `tf.constant` makes a copy.

    def protector(self) -> Function:
        return lambda leaf: leaf

    def keeper(self) -> Function:
        return self.protector()

    def tapped(self, tensor: Any, note: Callable[[Any], None]) -> Any:
        def backward(gradient: Any) -> Any:
            note(self.as_tensor(gradient))
            return gradient

        return tf.custom_gradient(lambda values: (tf.identity(values), backward))(tensor)

    @contextmanager
    def noting_objectives(self, describe: Function) -> Iterator[list[Any]]:
        objectives: list[Any] = []

        def wrap(gradient: Function) -> Function:
            def noting(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
                # A tape adds up a loss that is given by row. Any other array is differentiated for a penalty.
                by_weights = all(isinstance(one, keras.Variable | tf.Variable) for one in tf.nest.flatten(sources))
                targets = [one for one in tf.nest.flatten(target) if by_weights or one.shape.rank == 0]
                objectives.extend(tf.reduce_sum(describe(one)) for one in targets)
                return gradient(tape, target, sources, *args, **kwargs)

            return noting

        with replaced(tf.GradientTape, "gradient", wrap):
            yield objectives

    def narrow_operations(self, function: Callable[[], Any]) -> list[tuple[str, str | None]]:
        found, callers = [], set(stack_lines())

        def note(kind: str, inputs: tuple, attrs: Any, outputs: tuple, op_name: Any = None, graph: Any = None) -> None:
            narrow = [
                output.dtype.name for output in outputs or () if output.dtype.is_floating and output.dtype.size < 4
            ]
            if narrow and not any(move in kind.lower() for move in MOVES):
                found.append((narrow[0], telling_line(stack_lines(), callers)))

        with op_callback(note):
            function()
        return found

    def widened(self) -> AbstractContextManager[Any]:
        def wrap(cast: Function) -> Function:
            @tf.autograph.experimental.do_not_convert
            def wide(values: Any, DstT: Any, *args: Any, **kwargs: Any) -> Any:
                return cast(values, tf.float32 if is_narrow(tf.as_dtype(DstT).name) else DstT, *args, **kwargs)

            return wide

        return replaced(gen_math_ops, "cast", wrap)

    def differentiate(self, function: Callable[[list], tuple], primals: list) -> tuple[Any, list]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(primals)
            scalar, extra = function(primals)
        return extra, tape.gradient(scalar, primals, unconnected_gradients=tf.UnconnectedGradients.ZERO)

    def trace(self, function: Callable[[], list[Any]], named: Sequence[tuple[Any, str]] = ()) -> Trace:
        return tensorflow_trace.trace(function, named)

    def labelled(self, label: str) -> AbstractContextManager[Any]:
        return tracing.labelled(label)

    @contextmanager
    def drawing_as(self, execution: Execution) -> Iterator[None]:
        """XLA has a generator of its own."""
        with ExitStack() as hooks:
            for owner, name in STATELESS_DRAWS if execution == Execution.XLA else ():
                hooks.enter_context(replaced(owner, name, _compiled_draw))
            yield

    def restart_streams(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def multiply_adds(self, function: Callable[[], Any]) -> Counter[str]:
        counts: Counter[str] = Counter()

        def note(kind: str, inputs: tuple, attrs: Any, outputs: tuple, op_name: Any = None, graph: Any = None) -> None:
            if graph is not None:
                return
            count = _multiply_adds(kind, inputs, attrs, outputs)
            if count:
                counts[outputs[0].dtype.name] += count

        with op_callback(note):
            function()
        return counts

    def compiled_memory(self, model: keras.Model, train_step: Function, batch: tuple) -> int | None:
        from tensorflow.compiler.xla.service import hlo_pb2

        compiler = tf.function(train_step, jit_compile=True).experimental_get_compiler_ir(as_tensors(batch))
        program = hlo_pb2.HloProto.FromString(compiler(stage="optimized_hlo_proto_serialized"))
        return sum(allocation.size for allocation in program.buffer_assignment.buffer_allocations) or None

    def lacks_kernel(self, error: BaseException) -> bool:
        message = error.message.lower() if isinstance(error, tf.errors.OpError) else ""
        return "kernel" in message and "regist" in message

    def compiled(self, function: Function) -> Function:
        return tf.function(function, autograph=False, jit_compile=True)

    def unfused(self, function: Function, sums_as_xla: bool = True) -> Function:
        @tf.function(autograph=False, reduce_retracing=True)
        def traced(*args: Any) -> Any:
            with op_callback(partial(tensorflow_kernels.widen, sums_as_xla)):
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
        return DirectFeed(batches, tf.constant)

    def fresh_logs(self, model: keras.Model, train_step: Function) -> Function:
        @tf.autograph.experimental.do_not_convert
        def step(data: Any) -> Any:
            model.reset_metrics()
            return train_step(data)

        return step

    def quick_to_compile(self, model: keras.Model, train_step: Function) -> Function:
        """A GPU's step stays as it is, since its time is reported."""
        has_gpu = tf.config.get_visible_devices("GPU")
        return train_step if has_gpu else tensorflow_scaler.without_branch(model, train_step)

    def eager_train_step(self, model: keras.Model, batch: tuple) -> tuple[dict[str, Any], list[Any]]:
        with replaced(tf, "custom_gradient", _reading_variables_first), self.inside_functions():
            logs = model.train_step(batch)
        return logs, [variable.value for variable in model.non_trainable_variables]

    def eager_test_step(self, model: keras.Model, batch: tuple) -> dict[str, Any]:
        with self.inside_functions():
            return model.test_step(batch)

    def eager_predict_step(self, model: keras.Model, data: Any) -> Any:
        with self.inside_functions():
            return model.predict_step(data)

    def tap_gradients(self, model: keras.Model, tiny: float | None = None) -> GradientTap:
        return VariableTap(model, tiny)

    def probed(self, model: keras.Model, train_step: Function, probes: Probes) -> Function:
        return probed(train_step, probes)

    def step_by_step(self, model: keras.Model, make: Callable[[], None], around: Around) -> Stepper:
        return IteratorStepper(model, make, around)

    @contextmanager
    def on_every_device(self, kind: str) -> Iterator[int]:
        devices = tf.config.list_logical_devices(kind.upper())
        if len(devices) == 1:
            yield 1
            return
        with _mirrored(tuple(devices)).scope(), replaced(keras.optimizers.LossScaleOptimizer, "check_finite", agreed):
            yield len(devices)

    def on_one_device(self) -> AbstractContextManager[None]:
        if tf.distribute.has_strategy():
            raise MpexpError("An audit runs on one device. Call it outside the strategy's scope.")
        owner = next(kind for kind in tf.distribute.Strategy.__mro__ if "scope" in vars(kind))
        return replaced(owner, "scope", lambda _: lambda strategy: nullcontext(strategy))


BACKEND: Backend = TensorFlowBackend()


@cache
def _mirrored(devices: tuple[Any, ...]) -> Any:
    """A second strategy would number its reductions from the start again, and clash with those of the first."""
    return tf.distribute.MirroredStrategy(devices)


def _reading_variables_first(custom_gradient: Function) -> Function:
    """A variable that is passed to such a function is a plain argument in a graph, but breaks an eager tape."""

    def decorate(f: Function | None = None) -> Function:
        if f is None:
            return decorate
        decorated = custom_gradient(f)

        def reading(*args: Any, **kwargs: Any) -> Any:
            read = (tf.convert_to_tensor(one) if isinstance(one, keras.Variable | tf.Variable) else one for one in args)
            return decorated(*read, **kwargs)

        return reading

    return decorate


def _compiled_draw(draw: Function) -> Function:
    compiled: dict[str, Function] = {}

    def drawing(shape: Any, seed: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return draw(shape, seed, *args, **kwargs)
        sizes = np.asarray(shape).tolist()
        key = repr((sizes, args, kwargs))
        if key not in compiled:
            function = tf.function(lambda seed: draw(sizes, seed, *args, **kwargs), autograph=False, jit_compile=True)
            compiled[key] = function.get_concrete_function(seed)
        return compiled[key](seed)

    return drawing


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
