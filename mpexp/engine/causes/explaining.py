"""Gives the mechanism behind an observed error, or says that no experiment shows one."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from mpexp.engine.causes.experiment import Cause, Experiment
from mpexp.engine.causes.trace import DRAW, Arrays, Operation, Trace
from mpexp.engine.causes.wording import mechanism_of, rounding_sentence
from mpexp.errors import raise_if_out_of_memory, summarise
from mpexp.observations import NO_CAUSE, Mechanism

Tracer = Callable[[bool], Trace]
"""Traces the same code on the candidate, if given True, or else on the reference."""

NO_EXPERIMENT = "No experiment shows which operation is the cause."


def explain(
    tracer: Tracer,
    observed: float,
    error_of: Callable[[Arrays], float] | None = None,
    *,
    ideal_kernels: bool = False,
    settings: Mapping[str, float] | None = None,
) -> Mechanism:
    """Its cause is `NO_CAUSE` unless an operation's own error explains the `observed` one. See `Experiment`."""
    try:
        trace, reference = tracer(True), tracer(False)
        cause = Experiment(trace.with_constants(reference), error_of, ideal_kernels).cause(observed)
        if cause:
            return _with_place(mechanism_of(cause, settings), cause)
        return (observed == math.inf and _first_not_finite(trace, reference)) or Mechanism(NO_CAUSE, NO_EXPERIMENT)
    except Exception as error:
        raise_if_out_of_memory(error)
        return Mechanism(NO_CAUSE, f"Its operations could not be examined. {summarise(error)}")


def last_rounding(trace: Trace) -> Mechanism | None:
    """Names the operation that rounds what a stage returns."""
    rounding = Experiment(trace).last_rounding()
    if rounding is None:
        return None
    return Mechanism("lost resolution", rounding_sentence(rounding), rounding.operation.site.source)


def _with_place(mechanism: Mechanism, cause: Cause) -> Mechanism:
    """A backward pass that is traced with the code around the layers is that code's doing."""
    layer = cause.rounding.operation.site.layer
    mechanism = replace(mechanism, before=((layer, mechanism),) if layer else ())
    if cause.site.backward and cause.site.layer:
        return replace(mechanism, source=cause.site.caller or mechanism.source)
    return replace(mechanism, where=cause.site.layer)


def _first_not_finite(trace: Trace, reference: Trace) -> Mechanism | None:
    """No rounding explains it, but the place is seen. An operation that does the same in float32 is passed over."""

    def mark(of: Trace, operation: Operation) -> tuple:
        count = sum(int((~np.isfinite(of.values[number])).sum()) for number in operation.outputs)
        return operation.name, operation.site.source, count

    shared = Counter(mark(reference, operation) for operation in reference.operations)
    for operation in trace.leading_to_results().operations:
        found = mark(trace, operation)
        if found[-1] and not shared[found]:
            is_drawn = any(trace.names.get(number) == DRAW for number in operation.inputs)
            detail = f"The first value that is not finite comes from `{operation.name}`"
            detail += f", which reads {DRAW}." if is_drawn else "."
            detail += " No experiment shows why."
            return Mechanism(NO_CAUSE, detail, operation.site.source, operation.site.layer)
    return None
