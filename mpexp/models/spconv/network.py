"""The built-in sparse U-Net, which labels every cell of a point cloud."""

import math
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.data.clouds.sequencer import Sequencer
from mpexp.data.dataset import Dataset
from mpexp.errors import DataError, MpexpError
from mpexp.models.spconv.blocks import SpConv3DDecodingLayer, SpConv3DEncodingLayer
from mpexp.models.spconv.dense import DenseWithGroundRow
from mpexp.models.spconv.gather import BLOCK_ROWS
from mpexp.models.spconv.labelling import SparseNetwork
from mpexp.models.spconv.loss import CellCrossEntropy
from mpexp.settings import require_integer

SMALL_GATHER = 2**23
"""Up to this many gathered values (32 MB in float32), blocks save less time than their loops take to compile."""
GPU_BLOCK_ROWS = 65536
"""A GPU waits between blocks that fit a CPU's cache. These keep it busy, and still bound the gather's memory."""


def spconv(
    dataset: Dataset,
    optimizer: keras.optimizers.Optimizer,
    *,
    filters: int = 16,
    convolutions: int = 1,
    residual: bool = True,
    momentum: float = 0.8,
    class_balance: float = 0.5,
    focal_gamma: float = 0.0,
    block_rows: int | str | None = "auto",
) -> keras.Model:
    """Builds a compiled model from a cloud batch to `(rows, classes)` probabilities, as deep as the data's hierarchy.

    Depth t has `filters * (t + 1)` channels. Classes weigh `frequency ** -class_balance`.
    `momentum` is far below Keras's 0.99, which needs some 500 steps to forget the initial statistics.
    """
    batches = dataset.train
    if not isinstance(batches, Sequencer) or dataset.classes is None:
        raise DataError(
            "model=spconv labels point clouds, and this dataset is not one. "
            "Use dataset=scenes or dataset=las, or choose another model."
        )
    require_integer("model.filters", filters, 1)
    require_integer("model.convolutions", convolutions, 1)
    for key, value, valid, rule in (
        ("momentum", momentum, 0 <= momentum < 1, "from 0 to just under 1"),
        ("class_balance", class_balance, 0 <= class_balance <= 1, "from 0 to 1"),
        ("focal_gamma", focal_gamma, 0 <= focal_gamma < math.inf, "that is 0 or more"),
    ):
        if not valid:
            raise MpexpError(f"model.{key}={value!r} is not valid. Give a number {rule}.")

    example = batches[0][0]
    inputs = {name: keras.Input(array.shape[1:], dtype=array.dtype.name, name=name) for name, array in example.items()}
    widths = [filters * (depth + 1) for depth in range(len(batches.rows))]
    gathered = max(example[f"submanifold_{t}"].size * width for t, width in enumerate(widths))
    if block_rows == "auto":
        suitable = GPU_BLOCK_ROWS if backend.active().first_gpu() else BLOCK_ROWS
        block_rows = suitable if gathered > SMALL_GATHER else None
    elif block_rows is not None:
        require_integer("model.block_rows", block_rows, 1)
    block: dict[str, Any] = {
        "convolutions": convolutions,
        "residual": residual,
        "momentum": momentum,
        "block_rows": block_rows,
    }

    # The normalisation that follows would cancel a bias, leaving it a gradient of pure rounding noise.
    features = DenseWithGroundRow(filters, use_bias=False, name="stem")(inputs["features"])
    skips = []
    for t in range(len(widths) - 1):
        tables = [inputs[name] for name in (f"submanifold_{t}", f"mask_{t}", f"down_{t}", f"up_{t}")]
        encoder = SpConv3DEncodingLayer(widths[t], widths[t + 1], name=f"encoder_{t}", **block)
        skip, features = encoder([features, *tables])
        skips.append(skip)
    for t in reversed(range(len(widths) - 1)):
        tables = [inputs[name] for name in (f"submanifold_{t + 1}", f"mask_{t + 1}", f"up_{t}", f"down_{t}")]
        decoder = SpConv3DDecodingLayer(widths[t + 1], widths[t], name=f"decoder_{t}", **block)
        features = decoder([features, *tables, skips[t]])
    # In half precision a softmax rounds small probabilities to 0, whose logarithm the loss needs.
    head = keras.layers.Dense(dataset.classes, activation="softmax", dtype="float32", name="cwise_out")

    model = SparseNetwork(inputs, head(features[1:, :]), name="spconv")
    model.recipe = batches.recipe
    weights = _class_weights(batches.class_counts(dataset.classes), class_balance)
    model.compile(optimizer=optimizer, loss=CellCrossEntropy(weights, focal_gamma))
    return model


def _class_weights(counts: np.ndarray, balance: float) -> list[float]:
    """Gives weights that average 1 over the training cells. A class that training lacks weighs 1."""
    weights = np.maximum(counts, 1.0) ** -balance
    return np.where(counts > 0, weights / np.average(weights, weights=counts), 1.0).tolist()
