"""Finding tensors in nested arguments, and reading them as float64 arrays."""

from copy import copy
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from mpexp.formats.closeness import widen
from mpexp.keras_support import internals


def is_tensor(leaf: Any) -> bool:
    return ops.is_tensor(leaf) and not isinstance(leaf, keras.Variable)


def dtype_of(tensor: Any) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def is_float(leaf: Any) -> bool:
    return is_tensor(leaf) and "float" in str(leaf.dtype)


def tensors_in(structure: Any) -> list[Any]:
    return [leaf for leaf in tree.flatten(structure) if is_tensor(leaf)]


def floats_in(structure: Any) -> list[Any]:
    return [leaf for leaf in tree.flatten(structure) if is_float(leaf)]


def as_tensors(arrays: Any) -> Any:
    """Converts nested arrays to tensors in the same structure, where None stays None.

    The tensors share no memory with the arrays, which PyTorch could change.
    """
    return tree.map_structure(lambda array: ops.convert_to_tensor(copy(array)), arrays, none_is_leaf=False)


def keep_mask(original: Any, derived: Any) -> Any:
    mask = internals.get_mask(original)
    if mask is not None:
        internals.set_mask(derived, mask)
    return derived


def to_array(tensor: Any) -> np.ndarray:
    array = _read(tensor)
    return widen(np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array)


def as_output(leaf: Any) -> Any:
    """Gives a tensor as an array, as `predict` would, and anything else as it is."""
    return _read(leaf) if is_tensor(leaf) else leaf


def flat(tensors: list[Any], least: type = np.float64) -> np.ndarray:
    """Joins the tensors into one flat array, of the dtype `least` unless a tensor is wider."""
    arrays = [_read(tensor).ravel() for tensor in tensors]
    with np.errstate(invalid="ignore"):
        dtype = np.float64 if any(array.dtype == np.float64 for array in arrays) else least
        return np.concatenate(arrays, dtype=dtype, casting="unsafe") if arrays else np.zeros(0)


def _read(tensor: Any) -> np.ndarray:
    """TensorFlow 2.19 cannot hand NumPy a bfloat16 scalar."""
    narrow = is_tensor(tensor) and "bfloat16" in str(tensor.dtype)
    return ops.convert_to_numpy(ops.cast(tensor, "float32") if narrow else tensor)
