"""Stacks patches into batches of one fixed shape, so that a training step compiles once."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from mpexp.data.clouds.cloud import IGNORED, Recipe
from mpexp.data.clouds.preprocessor import Patch

Batch = tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]


def rows_needed(groups: Sequence[Sequence[Patch]]) -> list[int]:
    """Gives the number of rows in the largest group, at each depth."""
    return np.max([np.sum([patch.tables.rows for patch in group], axis=0) for group in groups], axis=0).tolist()


class Sequencer(keras.utils.PyDataset):
    """One `(x, y, sample_weight)` for each group of patches, the same whenever it is asked for.

    `x` holds `features`, `(1 + rows[0], channels)`, and for each depth t `submanifold_t` and `mask_t`, with
    `down_t` and `up_t` above the deepest. `y` and `sample_weight` are `(rows[0],)`. Padding and cells with no
    label weigh 0, and other cells 1.
    """

    depends_on_index_alone = True
    """A batch depends on its index alone, so a resumed training need not read the earlier batches."""

    def __init__(
        self, groups: Sequence[Sequence[Patch]], rows: Sequence[int] | None = None, recipe: Recipe | None = None
    ) -> None:
        super().__init__()
        needed = rows_needed(groups)
        self.groups, self.recipe = groups, recipe
        self.rows = needed if rows is None else list(rows)
        if len(self.rows) != len(needed) or np.less(self.rows, needed).any():
            raise ValueError(f"rows={self.rows} cannot hold the largest batch, which needs {needed}.")

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Batch:
        patches = self.groups[index]
        tables = [patch.tables for patch in patches]
        sizes = np.array([table.rows for table in tables], np.int32)
        offsets = np.cumsum(sizes, axis=0, dtype=np.int32) - sizes

        ground_row = np.zeros_like(patches[0].features[:1])
        x = {"features": _stack([ground_row, *(patch.features for patch in patches)], 1 + self.rows[0])}
        for t, rows in enumerate(self.rows):
            x[f"submanifold_{t}"] = _link([table.submanifold[t] for table in tables], offsets[:, t], rows)
            x[f"mask_{t}"] = np.arange(rows) < sizes[:, t].sum()
            if t + 1 < len(self.rows):
                x[f"down_{t}"] = _link([table.down[t] for table in tables], offsets[:, t], self.rows[t + 1])
                x[f"up_{t}"] = _link([table.up[t] for table in tables], offsets[:, t + 1], rows)
        labels = _stack([patch.labels for patch in patches], self.rows[0])
        return x, np.maximum(labels, 0), (x["mask_0"] & (labels != IGNORED)).astype(np.float32)

    def class_counts(self, classes: int) -> np.ndarray:
        """Gives the number of cells of each class in an epoch."""
        labels = np.concatenate([patch.labels for group in self.groups for patch in group])
        return np.bincount(labels[labels != IGNORED], minlength=classes)


def _link(tables: list[np.ndarray], offsets: np.ndarray, rows: int) -> np.ndarray:
    """Shifts each patch's entries by the rows stacked before it at the depth they point into. 0 stays 0."""
    return _stack([table + (table > 0) * offset for table, offset in zip(tables, offsets, strict=True)], rows)


def _stack(parts: list[np.ndarray], rows: int) -> np.ndarray:
    stacked = np.zeros((rows, *parts[0].shape[1:]), parts[0].dtype)
    np.concatenate(parts, out=stacked[: sum(map(len, parts))])
    return stacked


def predict_points(model: Any, batches: Sequencer) -> Iterator[tuple[Patch, np.ndarray]]:
    """Yields each patch with the class of each of its points: `IGNORED` where the model's output is not finite."""
    for index, patches in enumerate(batches.groups):
        scores = np.asarray(model.predict_on_batch(batches[index][0]), np.float32)
        # `argmax` would count a NaN as a vote for a class.
        predicted = np.where(np.isfinite(scores).all(axis=1), scores.argmax(axis=1), IGNORED)
        offset = 0
        for patch in patches:
            yield patch, predicted[offset + patch.point_cells]
            offset += len(patch.cells)


def score_points(model: Any, batches: Sequencer, classes: int) -> dict[str, float]:
    """Gives the accuracy over labelled points, and the mean intersection over union of the classes among them."""
    # The last column takes the points with no prediction.
    confusion = np.zeros((classes, classes + 1), np.int64)
    for patch, predicted in predict_points(model, batches):
        known = patch.point_labels != IGNORED
        np.add.at(confusion, (patch.point_labels[known], np.where(predicted == IGNORED, classes, predicted)[known]), 1)
    hits, actual = confusion.diagonal(), confusion.sum(axis=1)
    union = actual + confusion[:, :classes].sum(axis=0) - hits
    return {
        "val_accuracy": float(hits.sum() / actual.sum()),
        "val_mean_iou": float(np.mean(hits[actual > 0] / union[actual > 0])),
    }
