"""The same seeded gradients in NumPy, TensorFlow, JAX and PyTorch."""

import importlib
import sys
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

from mpexp.errors import MpexpError
from mpexp.formats.floats import FLOATS
from mpexp.settings import require_choice, require_integer

FRAMEWORKS = ("numpy", "tensorflow", "jax", "torch")
RANDOM_SHAPES = ((64, 32), (32,), (32, 16), (16,), (16, 1), (1,))
CONSTANT_SHAPES = ((5, 5), (4,), (1,))


def mock_gradients(
    framework: str = "numpy", kind: str = "random", *, seed: int = 0, dtype: str = "float32"
) -> list[Any]:
    """Gives normal draws in the shapes of a small network's weights, or `ones` or `zeros` in three small shapes.

    In TensorFlow the first is an `IndexedSlices`, like the gradient of an embedding.
    """
    require_choice("kind", kind, ("random", "ones", "zeros"))
    require_choice("dtype", dtype, FLOATS)
    require_integer("seed", seed, 0)
    rng = np.random.default_rng(seed)
    if kind == "random":
        arrays = [rng.normal(size=shape).astype(dtype) for shape in RANDOM_SHAPES]
    else:
        arrays = [np.full(shape, kind == "ones", dtype) for shape in CONSTANT_SHAPES]
    first, *others = (from_numpy(array, framework) for array in arrays)
    if framework == "tensorflow":
        tf = _framework(framework)
        first = tf.IndexedSlices(first, tf.range(len(first)), tf.shape(first))
    return [first, *others]


def from_numpy(array: np.ndarray, framework: str) -> Any:
    """Copies an array into the framework, with the same dtype and values."""
    module, array = _framework(framework), np.array(array)
    if framework == "torch":
        if array.dtype == ml_dtypes.bfloat16:
            # PyTorch cannot read NumPy's bfloat16, but the bits are the same.
            return module.from_numpy(array.view(np.int16)).view(module.bfloat16)
        return module.from_numpy(array)
    if framework == "jax":
        tensor = module.numpy.asarray(array)
        if tensor.dtype != array.dtype:
            raise MpexpError(
                f"JAX would narrow {array.dtype} to {tensor.dtype}. Use that dtype, or set JAX_ENABLE_X64=1."
            )
        return tensor
    return module.constant(array) if framework == "tensorflow" else array


def to_numpy(tensor: Any) -> np.ndarray:
    """Gives any framework's tensor as a dense array of the same dtype. Repeated sparse indices add up."""
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if tf and isinstance(tensor, tf.IndexedSlices):
        if tensor.dense_shape is None:
            raise MpexpError("An IndexedSlices without a dense_shape has no dense form. Give it one.")
        values = np.asarray(tensor.values)
        # Rows added one by one in half precision would lose the small ones.
        dense = np.zeros(np.asarray(tensor.dense_shape), np.float64 if values.dtype.name in FLOATS else values.dtype)
        np.add.at(dense, np.asarray(tensor.indices), values.astype(dense.dtype))
        return dense.astype(values.dtype)
    if torch and isinstance(tensor, torch.Tensor):
        tensor = tensor.detach().cpu().to_dense()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()
    return np.asarray(tensor)


def _framework(name: str) -> ModuleType:
    require_choice("framework", name, FRAMEWORKS)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise MpexpError(f"framework={name!r} is not installed. Install it with: pip install {name}") from None
