"""Scores a cell classifier on points: each point takes its cell's prediction."""

from typing import Any

import numpy as np

from mpexp.data.clouds.cloud import IGNORED
from mpexp.data.clouds.sequencer import Sequencer


def score_points(model: Any, batches: Sequencer, classes: int) -> dict[str, float]:
    """Accuracy over labelled points, and mean intersection over union of the classes that occur among them."""
    # The last column takes non-finite predictions, which `argmax` would count as votes for a class.
    confusion = np.zeros((classes, classes + 1), np.int64)
    for index, patches in enumerate(batches.groups):
        scores = np.asarray(model.predict_on_batch(batches[index][0]), np.float32)
        predicted = np.where(np.isfinite(scores).all(axis=1), scores.argmax(axis=1), classes)
        offset = 0
        for patch in patches:
            known = patch.point_labels != IGNORED
            np.add.at(confusion, (patch.point_labels[known], predicted[offset + patch.point_cells[known]]), 1)
            offset += len(patch.cells)
    hits, actual = confusion.diagonal(), confusion.sum(axis=1)
    union = actual + confusion[:, :classes].sum(axis=0) - hits
    return {
        "val_accuracy": float(hits.sum() / actual.sum()),
        "val_mean_iou": float(np.mean(hits[actual > 0] / union[actual > 0])),
    }
