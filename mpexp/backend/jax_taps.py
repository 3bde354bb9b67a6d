"""Measuring inside JAX's training step, also under `keras.distribution`."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from mpexp.backend import gradients
from mpexp.backend.packing import Packing
from mpexp.backend.probes import CAST, MAGNITUDES, OUTPUT, Probes, Sighting, growing_kind, half_tensors
from mpexp.backend.protocol import Around, Copy, Function, StepGradients
from mpexp.formats.floats import HALF
from mpexp.keras_support.internals import optimizer_weights, replaced
from mpexp.keras_support.paths import trained_paths

LOG_KEY = "mpexp_gradients"
SCOPE = "mpexp_layer_"
_trace_state, jaxprs_in_params = (
    getattr(core, name, None) or getattr(jax.core, name) for name in ("get_opaque_trace_state", "jaxprs_in_params")
)
"""JAX 0.8 has them in `jax.core`."""


class LogsTap:
    """Carries its record out of the step in its logs."""

    def __init__(self, model: keras.Model, tiny: float | None) -> None:
        self._model, self._tiny, self.weights = model, tiny, trained_paths(model)
        self._slots = {id(weight): slot for slot, weight in enumerate(self.weights.values())}
        self._blank = gradients.blank_record(len(self.weights), tiny)
        self._traced: Any = self._blank
        self._latest: Any = self._blank
        self._trace: Any = None
        self._sends = self._grouped = False
        self._held = self._blank.copy()
        self._sent: list[tuple[np.ndarray, np.ndarray]] = []
        self.updates: set[tuple[int, ...]] = set()
        self._hooks = ExitStack()
        self._hooks.enter_context(replaced(model, "train_step", self._logging))
        self._hooks.enter_context(gradients.hooked_optimizers(model, "stateless_apply", self._observed))

    def read(self) -> StepGradients:
        record = np.asarray(self._latest)
        skipped = int(record[1])
        if self._sends:
            jax.effects_barrier()
            for places, values in self._sent:
                self._held[places], skipped = values, skipped + int(values[1])
            self._sent.clear()
            record = np.where(record != self._blank, record, self._held)
        return gradients.read_record(record, skipped, self._tiny)

    def read_later(self) -> Callable[[], StepGradients]:
        if self._sends:  # What is sent does not say which step it is from.
            step = self.read()
            return lambda: step
        record = self._latest
        return lambda: self._unpack(np.asarray(record))

    def _unpack(self, record: np.ndarray) -> StepGradients:
        return gradients.read_record(record, int(record[1]), self._tiny)

    def attach(self) -> None:
        train_function, self._grouped = self._model.train_function, self._model.steps_per_execution > 1

        def without_record(state: Any, iterator: Any) -> Any:
            logs, state = train_function(state, iterator)
            self._latest = logs.pop(LOG_KEY)
            return logs, state

        self._model.train_function = without_record

    def close(self) -> None:
        self._hooks.close()

    def _logging(self, train_step: Function) -> Function:
        def step(state: Any, data: Any) -> Any:
            self._traced, self._trace = jnp.asarray(self._blank), _trace_state()
            logs, state = train_step(state, data)
            traced, self._traced, self._trace = self._traced, self._blank, None
            return {**logs, LOG_KEY: traced}, state

        return step

    def _observed(self, apply: Function) -> Function:
        optimizer = apply.__self__  # type: ignore[attr-defined]

        def scale_in(values: Any) -> Any:
            with keras.StatelessScope(list(zip(optimizer.variables, values, strict=True))):
                return gradients.loss_scale(optimizer)

        def observed(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            result = apply(optimizer_variables, grads, trainable_variables)
            given = gradients.by_slot(grads, optimizer_weights(optimizer), self._slots)
            if given:
                self.updates.add(tuple(given))
                scale, places = scale_in(optimizer_variables), gradients.places_of(list(given), self._tiny)
                rows = gradients.measure_gradients(list(given.values()), scale, self._tiny)
                skipped = gradients.was_skipped(rows, scale, scale_in(result[1]))
                self._write(places, jnp.concatenate([jnp.stack([scale, skipped]), rows.ravel()]))
            return result

        return observed

    def _write(self, places: np.ndarray, values: Any) -> None:
        # No value can leave a branch of `cond`, and only the last logs of a group of steps come out.
        if self._grouped or _trace_state() != self._trace:
            self._sends = True
            jax.debug.callback(lambda sent: self._sent.append((places, np.asarray(sent))), values)
        else:
            self._traced = self._traced.at[places].set(values.at[1].add(self._traced[1]))


def probed(train_step: Function, probes: Probes) -> Function:
    """Traces the step, and has it return some of its intermediate values too. It computes what it did."""

    def step(state: Any, data: Any) -> Any:
        layers: list[keras.Layer] = []

        def call(layer: keras.Layer, run: Callable[[], Any]) -> Any:
            layers.append(layer)
            with jax.named_scope(f"{SCOPE}{len(layers) - 1}"):
                outputs = run()
                for tensor in half_tensors(outputs):
                    if isinstance(tensor, jax.Array):
                        checkpoint_name(tensor, SCOPE)  # Leaves a mark in the program.
            return outputs

        with probes.following(call):
            traced, shapes = jax.make_jaxpr(lambda *given: train_step(*given), return_shape=True)(state, data)
        program, weights = traced.jaxpr, len(jax.tree.leaves(state))
        sightings = list(_sightings(program, layers, set(program.invars[:weights])))
        slots = probes.arrange(sightings, lambda variable: variable.aval.dtype.name)
        chosen, count = [variable for variable in slots if variable is not None], len(program.outvars)
        extended = program.replace(outvars=[*program.outvars, *chosen])
        results = jax.core.eval_jaxpr(extended, traced.consts, *jax.tree.leaves((state, data)))
        logs, state = jax.tree.unflatten(jax.tree.structure(shapes), results[:count])
        values = dict(zip(chosen, results[count:], strict=True))
        return {**logs, MAGNITUDES: _magnitudes([values.get(variable) for variable in slots])}, state

    return step


def probed_eagerly(train_step: Function, probes: Probes) -> Function:
    """Probes a step that runs eagerly. It has no program to look into, so it sees only what the layers return."""

    def step(state: Any, data: Any) -> Any:
        sightings: list[Sighting] = []

        def call(layer: keras.Layer, run: Callable[[], Any]) -> Any:
            outputs = run()
            values = (jax.lax.stop_gradient(one) for one in half_tensors(outputs) if isinstance(one, jax.Array))
            sightings.extend(Sighting(layer, OUTPUT, one) for one in values if not isinstance(one, jax.core.Tracer))
            return outputs

        with probes.following(call):
            logs, state = train_step(state, data)
        return {**logs, MAGNITUDES: _magnitudes(probes.arrange(sightings))}, state

    return step


def _sightings(program: core.Jaxpr, layers: list[keras.Layer], weights: set[core.Var]) -> Iterator[Sighting]:
    """Yields the tensors of the forward pass that could be probed, outside loops and branches."""
    for equation in program.eqns:
        scopes = str(equation.source_info.name_stack)
        if "transpose(" in scopes:
            continue
        found = re.findall(rf"{SCOPE}(\d+)", scopes)
        if not found or not equation.outvars:
            continue
        layer, result = layers[int(found[-1])], equation.outvars[0]
        name = str(equation.params.get("name") or equation.primitive.name)
        operands = [atom for atom in equation.invars if not isinstance(atom, core.Literal)]
        if name == SCOPE and operands:
            yield Sighting(layer, OUTPUT, operands[0])
        elif operands and str(getattr(result.aval, "dtype", None)) in HALF:
            kind = growing_kind(layer, name.replace("_", ""), [atom.aval.shape for atom in equation.invars])
            narrows = operands[0] not in weights and str(operands[0].aval.dtype) in ("float32", "float64")
            if kind and (kind != CAST or narrows):
                yield Sighting(layer, kind, result)


def _magnitudes(tensors: list[Any | None]) -> Any:
    return jnp.array([0.0 if one is None else _largest(one) for one in tensors], "float32")


def _largest(tensor: Any) -> Any:
    # A CPU reduces float16 faster as it is, and bfloat16 faster as float32.
    values = tensor.astype("float32") if tensor.dtype == "bfloat16" else tensor
    return jnp.max(jnp.abs(values), initial=0).astype("float32")


class StateStepper:
    """During an epoch the variables are empty, and their values are in the state that passes from step to step."""

    def __init__(self, model: keras.Model, make: Callable[[], None], around: Around) -> None:
        self._model, size, compiles = model, model.steps_per_execution, model.jit_compile
        model.steps_per_execution = 1
        try:
            make()
        finally:
            model.steps_per_execution = size
        single = model.train_function
        self._state: Any = None

        def run(batch: Any) -> Any:
            logs, self._state = single(self._state, iter([batch]))
            return logs

        def step(state: Any, batch: Any) -> Any:
            self._state = state
            return around(batch, lambda: run(batch)), self._state

        # Keras then splits a group of steps in Python.
        model.jit_compile = False
        with replaced(model, "train_step", lambda _: step):
            model.make_train_function(force=True)
        model.jit_compile = compiles

    def copier(self, variables: list[keras.Variable]) -> Callable[[], Copy]:
        model, packing = self._model, Packing(variables)
        groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
        known = {id(one): (group, index) for group, members in enumerate(groups) for index, one in enumerate(members)}
        places = [(variable, known.get(id(variable))) for variable in variables]
        pack = jax.jit(lambda values: packing.pack(values, jnp.copy, jnp.concatenate))

        def copy() -> Copy:
            # A step reuses the memory of the state that it is given.
            packed = places and pack([self._state[at[0]][at[1]] if at else one.value for one, at in places])
            return lambda: packing.unpack(list(map(np.asarray, packed)))

        return copy

    def to_array(self, tensor: Any) -> np.ndarray:
        return keras.ops.convert_to_numpy(tensor)
