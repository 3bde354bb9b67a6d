"""The loss of a cell classifier."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from mpexp.models.spconv.gather import Tensor


@keras.saving.register_keras_serializable("mpexp")
class CellCrossEntropy(keras.losses.Loss):
    """Cross-entropy of `(rows,)` class numbers and `(rows, classes)` probabilities.

    A cell's loss is multiplied by its class's weight and by the focal factor `(1 - p) ** focal_gamma`.
    The sum is divided by the sample weights' sum, which counts real cells. Keras's default would count padding too.
    """

    def __init__(
        self,
        class_weights: Sequence[float] | None = None,
        focal_gamma: float = 0.0,
        reduction: str | None = "mean_with_sample_weight",
        name: str = "cell_cross_entropy",
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.class_weights = None if class_weights is None else [float(weight) for weight in class_weights]
        self.focal_gamma = focal_gamma

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        classes = y_pred.shape[-1]
        labels = ops.cast(ops.reshape(y_true, (-1,)), "int32")
        losses = ops.sparse_categorical_crossentropy(labels, y_pred)
        if self.focal_gamma:
            # For gamma under 1 the power's slope is infinite at 0, which a confident cell reaches.
            missed = ops.maximum(-ops.expm1(-losses), keras.config.epsilon())
            losses = losses * ops.power(missed, self.focal_gamma)
        if self.class_weights is not None:
            if len(self.class_weights) != classes:
                raise ValueError(f"There are {len(self.class_weights)} class weights for {classes} classes.")
            losses = losses * ops.take(ops.convert_to_tensor(self.class_weights, losses.dtype), labels, axis=0)
        return losses

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "class_weights": self.class_weights, "focal_gamma": self.focal_gamma}
