from dataclasses import replace

import numpy as np
import pytest

from mpexp.data.clouds.cloud import IGNORED, Grid
from mpexp.data.clouds.preprocessor import preprocess
from mpexp.data.clouds.scenes import scene
from mpexp.data.clouds.sequencer import Sequencer


@pytest.fixture(scope="module")
def patches():
    cloud = scene(np.random.default_rng(0), 16, 6)
    return preprocess(replace(cloud, labels=np.where(cloud.labels == 1, IGNORED, cloud.labels)), Grid(patch_cells=300))


def test_entries_shift_by_the_depth_they_point_into(patches):
    first, second = patches[0].tables, patches[1].tables
    x = Sequencer([patches[:2]])[0][0]
    for t in range(2):
        for kind, rows_at, points_into in (("submanifold", t, t), ("down", t + 1, t), ("up", t, t + 1)):
            own = getattr(second, kind)[t]
            expected = np.where(own > 0, own + first.rows[points_into], 0)
            np.testing.assert_array_equal(x[f"{kind}_{t}"][first.rows[rows_at] :], expected)


def test_batches_share_one_shape_and_padding_is_empty(patches):
    batches = Sequencer([patches[:3], patches[3:4]])
    assert len({tuple((name, a.shape, a.dtype) for name, a in batches[i][0].items()) for i in range(2)}) == 1
    x, y, weight = batches[1]
    real = len(patches[3].cells)
    np.testing.assert_array_equal(x["features"][1 : 1 + real], patches[3].features)
    assert x["mask_0"].sum() == real < len(y)
    assert not any(part.any() for part in (x["features"][0], x["features"][1 + real :], x["submanifold_0"][real:]))
    assert not weight[real:].any()
    assert {array.dtype.name for array in (*x.values(), y, weight)} == {"float32", "int32", "bool"}


def test_cells_without_a_label_are_context_that_weighs_nothing(patches):
    batches = Sequencer([patches])
    x, y, weight = batches[0]
    labels = np.concatenate([patch.labels for patch in patches])
    assert x["mask_0"].all() and y.min() == 0 and (labels == IGNORED).any()
    np.testing.assert_array_equal(weight, labels != IGNORED)
    np.testing.assert_array_equal(batches.class_counts(4), np.bincount(y, weight, minlength=4))


def test_keeps_no_state(patches):
    batches = Sequencer([patches[:1], patches[1:2]])
    expected = {name: array.copy() for name, array in batches[0][0].items()}
    for array in batches[0][0].values():
        array[...] = 0
    batches.on_epoch_end()
    np.testing.assert_equal(batches[0][0], expected)


def test_refuses_rows_that_cannot_hold_a_batch(patches):
    with pytest.raises(ValueError, match="cannot hold"):
        Sequencer([patches], rows=[1, 1, 1])
