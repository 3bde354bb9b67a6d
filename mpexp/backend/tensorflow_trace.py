"""Traces TensorFlow's eager operations."""

import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from mpexp.backend.tensorflow_taps import op_callback
from mpexp.backend.tracing import LABELS, Recorder, Seen
from mpexp.engine.causes.trace import DRAW, Arrays, Site, Trace
from mpexp.formats.floats import is_narrow
from mpexp.keras_support.internals import replaced
from mpexp.parts.sources import stack_lines

UPDATES = {"AssignAddVariableOp": ("add", np.add, np.subtract), "AssignSubVariableOp": ("sub", np.subtract, np.add)}
NAMES = {"realdiv": "div", "unsortedsegmentsum": "segmentsum"}


def trace(function: Callable[[], list[Any]], named: Sequence[tuple[Any, str]]) -> Trace:
    try:
        with _inside_functions():
            return _Tracer(named).run(function)
    except tf.errors.OpError:  # A compiled function may stand in for a kernel that this device lacks.
        return _Tracer(named).run(function)


class _Tracer:
    def __init__(self, named: Sequence[tuple[Any, str]]) -> None:
        self._recorder = Recorder({id(tensor): name for tensor, name in named})
        self._forward: dict[str, list[tuple[set[int], Site]]] = {}
        self._written: list[Hashable] = []
        self._is_noting = False

    def run(self, function: Callable[[], list[Any]]) -> Trace:
        with op_callback(self._note):
            results = function()
        return self._recorder.finish(list(map(_seen, results)))

    def _note(self, kind: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is None and not self._recorder.is_full and not self._is_noting:
            self._is_noting = True  # Reading a value runs operations too.
            try:
                self._record(kind, inputs, attrs, outputs)
            finally:
                self._is_noting = False

    def _record(self, kind: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        inputs, outputs = tf.nest.flatten(inputs), tf.nest.flatten(outputs or ())
        definition = op_def_registry.get(kind)
        if DRAW in LABELS or "Random" in kind:
            self._recorder.add_draw([_seen(tensor) for tensor in outputs if _is_numeric(tensor)])
        elif kind.endswith("VariableOp"):
            self._note_variable(kind, inputs, outputs)
        elif kind != "_EagerConst" and definition and not definition.is_stateful:
            if not all(map(_is_numeric, (*inputs, *outputs))):
                return
            name = kind.removesuffix("V2").lower()
            wide = partial(_run_wide, kind, _widened(attrs or (), definition), len(outputs))
            site = self._site(kind, (*inputs, *outputs))
            self._recorder.add(
                NAMES.get(name, name), list(map(self._operand, inputs)), list(map(_seen, outputs)), wide, site
            )

    def _operand(self, tensor: Any) -> Seen:
        """An operation that is handed a variable reads it unseen, so such a value is known only by its content."""
        seen = _seen(tensor)
        for key in () if self._recorder.latest(seen.key) else reversed(self._written):
            variable = self._recorder.latest(key)
            if variable and variable.array.dtype == seen.array.dtype and np.array_equal(variable.array, seen.array):
                return variable
        return seen

    def _note_variable(self, kind: str, inputs: list[Any], outputs: list[Any]) -> None:
        """A variable counts as a tensor that holds whatever was last written to it."""
        handle, tensor = inputs[0], (*inputs, *outputs)[-1]
        if not _is_numeric(tensor):
            return
        value = _seen(tensor)
        variable = Seen(id(handle), value.array, handle)
        if kind != "ReadVariableOp":
            self._written = [*(key for key in self._written if key != variable.key), variable.key]
        if kind == "ReadVariableOp":
            self._recorder.add_copy(variable, value)
        elif kind == "AssignVariableOp":
            self._recorder.add_copy(value, variable)
        elif kind in UPDATES:
            self._note_update(kind, variable, value)

    def _note_update(self, kind: str, variable: Seen, change: Seen) -> None:
        name, update, undo = UPDATES[kind]
        after = _array(tf.raw_ops.ReadVariableOp(resource=variable.tensor, dtype=change.tensor.dtype)).copy()
        # Where the trace has not seen the variable yet, its value before is known to within a rounding.
        before = self._recorder.latest(variable.key) or Seen(None, np.asarray(undo(after, change.array)))
        outputs = [variable._replace(array=after)]
        self._recorder.add(
            name, [before, change], outputs, lambda pair: [np.asarray(update(*pair))], self._site(kind, ())
        )

    def _site(self, kind: str, tensors: tuple) -> Site:
        """In a backward pass, it is that of the latest forward operation that fits what the tape kept."""
        site = self._recorder.site(stack_lines(), LABELS)
        frames = (frame for frame, _ in traceback.walk_stack(None))
        taped = next((frame.f_locals for frame in frames if frame.f_code.co_name == "_gradient_function"), None)
        if taped is None:
            self._forward.setdefault(kind, []).append((set(map(id, tensors)), site))
            return site
        kept = {id(tensor) for tensor in (*(taped["inputs"] or ()), *(taped["outputs"] or ()))}
        earlier = self._forward.get(taped["op_name"], [])[::-1]
        _, forward = max(earlier, key=lambda one: len(kept & one[0]), default=(None, site))
        return replace(forward, backward=True, caller=site.caller, stack=hash((forward.stack, site.stack)))


@contextmanager
def _inside_functions() -> Iterator[None]:
    """Runs compiled functions eagerly. Keras compiles a float16 mean so that it adds up in float32."""

    def wrap(mean: Callable[..., Any]) -> Callable[..., Any]:
        def wide(values: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(values, "dtype", None) != tf.float16:
                return mean(values, *args, **kwargs)
            return tf.cast(mean(tf.cast(values, tf.float32), *args, **kwargs), tf.float16)

        return wide

    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with replaced(tf, "reduce_mean", wrap):
            yield
    finally:
        tf.config.run_functions_eagerly(before)


def _is_numeric(tensor: Any) -> bool:
    return isinstance(tensor, tf.__internal__.EagerTensor) and (tensor.dtype.is_numeric or tensor.dtype.is_bool)


def _seen(tensor: Any) -> Seen:
    return Seen(id(tensor), _array(tensor), tensor)


def _array(tensor: Any) -> np.ndarray:
    """NumPy cannot read a bfloat16 scalar in place."""
    return np.asarray(tensor if tensor.shape.rank else tensor.numpy())


def _widened(attrs: tuple, definition: Any) -> tuple:
    types = {attribute.name for attribute in definition.attr if attribute.type == "type"}
    widened: list[Any] = []
    for name, value in zip(attrs[::2], attrs[1::2], strict=True):
        if value is not None and name in types:
            dtype = tf.as_dtype(value)
            widened += [name, (tf.float32 if is_narrow(dtype.name) else dtype).as_datatype_enum]
        elif value is not None:
            widened += [name, value]
    return tuple(widened)


def _run_wide(kind: str, attrs: tuple, count: int, arrays: Arrays) -> Arrays:
    results = execute.quick_execute(kind, count, list(map(tf.constant, arrays)), attrs, context.context())
    return list(map(_array, results))
