from types import SimpleNamespace

import numpy as np
import pytest

from mpexp.data.clouds.cloud import IGNORED, Cloud, Grid
from mpexp.data.clouds.preprocessor import preprocess
from mpexp.data.clouds.sequencer import Sequencer, score_points


def score(predictions):
    """Two patches in a padded batch: cells with labels (0, 0, 0, 1) and (1, ignored), then one with (1, 1)."""
    patches = []
    for heights, labels in (([0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, IGNORED]), ([0, 0], [1, 1])):
        xyz = np.outer(heights, [0.0, 0.0, 1.0])
        patches += preprocess(Cloud("test", xyz, np.zeros((len(xyz), 0)), np.array(labels)), Grid())
    model = SimpleNamespace(predict_on_batch=lambda x: np.pad(predictions, ((0, 2), (0, 0))))
    return score_points(model, Sequencer([patches], rows=[5, 5, 5]), classes=3)


def test_counts_points_and_not_cells():
    assert score(np.eye(3)[[0, 1, 1]]) == pytest.approx({"val_accuracy": 6 / 7, "val_mean_iou": (3 / 4 + 3 / 4) / 2})
    assert score(np.eye(3)[[0, 1, 2]]) == pytest.approx({"val_accuracy": 4 / 7, "val_mean_iou": (3 / 4 + 1 / 4) / 2})


def test_a_non_finite_prediction_is_wrong():
    assert score(np.full((3, 3), np.nan)) == {"val_accuracy": 0, "val_mean_iou": 0}
