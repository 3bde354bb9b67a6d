"""The JAX backend."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import jax
import keras
import numpy as np
from jax._src.lax import lax as lowerings
from jax.extend import core

from mpexp.backend.observed import Operation, StepGradients, by_slot, measure_gradients, optimizers_of, user_line
from mpexp.keras_internals import optimizer_weights, replaced

VERSION = jax.__version__
EXECUTIONS = ("xla", "eager")
GPU_FIX = 'Install the CUDA libraries with pip install "jax[cuda12]", and check CUDA_VISIBLE_DEVICES.'
LOG_KEY = "mpexp_gradients"

recheck = None
"""Eager JAX already runs XLA's kernels, so there is nothing to recheck."""


def first_gpu() -> tuple[str, tuple[int, int] | None] | None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = jax.devices()[0]
    if device.platform != "gpu":
        return None
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    return device.device_kind, (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None


def placement(kind: str) -> AbstractContextManager:
    return jax.default_device(jax.devices(kind)[0])


def exact_float32() -> AbstractContextManager:
    return jax.default_matmul_precision("highest")


@contextmanager
def standing_in() -> Iterator[set[str]]:
    """Lets a CPU run what JAX only offers on a GPU, and collects a caution for each such thing."""
    cautions: set[str] = set()

    def wrap(handle: Callable[..., tuple]) -> Callable[..., tuple]:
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


def take_peak_memory() -> int | None:
    """None, because JAX cannot reset its peak, so it would belong to whichever run needed most."""
    return None


def is_concrete(tensor: Any) -> bool:
    return isinstance(tensor, jax.Array) and not isinstance(tensor, jax.core.Tracer)


def as_tensor(value: Any) -> Any:
    return value


def lacks_kernel(error: BaseException) -> bool:
    """Never: every mode runs through XLA."""
    return False


def differentiate(function: Callable[[list], tuple], primals: list) -> tuple[Any, list]:
    """For a `function` that returns a scalar and a by-product: the by-product, and the scalar's gradients."""
    gradients, extra = jax.grad(function, has_aux=True)(primals)
    return extra, gradients


class GradientTap:
    """Measures gradients where they reach the optimizer, and carries them out of the step in its logs."""

    def __init__(self, model: keras.Model, weights: list[keras.Variable]) -> None:
        self._model = model
        self._slots = {id(weight): slot for slot, weight in enumerate(weights)}
        self._blank = np.array([0.0] * len(weights) + [1.0, 0.0], np.float32)
        self._traced: Any = self._blank
        self._latest: Any = self._blank
        self._skips_in_group: list[int] = []
        self.updates: set[tuple[int, ...]] = set()
        self._hooks = ExitStack()
        self._hooks.enter_context(replaced(model, "train_step", self._logging))
        for optimizer in optimizers_of(model):
            self._hooks.enter_context(replaced(optimizer, "stateless_apply", self._observed))

    def read(self) -> StepGradients:
        values = np.asarray(self._latest)
        skipped = int(values[-1])
        if self._model.steps_per_execution > 1:
            jax.effects_barrier()
            skipped = sum(self._skips_in_group)
            self._skips_in_group.clear()
        return StepGradients(values[:-2], float(values[-2]), skipped)

    def attach(self) -> None:
        """Call after each `make_train_function`."""
        train_function = self._model.train_function

        def without_record(state: Any, iterator: Any) -> Any:
            logs, state = train_function(state, iterator)
            self._latest = logs.pop(LOG_KEY)
            return logs, state

        self._model.train_function = without_record

    def close(self) -> None:
        self._hooks.close()

    def _logging(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        def step(state: Any, data: Any) -> Any:
            self._traced = jax.numpy.asarray(self._blank)
            logs, state = train_step(state, data)
            traced, self._traced = self._traced, self._blank
            if self._model.steps_per_execution > 1:
                # Only the last logs of a group of steps come out.
                jax.debug.callback(lambda count: self._skips_in_group.append(int(count)), traced[-1])
            return {**logs, LOG_KEY: traced}, state

        return step

    def _observed(self, apply: Callable[..., Any]) -> Callable[..., Any]:
        optimizer = apply.__self__  # type: ignore[attr-defined]

        def observed(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            weights = optimizer_weights(optimizer)
            if given := by_slot(grads, weights, self._slots):
                self.updates.add(tuple(given))
                with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables, strict=True))):
                    norms, scale, skipped = measure_gradients(optimizer, list(given.values()))
                record = jax.numpy.asarray(self._traced)
                self._traced = record.at[np.array(list(given))].set(norms).at[-2].set(scale).at[-1].add(skipped)
            return apply(optimizer_variables, grads, trainable_variables)

        return observed


def fresh_logs(model: keras.Model, train_step: Callable[..., Any]) -> Callable[..., Any]:
    """A training step that logs its own loss instead of the running mean."""

    def step(state: Any, data: Any) -> Any:
        # Otherwise an eager step compiles its loops and the loss scaler's branches anew at every call.
        with jax.disable_jit(bool(model.run_eagerly)):
            return train_step((*state[:3], jax.tree.map(jax.numpy.zeros_like, state[3])), data)

    return step


def feed(model: keras.Model, batches: keras.utils.PyDataset) -> Any:
    """What to give `fit` and `evaluate` as their data."""
    return batches


def eager_train_step(model: keras.Model, batch: tuple) -> dict[str, Any]:
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    return model.train_step(tuple([variable.value for variable in group] for group in groups), batch)[0]


def unfused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function` to round after every operation, which XLA otherwise omits inside a fusion."""
    return jax.jit(function, compiler_options={"xla_allow_excess_precision": False})


def mapped(function: Callable[..., list], execution: str) -> Callable[..., list]:
    """`function` on each row of some NumPy arrays in turn, in one of `EXECUTIONS`. The results are stacked."""

    def eager(*columns: Any) -> list:
        rows = [function(*row) for row in zip(*columns, strict=True)]
        return [np.stack(results) for results in zip(*rows, strict=True)]

    loop = eager if execution == "eager" else jax.jit(lambda *columns: jax.lax.map(lambda row: function(*row), columns))
    # JAX narrows a float64 array unless its dtype is named.
    return lambda *arrays: loop(*(jax.numpy.asarray(array, array.dtype) for array in arrays))


@contextmanager
def allow_float64() -> Iterator[None]:
    """Otherwise Keras and JAX both compute in float32 when asked for float64."""
    mode, flag = keras.config.x64_mode(), jax.config.jax_explicit_x64_dtypes
    keras.config.set_x64_mode("explicit_x64")
    try:
        yield
    finally:
        jax.config.update("jax_explicit_x64_dtypes", flag)
        keras.config.set_x64_mode(mode)


def operations(function: Callable[[], Any], most: int) -> list[Operation]:
    """The first primitives that `function` runs."""
    traced = jax.make_jaxpr(function)()
    values = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    seen = []
    for equation in traced.jaxpr.eqns[:most]:
        inputs = [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in equation.invars]
        variables = list(dict.fromkeys(atom for atom in equation.invars if not isinstance(atom, core.Literal)))
        single = traced.jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation])
        outputs = jax.core.eval_jaxpr(single, [], *(values[atom] for atom in variables))
        values.update(zip(equation.outvars, outputs, strict=True))
        name = str(equation.params.get("name") or equation.primitive.name).replace("_", "")
        frames = equation.source_info.traceback.frames if equation.source_info.traceback else []
        source = user_line((frame.file_name, frame.line_num) for frame in frames)
        seen.append(Operation(name, _numbers(inputs), _numbers(outputs), source))
    return seen


def _numbers(values: list[Any]) -> list[np.ndarray]:
    return [np.asarray(v) for v in values if jax.numpy.issubdtype(jax.numpy.result_type(v), jax.numpy.number)]
