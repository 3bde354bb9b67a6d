import tracemalloc

import numpy as np
import pytest

from mpexp.data.clouds.cloud import IGNORED, Cloud, Grid
from mpexp.data.clouds.preprocessor import preprocess
from mpexp.data.clouds.scenes import scene


def cloud_of(xyz, labels):
    return Cloud("test", np.array(xyz, np.float64), np.zeros((len(xyz), 0), np.float32), np.array(labels))


@pytest.mark.parametrize("seed", range(4))
def test_patches_partition_the_points_and_summarise_each_cell(seed):
    cloud, grid = scene(np.random.default_rng(seed), 16, 6), Grid(cell_size=0.5 + seed / 4, patch_cells=100)
    patches = preprocess(cloud, grid)
    sizes = [len(patch.cells) for patch in patches]
    expected = np.floor((cloud.xyz - cloud.xyz.min(axis=0)) / grid.cell_size)

    assert sorted(np.concatenate([patch.points for patch in patches])) == list(range(len(cloud.xyz)))
    assert sum(sizes) == len(np.unique(expected, axis=0))
    assert max(sizes) <= min(100, min(sizes) + 2)
    for patch in patches:
        np.testing.assert_array_equal(patch.cells[patch.point_cells], expected[patch.points])
        np.testing.assert_array_equal(patch.point_labels, cloud.labels[patch.points])
        for row in range(len(patch.cells)):
            points = patch.points[patch.point_cells == row]
            assert patch.labels[row] == np.bincount(cloud.labels[points]).argmax()
            assert np.abs(patch.features[row, 2:] - cloud.attributes[points].mean(axis=0)).max() < 1e-6


def test_georeferenced_coordinates_keep_their_centimetres():
    line = np.column_stack([np.zeros(500), np.arange(500) / 64, np.zeros(500)])
    (patch,) = preprocess(cloud_of(np.add(line, (770_550, 6_277_500, 20)), [0] * 500), Grid(cell_size=1 / 64))
    assert patch.cells[:, 1].tolist() == list(range(500))


def test_ignored_points_do_not_vote():
    cloud = cloud_of([[0, 0, 0]] * 3 + [[0, 0, 1]], [IGNORED, IGNORED, 1, IGNORED])
    assert preprocess(cloud, Grid())[0].labels.tolist() == [1, IGNORED]


def test_height_is_measured_from_the_ground_nearby():
    cloud = cloud_of([[0, 0, 0], [1, 0, 5], [500, 0, 100], [501, 0, 105]], [0] * 4)
    heights = preprocess(cloud, Grid(cell_size=1))[0].features[:, 0]
    np.testing.assert_allclose(heights, np.log1p([0, 5, 0, 5]) / 2, rtol=1e-6)


def test_duplicates_change_no_cell():
    cloud = scene(np.random.default_rng(0), 16, 6)
    (once,), (twice,) = (preprocess(c, Grid()) for c in (cloud, cloud.select(np.tile(np.arange(len(cloud.xyz)), 2))))
    np.testing.assert_array_equal(twice.labels, once.labels)
    np.testing.assert_allclose(twice.features, once.features, atol=1e-6)


def test_turning_keeps_distances_and_heights():
    cloud = cloud_of([[0, 0, 0], [3, 4, 2]], [0, 1]).turned(np.pi / 2)
    np.testing.assert_allclose(cloud.xyz[1] - cloud.xyz[0], [-4, 3, 2])


@pytest.mark.parametrize("points", [20_000, pytest.param(500_000, marks=pytest.mark.exhaustive)])
def test_ten_times_the_points_take_at_most_thirteen_times_the_memory(points):
    peaks = []
    for count in (points, 10 * points):
        cloud = scene(np.random.default_rng(0), np.sqrt(count / 20), 20)
        tracemalloc.start()
        try:
            preprocess(cloud, Grid())
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] <= 13 * peaks[0]
