import numpy as np
import pytest
from laspy import ExtraBytesParams

from tests.data.clouds.refused import REFUSED


@pytest.fixture
def run(command):
    def run(path, *overrides):
        result = command(*(overrides or ["dataset=las"]), f"dataset.path='{path}'")
        return result.status, result.out + result.err

    return run


def assert_refused(result, *words):
    status, output = result
    assert status == 1, output
    assert "Traceback" not in output
    assert all(word in output for word in words), output


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cause"), REFUSED)
def test_real_files_are_refused_with_their_cause(run, real_data, name, cause):
    assert_refused(run(real_data / "pointclouds/formats" / name), name, cause)


def test_a_truncated_tile_is_named(run, write_tile, tmp_path):
    write_tile("a.laz")
    path = write_tile("b.LAZ")
    path.write_bytes(path.read_bytes()[:-2000])
    assert_refused(run(tmp_path), "b.LAZ is truncated")


@pytest.mark.parametrize("limit", ["dataset.max_points", "dataset.max_extent"])
def test_limits_are_configurable(run, write_tile, limit):
    assert_refused(run(write_tile(), "dataset=las", f"{limit}=10"), "tile.las", "the limit is 10", limit)


@pytest.mark.exhaustive
def test_awkward_but_ordinary_tiles_run_together(run, write_tile, project):
    def awkward(tile):
        tile.points = tile.points[np.r_[: len(tile.points), :200]]
        tile.add_extra_dim(ExtraBytesParams("reflectance", "f4"))
        tile.classification = np.where(np.asarray(tile.classification) == 6, 31, tile.classification)
        tile.classification[:20], tile.withheld[20:40] = 7, True

    write_tile("old.LAS", version="1.2", point_format=1, edit=awkward)
    write_tile("middle.laz", version="1.3", point_format=5, edit=awkward, seed=1)
    write_tile("new.LAZ", version="1.4", point_format=8, edit=awkward, seed=2)
    status, output = run(project.folder, "dataset=las", "dataset.depths=2", "dataset.patch_cells=256", "checks=smoke")
    assert status == 0, output


@pytest.mark.exhaustive
def test_a_survey_in_feet_with_noise_points_passes(run, real_data):
    status, output = run(real_data / "pointclouds/nebraska")
    assert status == 0, output


@pytest.mark.exhaustive
def test_the_lidar_preset_labels_a_held_out_tile(run, real_data, project):
    status, output = run(real_data / "pointclouds/tiles", "+experiment=lidar", "policy=mixed_bfloat16")
    assert status == 0, output
    metrics = project.read("report.json")[0]["metrics"]
    assert metrics["baseline"]["val_accuracy"] >= 0.8
    assert metrics["candidate"]["val_accuracy"] == pytest.approx(metrics["baseline"]["val_accuracy"], abs=0.02)
    assert metrics["candidate"]["val_mean_iou"] > 0.5
