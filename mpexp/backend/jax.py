"""The JAX backend."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import jax
import keras
import numpy as np
from jax._src.lax import lax as lowerings
from jax.extend import core

from mpexp.backend.jax_taps import LogsTap, StateStepper, probed, probed_eagerly
from mpexp.backend.probes import Probes
from mpexp.backend.protocol import Around, Backend, Function, Gpu, GradientTap, Operation, Stepper
from mpexp.keras_support.internals import passes_through_layer, replaced, without_distribution
from mpexp.parts.sources import stack_lines, telling_line
from mpexp.settings import Execution

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class JaxBackend:
    version: str = jax.__version__
    executions: tuple[Execution, ...] = (Execution.XLA, Execution.EAGER)
    gpu_fix = 'Install the CUDA libraries with pip install "jax[cuda12]", and check CUDA_VISIBLE_DEVICES.'
    accumulates_in_half = False
    splits_evenly = True

    def first_gpu(self) -> Gpu | None:
        unset = PREALLOCATE not in os.environ
        os.environ.setdefault(PREALLOCATE, "false")
        try:
            device = jax.devices()[0]  # JAX reads the variable here, once.
        finally:
            if unset:
                del os.environ[PREALLOCATE]
        if device.platform != "gpu":
            return None
        major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
        return device.device_kind, (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None

    @contextmanager
    def running_on(self, kind: str) -> Iterator[set[str]]:
        device = jax.devices(kind)[0]
        with jax.default_matmul_precision("highest"), jax.default_device(device), _standing_in() as cautions:
            yield cautions

    def preserved_seed(self) -> AbstractContextManager[None]:
        """JAX has no global seed, but Keras sets TensorFlow's under every backend, for `tf.data`."""
        if not find_spec("tensorflow"):
            return nullcontext()
        from mpexp.backend import tensorflow

        return tensorflow.BACKEND.preserved_seed()

    def take_peak_memory(self) -> int | None:
        """None, because JAX cannot reset its peak, so it would belong to whichever run needed most."""
        return None

    @contextmanager
    def allow_float64(self) -> Iterator[None]:
        """Otherwise Keras and JAX both compute in float32 when asked for float64."""
        mode, flag = keras.config.x64_mode(), jax.config.jax_explicit_x64_dtypes
        keras.config.set_x64_mode("explicit_x64")
        try:
            yield
        finally:
            jax.config.update("jax_explicit_x64_dtypes", flag)
            keras.config.set_x64_mode(mode)

    def is_concrete(self, tensor: Any) -> bool:
        return isinstance(tensor, jax.Array) and not isinstance(tensor, jax.core.Tracer)

    def as_tensor(self, value: Any) -> Any:
        return value

    def shared(self, array: np.ndarray) -> Any:
        return jax.device_put(array)

    def differentiate(self, function: Callable[[list], tuple], primals: list) -> tuple[Any, list]:
        gradients, extra = jax.grad(function, has_aux=True)(primals)
        return extra, gradients

    def operations(self, function: Callable[[], Any], most: int) -> list[Operation]:
        traced = jax.make_jaxpr(function)()
        values = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
        seen, callers = [], set(stack_lines())
        for equation in traced.jaxpr.eqns[:most]:
            inputs = [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in equation.invars]
            variables = list(dict.fromkeys(atom for atom in equation.invars if not isinstance(atom, core.Literal)))
            single = traced.jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation])
            outputs = jax.core.eval_jaxpr(single, [], *(values[atom] for atom in variables))
            values.update(zip(equation.outvars, outputs, strict=True))
            name = str(equation.params.get("name") or equation.primitive.name).replace("_", "")
            frames = equation.source_info.traceback.frames if equation.source_info.traceback else []
            lines = [(frame.file_name, frame.line_num) for frame in frames]
            place = telling_line(lines, callers), passes_through_layer(lines, callers)
            seen.append(Operation(name, _numbers(inputs), _numbers(outputs), *place))
        return seen

    def multiply_adds(self, function: Callable[[], Any]) -> Counter[str]:
        return _multiply_adds(jax.make_jaxpr(function)().jaxpr)

    def lacks_kernel(self, error: BaseException) -> bool:
        """Never: every mode runs through XLA."""
        return False

    def compiled(self, function: Function) -> Function:
        return jax.jit(function)

    def unfused(self, function: Function) -> Function:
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

    def reshuffling(self, arrays: Any, batch_size: int, seed: int) -> None:
        return None

    def fresh_logs(self, model: keras.Model, train_step: Function) -> Function:
        def step(state: Any, data: Any) -> Any:
            # Otherwise an eager step compiles its loops and the loss scaler's branches anew at every call.
            with jax.disable_jit(bool(model.run_eagerly)):
                return train_step((*state[:3], jax.tree.map(jax.numpy.zeros_like, state[3])), data)

        return step

    def eager_train_step(self, model: keras.Model, batch: tuple) -> dict[str, Any]:
        groups = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        return model.train_step(tuple([variable.value for variable in group] for group in groups), batch)[0]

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


def _multiply_adds(program: core.Jaxpr) -> Counter[str]:
    counts: Counter[str] = Counter()
    for equation in program.eqns:
        if (kind := equation.primitive.name) in ("dot_general", "conv_general_dilated"):
            left, right, result = (atom.aval for atom in (*equation.invars, *equation.outvars))
            axes = equation.params["dimension_numbers"]
            if kind == "dot_general":
                terms = math.prod(left.shape[axis] for axis in axes[0][0])
            else:
                terms = right.size // right.shape[axes.rhs_spec[0]]
            spread = math.prod(equation.params.get("lhs_dilation", ()))  # The zeros of a transposed convolution.
            counts[jax.numpy.promote_types(left.dtype, right.dtype).name] += result.size * terms // spread
        for inner in core.jaxprs_in_params(equation.params):
            for dtype, count in _multiply_adds(inner).items():
                counts[dtype] += count * equation.params.get("length", 1)
    return counts


def _numbers(values: list[Any]) -> list[np.ndarray]:
    return [np.asarray(v) for v in values if jax.numpy.issubdtype(jax.numpy.result_type(v), jax.numpy.number)]
