"""The experiment that finds a cause, on traces that NumPy records."""

import math

import numpy as np
import pytest

from mpexp.engine.causes.explaining import explain, last_rounding
from mpexp.engine.causes.scaling import find_mistake
from mpexp.engine.causes.trace import Operation, Site, Trace
from mpexp.observations import NO_CAUSE

FUNCTIONS = {"sub": np.subtract, "mul": np.multiply, "div": np.divide, "ids": lambda x: x.astype("int32")}
ROWS = np.random.default_rng(0).uniform(1, 2, 256)


def traced(program, x, dtype):
    """Each line is a function's name and its operands: a constant, `x`, or an earlier line's number in a tuple."""
    values, operations, results = [np.asarray(x, "float16").astype(dtype)], [], {}
    for line, (name, *operands) in enumerate(program, 1):
        inputs = []
        for operand in operands:
            if isinstance(operand, float):
                values.append(np.array(operand).astype(dtype))
            inputs.append(
                0 if operand == "x" else results[operand[0]] if isinstance(operand, tuple) else len(values) - 1
            )
        function = FUNCTIONS.get(name) or getattr(np, name)
        values.append(np.asarray(function(*(values[number] for number in inputs))))
        results[line] = len(values) - 1
        wide = lambda arrays, function=function: [np.asarray(function(*arrays))]  # noqa: E731
        operations.append(Operation(name, tuple(inputs), (results[line],), wide, Site(f"net.py:{line}")))
    return Trace(values, operations, (len(values) - 1,))


def cause_of(program, x=ROWS, observed=0.1):
    with np.errstate(all="ignore"):
        return explain(lambda narrow: traced(program, x, "float16" if narrow else "float32"), observed)


@pytest.mark.parametrize(
    ("program", "observed", "cause", "line", "words"),
    [
        (
            [("mul", "x", 300.0), ("square", (1,)), ("sqrt", (2,))],
            math.inf,
            "overflow",
            2,
            "`square` of values up to 59",
        ),
        ([("mul", "x", 1e-4), ("square", (1,)), ("sqrt", (2,))], 0.1, "underflow", 2, "round to zero"),
        (
            [("mul", "x", 0.0), ("add", (1,), 1e-9), ("log", (2,))],
            math.inf,
            "underflow",
            2,
            "1e-09, which underflows to 0",
        ),
        ([("mul", "x", 0.0), ("mul", (1,), 1e9)], math.inf, "overflow", 2, "Multiplied by zero"),
        ([("tanh", "x"), ("add", (1,), 1000.0), ("sub", (2,), 1000.0)], 0.1, "cancellation", 2, "In line 3, `sub`"),
        ([("tanh", "x"), ("cumsum", (1,)), ("sin", (2,))], 0.1, "lost resolution", 2, "`cumsum` of values near 0.89"),
        ([("add", "x", 3000.0), ("ids", (1,))], 1e-4, "lost resolution", 1, "`add` of values near"),
        ([("power", 0.9999, "x"), ("sub", 1.0, (1,))], 0.1, "cancellation", 1, "0.9999, which float16 rounds to 1"),
    ],
)
def test_the_first_operation_whose_own_error_explains_it_is_named(program, observed, cause, line, words):
    found = cause_of(program, observed=observed)
    assert (found.cause, words in found.detail) == (cause, True), found
    assert found.source == f"net.py:{line}"


def test_an_overflow_that_does_no_harm_is_passed_over():
    program = [("mul", "x", 30.0), ("exp", (1,)), ("minimum", (2,), 1.0), ("add", "x", 1000.0), ("sub", (4,), 1000.0)]
    assert cause_of([*program, ("mul", (3,), (5,))]).source == "net.py:4"


def test_plain_rounding_explains_no_large_error():
    assert cause_of([("tanh", "x"), ("square", (1,))]).cause == NO_CAUSE


def test_what_is_not_finite_without_any_rounding_gets_a_place_but_no_cause():
    def tracer(narrow):
        return traced([("log", "x")], [0.0 if narrow else 1.0], "float16" if narrow else "float32")

    with np.errstate(all="ignore"):
        found = explain(tracer, math.inf, lambda results: 0.0 if np.isfinite(results[0]).all() else math.inf)
    assert (found.cause, found.source, "`log`" in found.detail) == (NO_CAUSE, "net.py:1", True)


def test_a_trace_that_fails_says_so():
    def tracer(_):
        raise LookupError("no graph")

    found = explain(tracer, 1.0)
    assert (found.cause, "no graph" in found.detail) == (NO_CAUSE, True)


def test_the_last_rounding_is_that_of_the_last_computation_and_not_of_a_move():
    found = last_rounding(traced([("tanh", "x"), ("cumsum", (1,)), ("flip", (2,))], ROWS, "float16"))
    assert (found.source, found.detail.startswith("`cumsum`")) == ("net.py:2", True)


@pytest.mark.parametrize(
    ("rest", "line", "words"),
    [
        ([("negative", (1,))], None, None),
        ([("add", (1,), "x"), ("negative", (2,))], 2, "`add` mixes"),
        ([("sign", (1,))], 2, "do not grow"),
        ([("square", (1,))], 2, "power of 2"),
    ],
)
def test_the_line_that_mishandles_a_loss_scale(rest, line, words):
    found = find_mistake(*(traced([("mul", "x", scale), *rest], ROWS, "float32") for scale in (1.0, 16.0)), 16.0)
    assert found is None if line is None else (words in found[0], found[1]) == (True, f"net.py:{line}")
