import keras
import numpy as np

from mpexp.backend.packing import SMALL, Packing


def test_small_tensors_of_one_dtype_travel_as_one_and_come_back_as_they_were():
    rng = np.random.default_rng(0)
    kinds = [((3, 2), "float32"), ((), "int32"), ((SMALL + 1,), "float32"), ((), "float32"), ((0, 4), "float32")]
    values = [rng.normal(0, 100, shape).astype(dtype) for shape, dtype in kinds]
    packing = Packing([keras.Variable(value, dtype=value.dtype.name, trainable=False) for value in values])

    packed = packing.pack(values, np.copy, np.concatenate)

    assert [array.size for array in packed] == [7, 1, SMALL + 1]
    assert not any(np.shares_memory(array, value) for array in packed for value in values)
    for found, value in zip(packing.unpack(packed), values, strict=True):
        np.testing.assert_array_equal(found, value, strict=True)
