"""Small models and data for tests that train."""

from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

tensorflow_only = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="written for TensorFlow")
torch_only = pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs KERAS_BACKEND=torch")


@contextmanager
def users_tensor_float32():
    """Unlike the others, PyTorch has it on by default only for convolutions."""
    if keras.backend.backend() != "torch":
        yield
        return
    import torch

    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def data(rows=128):
    x = np.random.default_rng(0).normal(size=(rows, 6)).astype("float32")
    return x, x[:, :3].argmax(axis=1).astype("int32")


def compiled(model, optimizer=None):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.Adam(1e-2), loss, metrics=["accuracy"])
    return model


def stack(*middle, optimizer=None):
    hidden, head = layers.Dense(8, name="hidden"), layers.Dense(3, dtype="float32", name="head")
    return compiled(keras.Sequential([keras.Input((6,)), hidden, *middle, head], name="model"), optimizer)


def statuses(report):
    return {finding.check: finding.status for finding in report.findings}


def blamed(report):
    return [(culprit.where, culprit.cause) for culprit in report.culprits]


def line_of(code, file):
    """`file:line` of the one line that holds `code`, other than the test's own mention of it."""
    lines = enumerate(Path(file).read_text().splitlines(), 1)
    (number,) = [number for number, line in lines if code in line and "line_of(" not in line]
    return f"{file}:{number}"
