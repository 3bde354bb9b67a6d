"""The input and the float32 head that the small built-in models share."""

import keras
import numpy as np

from mpexp.data.dataset import Dataset, check_labels
from mpexp.errors import DataError

MAX_CLASSES = 100_000


def row_shape(dataset: Dataset, model: str, ranks: tuple[int, ...], expected: str) -> tuple[int, ...]:
    """The shape of one example, which must have one of `ranks` axes."""
    train = dataset.train
    if not (isinstance(train, tuple | list) and len(train) > 1 and all(isinstance(a, np.ndarray) for a in train)):
        raise DataError(
            f"model={model} needs one array of features and one of labels. "
            "Use model=spconv for point clouds, and model=custom for other data."
        )
    if train[0].ndim - 1 not in ranks:
        raise DataError(
            f"model={model} needs features of shape {expected}, but they have shape {train[0].shape}. "
            "Choose another model or dataset."
        )
    return train[0].shape[1:]


def finish(
    inputs: keras.KerasTensor, features: keras.KerasTensor, dataset: Dataset, optimizer: keras.Optimizer, name: str
) -> keras.Model:
    """Adds the head that suits the labels (integer, one-hot or real-valued) and compiles."""
    labels = dataset.train[1]
    columns = int(np.prod(labels.shape[1:]))
    classes = dataset.classes
    if classes is None and columns == 1 and labels.dtype.kind in "biu":
        classes = max(int(labels.max()) + 1, 2)
    if classes is None:
        width, loss = columns, keras.losses.MeanSquaredError()
    elif columns > 1:
        width, loss = classes, keras.losses.CategoricalCrossentropy(from_logits=True)
    else:
        width, loss = min(classes, MAX_CLASSES), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        check_labels(labels, width)
    # The loss takes differences and logarithms of these values, so they stay float32.
    model = keras.Model(inputs, keras.layers.Dense(width, dtype="float32", name="head")(features), name=name)
    model.compile(optimizer, loss, metrics=["accuracy"] if classes else None)
    return model
