"""Traces JAX's primitives, by running a function's program one equation at a time."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mpexp.backend.jax_taps import jaxprs_in_params
from mpexp.backend.tracing import Recorder, Seen
from mpexp.engine.causes.trace import DRAW, Arrays, Trace
from mpexp.formats.floats import is_narrow

LABEL = "mpexp_label_"
CONTROL_FLOW = ("scan", "while", "cond")
SCATTER_ADD = "scatter-add"
"""It is one operation, although it holds its addition as a program."""
NAMES = {
    "convertelementtype": "cast",
    "dotgeneral": "matmul",
    "convgeneraldilated": "conv2d",
    "reducesum": "sum",
    "reduceprod": "prod",
    SCATTER_ADD: "segmentsum",
    "logistic": "sigmoid",
    "addany": "add",
}
"""What the other backends call them."""


def labelled(label: str) -> AbstractContextManager[Any]:
    return jax.named_scope(LABEL + label.encode().hex())


def trace(function: Callable[[], list[Any]], named: Sequence[tuple[Any, str]]) -> Trace:
    with jax.disable_jit():  # This unrolls the loops.
        program = jax.make_jaxpr(function)()
    recorder = Recorder({id(tensor): name for tensor, name in named})
    results = _run(program.jaxpr, program.consts, [], recorder, None)
    return recorder.finish(list(map(_seen, results)))


def _run(program: core.Jaxpr, consts: list, arguments: list, recorder: Recorder, outer: Any) -> list[Any]:
    """The equations inside a call, such as one with a gradient of its own, take the place of the `outer` one."""
    values = dict(zip((*program.constvars, *program.invars), (*consts, *arguments), strict=True))

    def read(atom: Any) -> Any:
        return np.array(atom.val, atom.aval.dtype) if isinstance(atom, core.Literal) else values[atom]

    for equation in program.eqns:
        inputs, inner = list(map(read, equation.invars)), list(jaxprs_in_params(equation.params))
        if len(inner) == 1 and equation.primitive.name not in CONTROL_FLOW and _takes(inner[0], inputs):
            outputs = _run(inner[0], [], inputs, recorder, outer or equation)
        else:
            outputs = _evaluate(program, equation, inputs)
            if not inner or equation.primitive.name == SCATTER_ADD:
                _record(equation, inputs, outputs, recorder, (outer or equation).source_info)
        values.update(zip(equation.outvars, outputs, strict=True))
        if recorder.is_full:
            return []
    return list(map(read, program.outvars))


def _takes(program: core.Jaxpr, inputs: list[Any]) -> bool:
    return len(program.invars) == len(inputs) and not program.constvars and bool(program.eqns)


def _evaluate(program: core.Jaxpr, equation: Any, inputs: list[Any]) -> list[Any]:
    pairs = zip(equation.invars, inputs, strict=True)
    given = {atom: value for atom, value in pairs if not isinstance(atom, core.Literal)}
    single = program.replace(constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation])
    return jax.core.eval_jaxpr(single, [], *given.values())


def _record(equation: Any, inputs: list[Any], outputs: list[Any], recorder: Recorder, origin: Any) -> None:
    scopes, name = str(origin.name_stack), equation.primitive.name.replace("_", "")
    labels = [bytes.fromhex(label).decode() for label in re.findall(f"{LABEL}([0-9a-f]+)", scopes)]
    if not all(map(_is_numeric, outputs)):
        return
    if DRAW in labels or name in ("randombits", "bitcastconverttype"):
        recorder.add_draw(list(map(_seen, outputs)))
    elif all(map(_is_numeric, inputs)):
        lines = [(frame.file_name, frame.line_num) for frame in (origin.traceback.frames if origin.traceback else [])]
        name = "square" if equation.params.get("y") == 2 else NAMES.get(name, name)
        site = recorder.site(lines, labels, "transpose(" in scopes)
        recorder.add(name, list(map(_seen, inputs)), list(map(_seen, outputs)), partial(_run_wide, equation), site)


def _is_numeric(value: Any) -> bool:
    return not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended) and value.dtype != jax.dtypes.float0


def _seen(value: Any) -> Seen:
    return Seen(id(value), np.asarray(value), value)


def _run_wide(equation: Any, arrays: Arrays) -> Arrays:
    params = {
        name: np.dtype("float32") if isinstance(value, np.dtype) and is_narrow(value) else value
        for name, value in equation.params.items()
    }
    if "precision" in params:  # It may name an algorithm for half-precision operands.
        params["precision"] = None
    if equation.primitive.name == SCATTER_ADD:
        params["update_jaxpr"] = jax.make_jaxpr(jax.lax.add)(*np.zeros(2, arrays[0].dtype)).jaxpr
    results = equation.primitive.bind(*arrays, **params)
    return list(map(np.asarray, results if equation.primitive.multiple_results else [results]))
