"""Reads the dtypes, the outputs and the work off one forward pass."""

from mpexp.engine.subject import FirstPass
from mpexp.evidence import LayerDtypes, Work
from mpexp.keras_support import internals
from mpexp.keras_support.quantization import compute_name
from mpexp.keras_support.tensors import dtype_of, tensors_in, to_array
from mpexp.subject.capture import MODEL, Capture


def first_pass_of(capture: Capture, work: Work | None = None) -> FirstPass:
    runner, dtypes = capture.runner, []
    for where, layer in (runner.layers or {runner.model.name: runner.model}).items():
        call = capture.calls.get((where if runner.layers else MODEL, 0))
        outputs = [dtype_of(tensor) for tensor in tensors_in(call.outputs)] if call else []
        weights = [variable.dtype for variable in internals.own_variables(layer) if "float" in variable.dtype]
        variable, output = (next(iter(names), None) for names in (weights, outputs))
        is_leaf = not internals.sublayers(layer)
        dtypes.append(LayerDtypes(where, type(layer).__name__, compute_name(layer), variable, output, is_leaf))
    heads = [(capture.producer(output) or runner.model.name, output) for output in capture.outputs]
    return FirstPass(
        tuple(dtypes),
        capture.loss,
        {head: dtype_of(output) for head, output in heads},
        [(head, to_array(output)) for head, output in heads if dtype_of(output) != "string"],
        {name: variable.dtype for name, variable in runner.weights.items()},
        work,
    )
