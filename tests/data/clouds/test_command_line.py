import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import mpexp

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def command(path, *overrides):
        arguments = [*(overrides or ["dataset=las"]), f"dataset.path='{path}'", "hydra.run.dir=out"]
        environment = {**os.environ, "PYTHONPATH": str(Path(mpexp.__file__).parents[1]), "COLUMNS": "1000"}
        done = subprocess.run(
            [sys.executable, "-m", "mpexp", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    return command


def assert_refused(result, *words):
    status, output = result
    assert status == 1, output
    assert "Traceback" not in output
    assert all(word in output for word in words), output


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("simple.laz", "too sparse"),
        ("extrabytes.las", "too sparse"),
        ("1_4_w_evlr.laz", "only one class"),
        ("1.2_0.las", "only one point"),
        ("no-points.las", "no points"),
        ("epsg_4326.las", "degrees"),
    ],
)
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


def test_a_survey_in_feet_with_noise_points_passes(run, real_data):
    status, output = run(real_data / "pointclouds/nebraska")
    assert status == 0, output


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_the_lidar_preset_labels_a_held_out_tile(run, real_data, tmp_path, policy):
    status, output = run(real_data / "pointclouds/tiles", "+experiment=lidar", f"policy={policy}")
    assert status == 0, output
    metrics = json.loads((tmp_path / "out/report.json").read_text())["metrics"]
    assert metrics["baseline"]["val_accuracy"] >= 0.8
    assert metrics["candidate"]["val_accuracy"] == pytest.approx(metrics["baseline"]["val_accuracy"], abs=0.02)
    assert metrics["candidate"]["val_mean_iou"] > 0.5
