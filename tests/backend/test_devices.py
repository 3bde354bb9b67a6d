import os

import pytest

import mpexp
from mpexp import backend
from tests.small import data, stack

has_gpu = backend.select_device().kind == "gpu"
without_gpu = pytest.mark.skipif(has_gpu, reason="needs a machine without a GPU")


@without_gpu
def test_asking_for_an_absent_gpu_is_an_error():
    with pytest.raises(mpexp.MpexpError, match="GPU"):
        backend.select_device("gpu")


@without_gpu
def test_a_gpu_that_the_backend_cannot_see_is_named_with_the_fix(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'Tesla T4'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (warning,) = backend.select_device().warnings
    assert "Tesla T4" in warning and "pip install" in warning
    assert backend.select_device("cpu").warnings == ()


def test_an_old_gpu_has_no_fast_path_for_bfloat16():
    device = backend.Device("Tesla T4", "gpu", capability=(7, 5))
    assert device.slow_path("float16") is None
    assert "8.0" in device.slow_path("bfloat16")


@pytest.mark.skipif(not has_gpu, reason="needs a GPU")
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_an_audit_on_the_gpu(policy):
    report = mpexp.audit(stack, data(), policy, device="gpu")
    assert report.passed and report.device != "cpu", report
