"""Whether a model that was compiled for one seed of a sweep can serve the next."""

import json

import keras
import numpy as np

from mpexp.errors import raise_if_out_of_memory
from mpexp.evidence import State
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import as_tensors, flat, tensors_in
from mpexp.subject.runner import Runner


def description_of(model: keras.Model) -> str | None:
    """Gives None for a model whose compiled steps cannot be told to serve another seed. It is then compiled anew."""
    if internals.has_own_step(model):
        return None
    try:
        return json.dumps(keras.saving.serialize_keras_object(model), default=repr)
    except Exception as error:
        raise_if_out_of_memory(error)
        return None


def compute_alike(earlier: Runner, fresh: Runner, state: State) -> bool:
    """A seed may have entered a constant, such as a random projection, which no description shows."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(as_tensors(fresh.feed.schedule[0]))

    def results(runner: Runner, training: bool) -> np.ndarray:
        runner.load(state)
        model = runner.model
        with keras.StatelessScope([(variable, variable.value) for variable in model.variables], collect_losses=True):
            outputs = model(x, training=training)
            loss = internals.compute_loss(model, x, y, outputs, sample_weight, training) if runner.feed.trains else None
        return flat(tensors_in((outputs, loss)))

    try:
        return all(np.array_equal(results(earlier, mode), results(fresh, mode)) for mode in (True, False))
    except Exception as error:
        raise_if_out_of_memory(error)
        return False
