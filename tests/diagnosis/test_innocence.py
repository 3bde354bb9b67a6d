"""What is not the precision's fault is not put down to it."""

import itertools
import os
import subprocess
import sys
import traceback
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp.errors import ModelError, OutOfMemoryError
from mpexp.report import Finding
from tests.small import data, stack, statuses

pytestmark = pytest.mark.slow


def audit(build, **options):
    return mpexp.audit(build, data(), **{"epochs": 1, "execution": "graph", **options})


def test_an_unseeded_constant_is_the_builders_fault():
    class Fourier(layers.Layer):
        def build(self, shape):
            self.waves = np.random.default_rng().normal(size=(8, 8)).astype("float32")

        def call(self, x):
            return ops.cos(ops.matmul(x, ops.cast(self.waves, x.dtype)))

    with pytest.raises(ModelError, match="Seed its random constants"):
        audit(lambda: stack(Fourier()))


def test_a_builder_that_sets_another_policy_is_told_so():
    def build():
        keras.mixed_precision.set_global_policy("mixed_float16")
        return stack()

    with pytest.raises(ModelError, match="set_global_policy"):
        audit(build, policy="mixed_bfloat16")
    assert audit(build, policy="mixed_float16").passed


@pytest.mark.parametrize("raises", [lambda call: call == 2, lambda call: call >= 2], ids=["once", "from then on"])
def test_a_builder_that_raises_when_called_again_is_told_so(raises):
    calls = itertools.count(1)

    def build():
        if raises(next(calls)):
            raise FileExistsError("checkpoints/ exists already")
        return stack()

    with pytest.raises(ModelError, match=r"The builder raise.*checkpoints/ exists already"):
        audit(build)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: Failed to allocate a float16")])
@pytest.mark.parametrize("in_replay", [False, True])
def test_running_out_of_memory_is_no_verdict(error, in_replay):
    class Hungry(layers.Layer):
        def call(self, x):
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
            if self.compute_dtype == "float16" and ("run_candidate" if in_replay else "fit") in callers:
                raise error
            return x

    with pytest.raises(OutOfMemoryError, match="Reduce batch_size"):
        audit(lambda: stack(Hungry()))


def test_no_stage_is_blamed_for_a_failure_that_no_pin_cures():
    report = audit(stack, checks=["layer_error", lambda evidence: [Finding("mood", "fail", "Never content.")]])
    assert (report.verdict, report.culprits) == ("fail", ())
    assert "No culprit was found." in str(report)


def test_a_kernel_behind_a_zero_start_is_alive():
    def build():
        model = stack()
        model.layers[0].enable_lora(2)
        return model

    assert statuses(audit(build))["live_kernels"] == "pass"


def test_a_framework_is_not_the_users_code_wherever_it_is_installed(tmp_path):
    (tmp_path / "keras").symlink_to(Path(keras.__file__).parent)
    lines = [(str(tmp_path / "keras" / "src" / "layer.py"), 1), (str(tmp_path / "keras_net.py"), 2)]
    program = f"from mpexp.parts.sources import user_line; print(user_line({lines}))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(mpexp.__file__).parents[1])])}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == f"{tmp_path / 'keras_net.py'}:2"


def test_a_bug_in_mpexp_is_no_crash_of_the_model(monkeypatch):
    monkeypatch.setattr("mpexp.subject.work.ALIGNMENT", None)
    with pytest.raises(TypeError, match="NoneType"):
        mpexp.scan(stack, data()[0], "mixed_bfloat16")


def test_a_scan_that_crashes_is_still_called_a_scan():
    def picky(x):
        assert keras.backend.standardize_dtype(x.dtype) == "float32"
        return x

    report = mpexp.scan(lambda: stack(layers.Lambda(picky, lambda shape: shape, name="picky")), data()[0], repair=True)
    assert (report.culprits[0].where, "confirmed by a scan" in str(report)) == ("picky", True), report
