"""Makes a Dense or EinsumDense layer round the operands of its three products as a recipe says."""

import math
import string
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp.formats.precisions import Quantization
from mpexp.formats.recipes import Recipe
from mpexp.keras_support import internals
from mpexp.keras_support.paths import layer_paths
from mpexp.keras_support.rounding import digest, padded, rounded

_EMULATED = "_mpexp_emulated"
DENSE_EQUATION = "...i,io->...o"


def emulate(layer: keras.Layer, quantization: Quantization) -> None:
    """The layer keeps its class, its weights and its config, so a saved copy of it is the plain layer."""
    assert quantization.recipe
    vars(layer).update({_EMULATED: quantization, "call": partial(_call, layer, quantization.recipe)})


def stop_emulating(layer: keras.Layer) -> None:
    del vars(layer)[_EMULATED], vars(layer)["call"]


def emulated_in(layer: keras.Layer) -> Quantization | None:
    return vars(layer).get(_EMULATED)


@contextmanager
def without_emulation(model: keras.Model) -> Iterator[None]:
    """Inside it, the model predicts as the plain one does."""
    emulated = [(layer, emulated_in(layer)) for layer in layer_paths(model).values()]
    with ExitStack() as undo:
        undo.enter_context(internals.replaced(model, "predict_function", lambda _: None))
        for layer, quantization in emulated:
            if quantization:
                stop_emulating(layer)
                undo.callback(emulate, layer, quantization)
        yield


def product(inputs: Any, kernel: Any, recipe: Recipe) -> Any:
    """Multiplies float32 (..., rows, in) by (..., in, out). A block always runs along the axis that is summed over."""

    @ops.custom_gradient
    def with_gradients(inputs: Any, kernel: Any) -> Any:
        forward_kernel = rounded(kernel, recipe.weights, -2)

        def gradients(*arguments: Any, upstream: Any = None) -> tuple[Any, Any]:
            """Each operand is rounded again from its wide value, since its blocks now run the other way."""
            upstream = arguments[0] if upstream is None else upstream
            # A gradient that is the same at each step must still be rounded otherwise, or its error would add up.
            salt = digest(kernel) if recipe.gradients.rounding == "stochastic" else 0
            backward_kernel = forward_kernel if recipe.weights.square else rounded(kernel, recipe.weights, -1)
            of_inputs = ops.matmul(rounded(upstream, recipe.gradients, -1, salt), _transposed(backward_kernel))
            return of_inputs, _weight_gradient(inputs, upstream, recipe, salt + 2**30)

        return ops.matmul(rounded(inputs, recipe.inputs, -1), forward_kernel), gradients

    return with_gradients(inputs, kernel)


def _weight_gradient(inputs: Any, upstream: Any, recipe: Recipe, salt: Any) -> Any:
    if recipe.hadamard:
        inputs, upstream = (mixed_rows(values, recipe.hadamard) for values in (inputs, upstream))
    return ops.matmul(_transposed(rounded(inputs, recipe.inputs, -2)), rounded(upstream, recipe.gradients, -2, salt))


def mixed_rows(values: Any, size: int) -> Any:
    """Rotates each group of `size` rows. Two operands that are both rotated keep their product."""
    values = padded(values, -2, size)
    *leading, rows, columns = shape = ops.shape(values)
    groups = ops.reshape(values, (*leading, rows // size, size, columns))
    return ops.reshape(ops.einsum("ij,...jc->...ic", ops.convert_to_tensor(_rotation(size)), groups), shape)


@cache
def _rotation(size: int) -> np.ndarray:
    from scipy.linalg import hadamard

    # Without the random signs, rows that are all alike would end up in a single one.
    signs = np.random.default_rng(0).choice([-1, 1], size)
    return (hadamard(size) * signs / math.sqrt(size)).astype(np.float32)


def _transposed(values: Any) -> Any:
    return ops.swapaxes(values, -1, -2)


def _call(layer: keras.Layer, recipe: Recipe, inputs: Any, training: bool | None = None) -> Any:
    equation = getattr(layer, "equation", DENSE_EQUATION)
    # The sums are in float32, as they are in the hardware.
    operands = ops.cast(inputs, "float32"), ops.cast(layer.kernel, "float32")
    outputs = ops.cast(_einsum(equation, *operands, recipe), layer.compute_dtype)
    if layer.bias is not None:
        outputs = ops.add(outputs, layer.bias)
    return outputs if layer.activation is None else layer.activation(outputs)


def _einsum(equation: str, inputs: Any, kernel: Any, recipe: Recipe) -> Any:
    """Computes it as one product of matrices, or one for each place along the axes that all three tensors have."""
    of_inputs, of_kernel, of_outputs = _labels(equation, len(inputs.shape))
    sizes = dict(zip(of_inputs, ops.shape(inputs), strict=True)) | dict(zip(of_kernel, kernel.shape, strict=True))
    shared = [label for label in of_inputs if label in of_kernel and label in of_outputs]
    summed = [label for label in of_inputs if label not in of_outputs]
    rows = [label for label in of_inputs if label not in of_kernel]
    columns = [label for label in of_kernel if label not in of_inputs]

    def as_matrices(values: Any, labels: str, first: list[str], second: list[str]) -> Any:
        values = _in_order(values, labels, [*shared, *first, *second])
        lengths = (math.prod(sizes[label] for label in group) for group in (first, second))
        return ops.reshape(values, (*(sizes[label] for label in shared), *lengths))

    matrices = as_matrices(inputs, of_inputs, rows, summed), as_matrices(kernel, of_kernel, summed, columns)
    order = [*shared, *rows, *columns]
    outputs = ops.reshape(product(*matrices, recipe), [sizes[label] for label in order])
    return _in_order(outputs, "".join(order), list(of_outputs))


def _labels(equation: str, input_rank: int) -> tuple[str, str, str]:
    """Gives a letter for each axis of the inputs, the kernel and the outputs, also for those of an ellipsis."""
    named = len(equation.partition(",")[0].replace("...", ""))
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    of_inputs, of_kernel, of_outputs = (
        equation.replace("...", unused[: input_rank - named]).replace("->", ",").split(",")
    )
    return of_inputs, of_kernel, of_outputs


def _in_order(values: Any, labels: str, order: list[str]) -> Any:
    return values if list(labels) == order else ops.transpose(values, [labels.index(label) for label in order])
