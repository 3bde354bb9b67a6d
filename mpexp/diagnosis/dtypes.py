"""The dtypes that a model really computes in."""

import numpy as np

from mpexp import keras_internals
from mpexp.diagnosis.capture import Pass
from mpexp.diagnosis.tensors import dtype_of, flat, tensors_in
from mpexp.evidence import LayerDtypes


def observe_dtypes(run: Pass) -> dict[str, object]:
    """The fields of `Evidence` that one forward pass settles."""
    trainee, dtypes = run.trainee, []
    for where, layer in (trainee.layers or {trainee.model.name: trainee.model}).items():
        call = run.calls.get((where if trainee.layers else "", 0))
        outputs = [dtype_of(tensor) for tensor in tensors_in(call.outputs)] if call else []
        weights = [variable.dtype for variable in keras_internals.own_variables(layer) if "float" in variable.dtype]
        leaf = not keras_internals.sublayers(layer)
        variable, output = (next(iter(names), None) for names in (weights, outputs))
        dtypes.append(LayerDtypes(where, type(layer).__name__, layer.compute_dtype, variable, output, leaf))
    values = flat(run.outputs)
    return {
        "dtypes": tuple(dtypes),
        "heads": {run.producer(output) or trainee.model.name: dtype_of(output) for output in run.outputs},
        "weight_dtypes": {name: variable.dtype for name, variable in trainee.variables.items() if variable.trainable},
        "non_finite_outputs": float(np.mean(~np.isfinite(values))) if values.size else None,
    }
