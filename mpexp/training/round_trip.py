"""Tells whether a model that was loaded from a file is the one that was saved."""

import re
import textwrap

import keras
import numpy as np

from mpexp import backend
from mpexp.errors import tolerated
from mpexp.keras_support import internals
from mpexp.keras_support.paths import layer_paths, recurrent_paths, variable_paths
from mpexp.training.batches import Batch, with_text_as_tensors
from mpexp.training.states import state_of

NOISE_FACTOR = 4
"""A device that sums in a varying order gives two runs of one model a distance. Two models may have this many."""
ROUNDOFFS = 2
"""Two compilations of one model may differ by this many roundoffs, since they may choose different kernels."""


class Original:
    """What a trained model computes, for one batch."""

    def __init__(self, model: keras.Model, batch: Batch, roundoff: float) -> None:
        self._roundoff = roundoff
        self._model, self._x = model, with_text_as_tensors(batch)[0]
        self._unseeded = keras.random.SeedGenerator(0)
        self._outputs: list[np.ndarray] = []
        with tolerated():  # Not every model can predict.
            first, second = self._predict(model), self._predict(model)
            self._noise = [distances.max(initial=0) for distances in map(_distances, first, second)]
            self._outputs = first

    def difference_from(self, loaded: keras.Model) -> str | None:
        """Says in a sentence how the loaded model differs from the original, or gives None if it does not."""
        if self._outputs:
            loaded.run_eagerly, loaded.jit_compile = self._model.run_eagerly, self._model.jit_compile
        outputs = self._predict(loaded) if self._outputs else []
        layers, twins = layer_paths(self._model), layer_paths(loaded).values()
        for (where, layer), twin in zip(layers.items(), twins, strict=False):
            is_immaterial = _is_container(layer) or (
                _takes_values_as_they_are(layer) and twin.compute_dtype == "float32"
            )
            if type(layer) is type(twin) and not is_immaterial and precision_of(layer) != precision_of(twin):
                return f"It would give {where} another dtype, {twin.dtype_policy.name} for {layer.dtype_policy.name}."
        if _shapes_of(self._model) != _shapes_of(loaded):
            return "It would have other weights. A get_config may leave out an argument."
        if not self._are_the_same(outputs):
            return "It would predict otherwise. A get_config may leave out an argument."
        return None

    def _are_the_same(self, outputs: list[np.ndarray]) -> bool:
        if [one.shape for one in outputs] != [one.shape for one in self._outputs]:
            return False
        for original, other, noise in zip(self._outputs, outputs, self._noise, strict=True):
            limit = NOISE_FACTOR * noise + ROUNDOFFS * self._roundoff * _sizes(original)
            if (_distances(original, other) > limit).any():
                return False
        return True

    def _predict(self, model: keras.Model) -> list[np.ndarray]:
        """Predicts with every random stream and recurrent state at zero, so that a model that samples draws alike."""
        weights = set(map(id, model.weights))
        streams = {name: one for name, one in variable_paths(model).items() if id(one) not in weights}
        changing = streams | recurrent_paths(model)
        before = state_of(changing)
        for variable in changing.values():
            variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
        internals.use_for_unseeded_draws(self._unseeded)
        self._unseeded.state.assign(np.zeros(2))
        backend.active().reseed(0)
        try:
            outputs = model.predict_on_batch(self._x)
        finally:
            for name, variable in changing.items():
                variable.assign(keras.ops.cast(before[name], variable.dtype))
        return [np.asarray(one) for one in keras.tree.flatten(outputs) if one is not None]


def precision_of(layer: keras.Layer) -> tuple[str, str, str | None]:
    return layer.compute_dtype, layer.variable_dtype, layer.quantization_mode


def _is_container(layer: keras.Layer) -> bool:
    """Tells whether the layer is a container of Keras's, such as Sequential.

    Those store no dtype if they only pass values on.
    """
    return type(layer).__module__.startswith("keras.") and bool(internals.sublayers(layer))


def _takes_values_as_they_are(layer: keras.Layer) -> bool:
    """Such a layer prepares data, as a tokenizer does, and loses nothing if it loads as float32."""
    return not layer.weights and not internals.casts_inputs(layer)


def _shapes_of(model: keras.Model) -> list[tuple[int, ...]]:
    """Gives the weights' shapes.

    They are sorted, because a quantized layer that is loaded may create its scales before its kernel. Keras saves
    LoRA's factors as part of the kernel.
    """
    return sorted(tuple(weight.shape) for weight in model.weights if not weight.name.startswith("lora_"))


def _distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Gives the distance between each pair of values.

    Equal values have none, also if they are NaN, infinite or text.
    """
    if one.dtype.kind in "OSU":
        return np.asarray(one != other, np.float64)
    first, second = np.asarray(one, np.float64), np.asarray(other, np.float64)
    are_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(invalid="ignore"):
        return np.where(are_equal, 0, np.nan_to_num(np.abs(first - second), nan=np.inf))


def _sizes(output: np.ndarray) -> np.ndarray | float:
    """Gives what each value's rounding is relative to. One near zero is a difference of values of the usual size."""
    if output.size == 0 or "float" not in output.dtype.name:
        return 0.0
    sizes = np.nan_to_num(np.abs(np.asarray(output, np.float64)), posinf=0)
    return sizes + np.median(sizes)


def gist(error: BaseException) -> str:
    """Gives the cause of a failed load, in short.

    Keras ends a failed load with the cause, after the whole configuration.
    """
    cause = re.split(r"(?:Exception|Error) encountered(?: during deserialization)?:", str(error))[-1]
    return textwrap.shorten(cause.partition("Example:")[0], 300, placeholder=" ...")
