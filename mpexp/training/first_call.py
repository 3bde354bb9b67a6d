"""What a new model is put through before it trains."""

from contextlib import suppress
from typing import Any

import keras
import numpy as np

from mpexp.data.dataset import check_labels
from mpexp.errors import ModelError
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import as_tensors
from mpexp.training.batches import Batch


def require_compiled(model: keras.Model) -> None:
    if not model.compiled:
        raise ModelError(
            "The model is not compiled. Call model.compile in the builder, or name its loss: loss= in Python, and "
            "model.loss=mse or model.loss=file.py:function on the command line. A scan needs neither."
        )


def call_once(model: keras.Model, batch: Batch, labelled: list[Batch] | None) -> Any:
    """Creates whatever is still missing, and gives the outputs.

    With `labelled` it also builds the loss, which must know all their labels.
    """
    if not internals.has_call(model):
        return None
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(as_tensors(batch))
    outputs = model(x, training=False)
    for state in internals.recurrent_states(model):
        state.assign(keras.ops.zeros(state.shape, state.dtype))
    if labelled and internals.has_loss(model):
        try:
            internals.compute_loss(model, x, y, outputs, sample_weight, False)
        finally:
            _require_known_labels(model, outputs, labelled)
    return outputs


def _require_known_labels(model: keras.Model, outputs: Any, batches: list[Batch]) -> None:
    """Under XLA, a label out of range gives NaN instead of an error."""
    for path, loss in internals.compiled_losses(model):
        function = getattr(loss, "fn", None)
        if function is not keras.losses.sparse_categorical_crossentropy:
            continue
        options = loss.get_config()
        for batch in batches:
            labels, scores = batch[1], outputs
            with suppress(LookupError):  # Keras matches labels to outputs more loosely than this.
                for key in path:
                    labels, scores = labels[key], scores[key]
                if isinstance(labels, np.ndarray) and keras.ops.is_tensor(scores):
                    check_labels(labels, scores.shape[options.get("axis", -1)], options.get("ignore_class"))
