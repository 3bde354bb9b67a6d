"""The JAX backend."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import keras
import numpy as np
from jax._src import compiler
from jax._src.lax import lax as lowerings
from jax.extend import core

from mpexp.backend import jax_trace
from mpexp.backend.jax_taps import LogsTap, StateStepper, jaxprs_in_params, probed, probed_eagerly
from mpexp.backend.probes import Probes
from mpexp.backend.protocol import MOVES, Around, Backend, Function, Gpu, GradientTap, Memory, Stepper
from mpexp.engine.causes.trace import Trace
from mpexp.formats.floats import is_narrow
from mpexp.keras_support import internals
from mpexp.keras_support.internals import replaced, without_distribution
from mpexp.keras_support.tensors import keep_mask
from mpexp.parts.sources import stack_lines, telling_line
from mpexp.settings import Execution

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
EXACT = ("highest", "float32", "F32_F32_F32")
LOOSE = (jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH)
LONE_PRODUCTS = {f"jit_{name}" for name in ("dot", "dot_general", "matmul", "_einsum", "conv_general_dilated")}
"""The programs that JAX compiles for an eager product."""
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_IMITATING = jax.make_user_context(False)
"""Keeps what is traced under imitated TensorFloat-32 apart in JAX's caches."""
_WIDENING = jax.make_user_context(False)
"""Does the same for what is traced with its casts widened."""


class JaxBackend:
    version: str = jax.__version__
    executions: tuple[Execution, ...] = (Execution.XLA, Execution.EAGER)
    gpu_fix = 'Install the CUDA libraries with pip install ".[jax-gpu]", and check CUDA_VISIBLE_DEVICES.'
    tensor_float32_off = 'jax.config.update("jax_default_matmul_precision", "highest")'
    accumulates_in_half = False
    analyses_freely = True
    splits_evenly = True
    is_stateless = True

    def spare_memory(self) -> None:
        unset = PREALLOCATE not in os.environ
        os.environ.setdefault(PREALLOCATE, "false")
        try:
            jax.devices()  # JAX reads the variable here, once.
        finally:
            if unset:
                del os.environ[PREALLOCATE]

    def other_accelerator(self) -> str | None:
        platform = jax.devices()[0].platform
        return None if platform in ("cpu", "gpu") else platform

    def first_gpu(self) -> Gpu | None:
        device = jax.devices()[0]
        if device.platform != "gpu":
            return None
        major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
        return device.device_kind, (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None

    @contextmanager
    def running_on(self, kind: str) -> Iterator[set[str]]:
        kernels = internals.without_cudnn() if kind == "cpu" else untuned_lone_products()
        with jax.default_device(jax.devices(kind)[0]), kernels, _standing_in() as cautions:
            yield cautions

    def uses_tensor_float32(self) -> bool:
        return jax.config.jax_default_matmul_precision not in EXACT

    def exact_float32(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    @contextmanager
    def imitated_tensor_float32(self) -> Iterator[None]:
        with (
            _IMITATING(True),
            replaced(jax.lax.dot_general_p, "bind", _with_ten_bits),
            replaced(jax.lax.conv_general_dilated_p, "bind", _with_ten_bits),
        ):
            yield

    def preserved_seed(self) -> AbstractContextManager[None]:
        """JAX has no global seed."""
        return nullcontext()

    def reseed(self, seed: int) -> None:
        """Does nothing, since JAX has no global seed."""

    def stream_state(self) -> None:
        return None

    def restore_stream(self, state: np.ndarray) -> None:
        """Does nothing, since JAX has no global random stream."""

    def take_memory(self) -> Memory | None:
        """Gives None, because JAX cannot reset its peak, which would then belong to whichever run needed most."""
        return None

    @contextmanager
    def allow_float64(self) -> Iterator[None]:
        """Allows float64. Otherwise Keras and JAX both compute in float32 when asked for float64."""
        flag = jax.config.jax_explicit_x64_dtypes
        with internals.explicit_float64():
            try:
                yield
            finally:
                jax.config.update("jax_explicit_x64_dtypes", flag)

    def inside_functions(self) -> AbstractContextManager[None]:
        return nullcontext()

    def is_concrete(self, tensor: Any) -> bool:
        return isinstance(tensor, jax.Array) and not isinstance(tensor, jax.core.Tracer)

    def as_tensor(self, value: Any) -> Any:
        return value

    def as_array(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor)

    def shared(self, array: np.ndarray) -> Any:
        return jax.device_put(array)

    def protector(self) -> Function:
        return lambda leaf: leaf

    def keeper(self) -> Function:
        values: dict[int, tuple[Any, Any]] = {}

        def keep(leaf: Any) -> Any:
            value = leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else None
            if value is None:
                return leaf
            # Holding the tracer keeps its id taken.
            return keep_mask(leaf, values.setdefault(id(leaf), (leaf, jax.numpy.asarray(value)))[1])

        return keep

    def tapped(self, tensor: Any, note: Callable[[Any], None]) -> Any:
        def backward(_: None, gradient: Any) -> tuple[Any]:
            note(self.keeper()(gradient))
            return (gradient,)

        identity = jax.custom_vjp(lambda values: values)
        identity.defvjp(lambda values: (values, None), backward)
        return identity(tensor)

    @contextmanager
    def noting_objectives(self, describe: Function) -> Iterator[list[Any]]:
        objectives: list[Any] = []
        value_and_grad = jax.value_and_grad

        def noting(fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Any) -> Function:
            def described(*args: Any, **kwargs: Any) -> Any:
                value, aux = fun(*args, **kwargs) if has_aux else (fun(*args, **kwargs), None)
                return value, (aux, describe(value))

            def run(*args: Any, **kwargs: Any) -> Any:
                (value, (aux, objective)), gradient = value_and_grad(described, argnums, True, **options)(
                    *args, **kwargs
                )
                objectives.append(objective)
                return ((value, aux) if has_aux else value), gradient

            return run

        with replaced(jax, "value_and_grad", lambda _: noting):
            yield objectives

    def narrow_operations(self, function: Callable[[], Any]) -> list[tuple[str, str | None]]:
        return list(_narrow_operations(jax.make_jaxpr(lambda: [function(), None][1])().jaxpr, set(stack_lines())))

    @contextmanager
    def widened(self) -> Iterator[None]:
        def wrap(bind: Function) -> Function:
            def wide(*operands: Any, new_dtype: Any, **params: Any) -> Any:
                return bind(*operands, new_dtype=np.dtype("float32") if is_narrow(new_dtype) else new_dtype, **params)

            return wide

        with _WIDENING(True), replaced(jax.lax.convert_element_type_p, "bind", wrap):
            yield

    def differentiate(self, function: Callable[[list], tuple], primals: list) -> tuple[Any, list]:
        gradients, extra = jax.grad(function, has_aux=True)(primals)
        return extra, gradients

    def trace(self, function: Callable[[], list[Any]], named: Sequence[tuple[Any, str]] = ()) -> Trace:
        return jax_trace.trace(function, named)

    def labelled(self, label: str) -> AbstractContextManager[Any]:
        return jax_trace.labelled(label)

    def drawing_as(self, execution: Execution) -> AbstractContextManager[None]:
        """Does nothing, because every mode draws alike."""
        return nullcontext()

    def restart_streams(self, seed: int) -> None:
        """Does nothing, since JAX has no global seed."""

    def multiply_adds(self, function: Callable[[], Any]) -> Counter[str]:
        return _multiply_adds(jax.make_jaxpr(function)().jaxpr)

    def compiled_memory(self, model: keras.Model, train_step: Function, batch: tuple) -> int | None:
        # As Keras compiles it, so that JAX finds it in its cache.
        step = jax.jit(train_step, donate_argnums=0, out_shardings=None)
        sizes = step.lower(_state_of(model), jax.device_put(batch)).compile().memory_analysis()
        if sizes is None:
            return None
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return held + sizes.temp_size_in_bytes

    def lacks_kernel(self, error: BaseException) -> bool:
        """Gives False, because every mode runs through XLA."""
        return False

    def compiled(self, function: Function) -> Function:
        return jax.jit(function)

    def unfused(self, function: Function, sums_as_xla: bool = True) -> Function:
        return jax.jit(function, compiler_options={"xla_allow_excess_precision": False})

    def mapped(self, function: Callable[..., list], execution: Execution) -> Callable[..., list]:
        def eager(*columns: Any) -> list:
            rows = [function(*row) for row in zip(*columns, strict=True)]
            return [np.stack(results) for results in zip(*rows, strict=True)]

        compiled = jax.jit(lambda *columns: jax.lax.map(lambda row: function(*row), columns))
        loop = eager if execution == Execution.EAGER else compiled
        # JAX narrows a float64 array unless its dtype is named.
        return lambda *arrays: loop(*(jax.numpy.asarray(array, array.dtype) for array in arrays))

    def feed(self, model: keras.Model, batches: keras.utils.PyDataset) -> Any:
        return batches

    def fresh_logs(self, model: keras.Model, train_step: Function) -> Function:
        def step(state: Any, data: Any) -> Any:
            # Otherwise an eager step compiles its loops and the loss scaler's branches anew at every call.
            with jax.disable_jit(bool(model.run_eagerly)):
                return train_step((*state[:3], jax.tree.map(jax.numpy.zeros_like, state[3])), data)

        return step

    def quick_to_compile(self, model: keras.Model, train_step: Function) -> Function:
        return train_step

    def eager_train_step(self, model: keras.Model, batch: tuple) -> tuple[dict[str, Any], list[Any]]:
        logs, state = model.train_step(_state_of(model), batch)
        return logs, state[1]

    def eager_test_step(self, model: keras.Model, batch: tuple) -> dict[str, Any]:
        groups = model.trainable_variables, model.non_trainable_variables, model.metrics_variables
        return model.test_step(tuple([variable.value for variable in group] for group in groups), batch)[0]

    def eager_predict_step(self, model: keras.Model, data: Any) -> Any:
        groups = model.trainable_variables, model.non_trainable_variables
        return model.predict_step(tuple([variable.value for variable in group] for group in groups), data)[0]

    def tap_gradients(self, model: keras.Model, tiny: float | None = None) -> GradientTap:
        return LogsTap(model, tiny)

    def probed(self, model: keras.Model, train_step: Function, probes: Probes) -> Function:
        return (probed if model.jit_compile and not model.run_eagerly else probed_eagerly)(train_step, probes)

    def step_by_step(self, model: keras.Model, make: Callable[[], None], around: Around) -> Stepper:
        return StateStepper(model, make, around)

    @contextmanager
    def on_every_device(self, kind: str) -> Iterator[int]:
        devices = jax.local_devices(backend=kind)
        with keras.distribution.DataParallel(devices=devices).scope() if len(devices) > 1 else nullcontext():
            yield len(devices)

    def on_one_device(self) -> AbstractContextManager[None]:
        return without_distribution()


BACKEND: Backend = JaxBackend()


def untuned_lone_products() -> AbstractContextManager[None]:
    """Leaves an eager product to cuBLAS or cuDNN. A compiled step is tuned as the user's would be.

    On a GPU, XLA spends about a second on timing kernels for each new shape, and a replay runs each only a few times.
    """

    def wrap(compile_: Function) -> Function:
        def untuned(client: Any, program: Any, devices: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
            if program.operation.attributes["sym_name"].value in LONE_PRODUCTS:
                options.env_option_overrides = [*options.env_option_overrides, *UNTUNED.items()]
            return compile_(client, program, devices, options, *args, **kwargs)

        return untuned

    name = "compile_or_get_cached"
    return replaced(compiler, name, wrap) if hasattr(compiler, name) else nullcontext()


@contextmanager
def _standing_in() -> Iterator[set[str]]:
    """Lets a CPU run what JAX only offers on a GPU, and collects a caution for each such thing."""
    cautions: set[str] = set()

    def wrap(handle: Function) -> Function:
        def lenient(context: Any, left: Any, right: Any, precision: Any, platform: str) -> tuple:
            if platform != "cpu" or precision != jax.lax.DotAlgorithmPreset.F16_F16_F32:
                return handle(context, left, right, precision, platform)
            cautions.add(
                "On a CPU, JAX cannot compile the float16 product with a float32 sum that attention uses. The audit "
                "computes it as a GPU does, but your own fit will need a GPU, or jit_compile=False."
            )
            # The operands and the sum keep their dtypes. Only the request for the algorithm is dropped.
            return *handle(context, left, right, precision, "default")[:3], {}

        return lenient

    name = "_handle_dot_precision"
    with replaced(lowerings, name, wrap) if hasattr(lowerings, name) else nullcontext():
        yield cautions


def _state_of(model: keras.Model) -> tuple:
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    return tuple([variable.value for variable in group] for group in groups)


def _with_ten_bits(bind: Function) -> Function:
    def rounding(*operands: Any, **params: Any) -> Any:
        # A product may ask for its own precision.
        if params["precision"] is None or params["precision"] in [(one, one) for one in LOOSE]:
            narrow = (jax.lax.reduce_precision(one, 8, 10) if one.dtype == "float32" else one for one in operands)
            return bind(*narrow, **params)
        return bind(*operands, **params)

    return rounding


def _narrow_operations(program: core.Jaxpr, callers: set[tuple[str, int]]) -> Iterator[tuple[str, str | None]]:
    for equation in program.eqns:
        inner = list(jaxprs_in_params(equation.params))
        for called in inner:
            yield from _narrow_operations(called, callers)
        dtypes = [str(getattr(atom.aval, "dtype", "")) for atom in equation.outvars]
        only_moves = any(move in equation.primitive.name for move in MOVES)
        if not inner and not only_moves and any(map(is_narrow, dtypes)):
            frames = equation.source_info.traceback.frames if equation.source_info.traceback else []
            yield (
                next(filter(is_narrow, dtypes)),
                telling_line([(one.file_name, one.line_num) for one in frames], callers),
            )


def _multiply_adds(program: core.Jaxpr) -> Counter[str]:
    counts: Counter[str] = Counter()
    for equation in program.eqns:
        kind = equation.primitive.name
        if kind in ("dot_general", "conv_general_dilated"):
            left, right, result = (atom.aval for atom in (*equation.invars, *equation.outvars))
            axes = equation.params["dimension_numbers"]
            if kind == "dot_general":
                terms = math.prod(left.shape[axis] for axis in axes[0][0])
            else:
                terms = right.size // right.shape[axes.rhs_spec[0]]
            spread = math.prod(equation.params.get("lhs_dilation", ()))  # The zeros of a transposed convolution.
            counts[jax.numpy.promote_types(left.dtype, right.dtype).name] += result.size * terms // spread
        for inner in jaxprs_in_params(equation.params):
            for dtype, count in _multiply_adds(inner).items():
                counts[dtype] += count * equation.params.get("length", 1)
    return counts
