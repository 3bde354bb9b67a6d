"""Refuses a built model that no audit could be right about, before it trains."""

from contextlib import suppress
from typing import Any

import keras
import numpy as np

from mpexp import keras_internals
from mpexp.backend.observed import optimizers_of
from mpexp.building import Construction
from mpexp.data.validation import check_labels
from mpexp.errors import ModelError
from mpexp.paths import layer_paths
from mpexp.training.batches import Batch


def require_new(model: keras.Model, construction: Construction) -> None:
    parts = [("the model", model), *((f"the layer {path}", layer) for path, layer in layer_paths(model).items())]
    parts += [("the optimizer", getattr(each, "inner_optimizer", each)) for each in optimizers_of(model)]
    for name, part in parts:
        if id(part) not in construction.identities:
            raise ModelError(
                f"The builder reuses {name}, which existed before it was called. An audit would change it, and could "
                "not give it another precision. Create it inside the builder, and copy weights with set_weights."
            )


def require_known_labels(model: keras.Model, outputs: Any, batches: list[Batch]) -> None:
    """Under XLA, a label out of range gives NaN instead of an error."""
    for path, loss in keras_internals.compiled_losses(model):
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
