import json
import subprocess
import sys
from pathlib import Path

import keras
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(keras.backend.backend() == "torch", reason="not distributed")]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    command = [sys.executable, "-m", "tests.watching.devices", tmp_path_factory.mktemp("incidents")]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("way", ["plain", "grouped", "everything"])
def test_two_devices_log_what_one_does(found, way):
    one, two = found["logs"][way]
    assert one[0]["grad_norm"] > 0.1
    for alone, spread in zip(one, two, strict=True):
        names = [name for name in alone if name.startswith(("grad_norm", "headroom", "loss_scale", "skipped"))]
        # Each device rounds its half of a gradient to float16.
        assert [spread[name] for name in names] == pytest.approx([alone[name] for name in names], rel=3e-3)


def test_an_incident_holds_the_rows_of_every_device(found):
    assert found["incident"] == [2, True]


def test_a_builder_that_opens_a_scope_is_audited_and_diagnosed(found):
    assert (found["audit"], found["culprit"]) == ("pass", "hidden")


def test_an_overflow_on_the_second_device_alone_is_skipped(found):
    assert found["routine"] == [[0, 0, 1, 1], True]


def test_a_training_on_every_device_resumes(found):
    assert found["resumed"] == [0, 0]
