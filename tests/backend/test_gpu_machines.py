"""What a machine with a GPU does differently before any arithmetic, imitated on one without."""

import multiprocessing
import operator
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

import mpexp
from mpexp import backend
from mpexp.data.dataset import Dataset
from mpexp.errors import OutOfMemoryError, raise_if_out_of_memory
from mpexp.keras_support import internals
from mpexp.models.recurrent import lstm
from mpexp.parts.sources import load_function
from tests.small import compiled, data, tensorflow_only

ACTIVE, ROOT = backend.active(), Path(__file__).parents[2]
torch_only = pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs KERAS_BACKEND=torch")
jax_only = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs KERAS_BACKEND=jax")
WORKERS = """
def row(index):
    return 2 * index

class Batches:
    use_multiprocessing = True

    def __getitem__(self, index):
        return row(index)

def data():
    return Batches()
"""


def test_a_spawned_worker_reads_a_dataset_of_the_users_file(tmp_path):
    (tmp_path / "batches.py").write_text(WORKERS)
    batches = Dataset(load_function(f"{tmp_path}/batches.py:data")()).train
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(operator.getitem, (batches, 3)).get(60) == 6


@pytest.mark.parametrize(
    ("text", "is_certain"),
    [
        ("Failed copying input tensor in order to run AssignVariableOp: Dst tensor is not initialized.", True),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", False),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False),
        ("Unable to find a valid cuDNN algorithm to run convolution", False),
    ],
)
def test_a_full_gpu_is_no_verdict(text, is_certain):
    with pytest.raises(OutOfMemoryError) as refusal:
        raise_if_out_of_memory(RuntimeError(text))
    assert (text not in str(refusal.value)) == is_certain


@pytest.mark.parametrize(
    ("arguments", "extras"), [([], "[gpu]"), (["backend=jax"], "[jax,jax-gpu]"), (["backend=torch"], "[torch]")]
)
def test_only_one_backend_gets_cudas_libraries(arguments, extras, tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    for name, line in ("nvidia-smi", "echo GPU 0"), (".venv/bin/python", 'echo "$@"'):
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([tmp_path / "scripts/run", *arguments], env=environment, capture_output=True, text=True)
    assert done.stderr.strip().endswith(f"{tmp_path}{extras}")


def test_an_accelerator_that_is_not_used_is_named():
    if keras.backend.backend() == "torch":
        present = mock.patch.object(internals, "default_torch_device", lambda: "tpu")
    elif keras.backend.backend() == "jax":
        present = mock.patch("jax.devices", lambda: [mock.Mock(platform="tpu")])
    else:
        present = mock.patch("tensorflow.config.list_physical_devices", lambda: [mock.Mock(device_type="TPU")])
    with present, mock.patch.object(ACTIVE, "first_gpu", lambda: None):
        assert "tpu" in backend.select_device().warnings[0].lower()
        assert backend.select_device("cpu").warnings == ()
        with pytest.raises(mpexp.MpexpError, match=r"(?i)tpu"):
            backend.select_device("gpu")


@tensorflow_only
def test_work_on_the_cpu_does_not_take_the_memory_of_a_gpu_beside_it():
    with (
        mock.patch("tensorflow.config.get_visible_devices", lambda kind: ["card"]),
        mock.patch("tensorflow.config.experimental.set_memory_growth") as growth,
    ):
        assert backend.select_device("cpu").kind == "cpu"
    growth.assert_called_once_with("card", True)


@jax_only
def test_on_the_cpu_attention_does_not_take_the_kernel_of_a_gpu_beside_it():
    def build():
        x = keras.Input((8, 16))
        pooled = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 8)(x, x))
        return keras.Model(x, layers.Dense(1, dtype="float32")(pooled))

    x = np.random.default_rng(0).normal(size=(32, 8, 16)).astype("float32")
    with (
        mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200),
        mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", lambda capability: True),
    ):
        report = mpexp.scan(build, x, "mixed_bfloat16", device="cpu")
    assert report.passed, report


@jax_only
def test_the_saved_lstm_does_not_ask_for_cudnn(tmp_path):
    x = np.zeros((4, 2, 3), "float32")
    lstm(Dataset((x, np.arange(4) % 3), classes=3), keras.optimizers.Adam()).save(tmp_path / "model.keras")
    with mock.patch.object(internals.recurrences(), "cudnn_ok") as asked:
        assert keras.saving.load_model(tmp_path / "model.keras")(x).shape == (4, 3)
    asked.assert_not_called()


@torch_only
def test_the_products_of_a_fused_recurrent_layer_are_counted():
    import torch

    module, x = torch.nn.LSTM(3, 5), torch.zeros(7, 2, 3)
    assert ACTIVE.multiply_adds(lambda: module(x)) == {"float32": 7 * 2 * 4 * 5 * (3 + 5)}


def test_a_recurrent_layer_is_counted_without_cudnn():
    counted, count = [], ACTIVE.multiply_adds

    def noting(function):
        counted.append(internals.recurrences().cudnn_ok(*[None] * 4))
        return count(function)

    def build():
        return compiled(keras.Sequential([keras.Input((6,)), layers.Dense(3)]))

    with (
        mock.patch.object(internals.recurrences(), "cudnn_ok", lambda *arguments: True),
        mock.patch.object(ACTIVE, "running_on", lambda kind: nullcontext(set())),
        mock.patch.object(ACTIVE, "multiply_adds", noting),
    ):
        mpexp.scan(build, data(32)[0], "mixed_bfloat16")
    assert set(counted) == {False}


@torch_only
@pytest.mark.parametrize(
    "setting", ["torch.backends.fp32_precision = 'tf32'", "torch.set_float32_matmul_precision('medium')"]
)
def test_the_reference_is_float32_under_each_of_pytorchs_settings(setting):
    program = f"""
import torch
from mpexp.backend.torch import BACKEND, ON_THE_CPU, PRECISIONS
def precisions():
    return [one.fp32_precision for one in (*PRECISIONS.values(), *ON_THE_CPU)]
{setting}
before = precisions()
with BACKEND.exact_float32():
    assert set(precisions()) == {{"ieee"}}
assert precisions() == before and BACKEND.uses_tensor_float32()
exec(BACKEND.tensor_float32_off)
assert not BACKEND.uses_tensor_float32()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@torch_only
@pytest.mark.parametrize(("hip", "capability"), [(None, (8, 1)), ("6.2", None)])
def test_the_card_is_the_one_that_keras_chose(hip, capability):
    with (
        mock.patch.object(internals, "default_torch_device", lambda: "cuda:1"),
        mock.patch("torch.version.hip", hip),
        mock.patch.multiple(
            "torch.cuda",
            is_available=lambda: True,
            get_device_name=lambda card: f"card {card}",
            get_device_capability=lambda card: (8, card),
        ),
    ):
        assert ACTIVE.first_gpu() == ("card 1", capability)


@torch_only
def test_the_workspace_of_cublas_is_there_before_memory_is_first_read():
    from mpexp.backend import torch as torch_backend

    torch_backend._start_libraries.cache_clear()
    with mock.patch.multiple("torch.cuda", memory_allocated=int, max_memory_allocated=int, reset_peak_memory_stats=int):
        products = [ACTIVE.multiply_adds(ACTIVE.take_memory).total() for _ in range(2)]
    assert products[0] > products[1] == 0
