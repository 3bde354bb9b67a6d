import numpy as np
import pytest

from mpexp.data.clouds.scenes import scene, scenes
from mpexp.errors import MpexpError


def test_the_seed_decides_everything():
    first, again, other = (scenes(seed=seed, batch_size=4, count=3, validation_count=1) for seed in (0, 0, 1))
    np.testing.assert_equal(first.train[0], again.train[0])
    assert not np.array_equal(first.train[0][1], other.train[0][1])


def test_classes_are_imbalanced_and_both_splits_share_a_shape():
    dataset = scenes(seed=0, batch_size=5)
    ground, *others = dataset.train.class_counts(dataset.classes)
    assert all(0 < 2 * count < ground for count in others)
    assert dataset.train.rows == dataset.validation.rows
    assert {len(group) for group in dataset.train.groups} <= {4, 5}


def test_coordinates_are_georeferenced():
    northings = scene(np.random.default_rng(0), 16, 6).xyz[:, 1]
    assert len(np.unique(northings.astype(np.float32))) < 40 < len(np.unique(northings))


@pytest.mark.parametrize(
    "option",
    [{"count": 0}, {"size": 1}, {"size": 1e6}, {"density": np.nan}, {"cell_size": 0}, {"depths": 1}, {"batch_size": 0}],
)
def test_refuses_options_out_of_range(option):
    with pytest.raises(MpexpError, match=rf"\.{next(iter(option))}="):
        scenes(**{"seed": 0, "batch_size": 4, **option})
