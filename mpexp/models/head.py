"""The input and the float32 head that the small built-in models share."""

from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp.data.dataset import Dataset, check_labels
from mpexp.data.labels import are_signs
from mpexp.errors import DataError

MAX_CLASSES = 100_000


def row_shape(dataset: Dataset, model: str, ranks: tuple[int, ...], expected: str) -> tuple[int, ...]:
    """Gives the shape of one example, which must have one of `ranks` axes."""
    train = _known_rows(dataset)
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
    """Adds the head that suits the labels (integer, one-hot, -1 and +1, or real-valued) and compiles."""
    labels = _known_rows(dataset)[1]
    columns = int(np.prod(labels.shape[1:]))
    classes = dataset.classes
    if classes is None and columns == 1 and labels.dtype.kind in "biu":
        classes = max(int(labels.max()) + 1, 2)
    metrics: list[object] | None = ["accuracy"] if classes else None
    if classes is None:
        width, loss = columns, keras.losses.MeanSquaredError()
    elif columns > 1:
        width, loss = classes, keras.losses.CategoricalCrossentropy(from_logits=True)
    elif classes == 2 and are_signs(labels):
        width, loss, metrics = 1, keras.losses.SquaredHinge(), [SignAccuracy()]
    else:
        width, loss = classes, keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        _require_class_numbers(labels, classes)
    # The loss takes differences and logarithms of these values, so they stay float32.
    model = keras.Model(inputs, keras.layers.Dense(width, dtype="float32", name="head")(features), name=name)
    model.compile(optimizer, loss, metrics=metrics)
    return model


def _known_rows(dataset: Dataset) -> Any:
    """A `tf.data.Dataset` that names its classes shows the form of its rows without being read."""
    specs = getattr(dataset.train, "element_spec", None)
    if dataset.classes and isinstance(specs, tuple):
        return tuple(np.zeros((1, *spec.shape[1:]), spec.dtype.as_numpy_dtype) for spec in specs)
    return dataset.train


def _require_class_numbers(labels: np.ndarray, classes: int) -> None:
    if labels.min() < 0 or classes > MAX_CLASSES:
        raise DataError(
            f"The label {labels.min() if labels.min() < 0 else classes - 1} is out of range: a built-in model takes "
            f"classes from 0 to {MAX_CLASSES - 1:,}, or -1 and +1. Renumber the labels. If they are quantities, give "
            "them as floats, or with dataset=arrays set dataset.label_type=regression."
        )
    check_labels(labels, classes)


@keras.saving.register_keras_serializable("mpexp")
class SignAccuracy(keras.metrics.BinaryAccuracy):
    """The share of scores with the sign of their label. Keras's own accuracies take only labels from 0."""

    def __init__(self, name: str = "accuracy", dtype: str | None = None, threshold: float = 0.0) -> None:
        super().__init__(name=name, dtype=dtype, threshold=threshold)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        super().update_state(ops.maximum(y_true, 0), y_pred, sample_weight)
