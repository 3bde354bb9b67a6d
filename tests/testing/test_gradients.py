"""The mock gradients, and mpexp's own gradient statistics tested with them."""

import sys
from importlib.util import find_spec

import keras
import numpy as np
import pytest

from mpexp import MpexpError, backend
from mpexp.backend.gradients import loss_scale, measure_gradients, was_skipped
from mpexp.engine.measures import lost_share, worst_error
from mpexp.formats.closeness import widen
from mpexp.formats.floats import format_of
from mpexp.monitor import step_metrics
from mpexp.testing import assert_close, from_numpy, mock_gradients, to_numpy

ACTIVE = keras.backend.backend()
FRAMEWORKS = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(name), reason=f"needs {name}: pip install {name}"))
    for name in ("numpy", "tensorflow", "jax", "torch")
]
on_tensorflow = pytest.mark.skipif(ACTIVE != "tensorflow", reason="only TensorFlow has sparse gradients")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_framework_gets_the_same_values(framework, dtype):
    rng = np.random.default_rng(3)
    expected = {
        "random": [rng.normal(size=shape) for shape in [(64, 32), (32,), (32, 16), (16,), (16, 1), (1,)]],
        "ones": [np.ones(shape) for shape in [(5, 5), (4,), (1,)]],
        "zeros": [np.zeros(shape) for shape in [(5, 5), (4,), (1,)]],
    }
    for kind, arrays in expected.items():
        tensors = mock_gradients(framework, kind, seed=3, dtype=dtype)
        assert all(type(tensor).__module__.startswith(framework) for tensor in tensors)
        assert (type(tensors[0]).__name__ == "IndexedSlices") == (framework == "tensorflow")
        for tensor, array in zip(tensors, arrays, strict=True):
            np.testing.assert_array_equal(to_numpy(tensor), array.astype(dtype), strict=True)
        assert_close(tensors, [array.astype(dtype) for array in arrays], rtol=0, atol=0)


def test_an_absent_or_unknown_framework_is_a_clear_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MpexpError, match="pip install torch"):
        mock_gradients("torch")
    with pytest.raises(MpexpError, match="Choose from: numpy, tensorflow, jax, torch"):
        mock_gradients("mxnet")


def test_jax_does_not_narrow_float64_in_silence():
    pytest.importorskip("jax")
    with pytest.raises(MpexpError, match="narrow float64"):
        from_numpy(np.ones(2), "jax")


def test_a_torch_gradient_converts_while_sparse_or_attached_to_its_graph():
    torch = pytest.importorskip("torch")
    table = torch.nn.Embedding(3, 1, sparse=True)
    output = table(torch.tensor([2, 2, 0]))
    output.sum().backward()
    assert to_numpy(table.weight.grad).tolist() == [[1], [0], [2]]
    assert to_numpy(output).shape == (3, 1)


def repeated(gradient):
    """The rows of a sparse gradient, folded onto five indices."""
    return type(gradient)(gradient.values, gradient.indices % 5, gradient.dense_shape)


def observe(gradients, optimizer):
    """What the monitor logs when a training step hands these gradients to the optimizer."""
    model = keras.Model()
    weights = [model.add_weight(to_numpy(gradient).shape, "zeros") for gradient in gradients]
    model.optimizer = optimizer
    optimizer.build(weights)
    tap = backend.active().tap_gradients(model)
    optimizer.apply(gradients, weights)
    tap.close()
    step = tap.read()
    return step_metrics(step, tuple(map(str, range(len(weights)))), step.skipped)


@on_tensorflow
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_the_monitors_norms_add_up_repeated_indices_and_undo_the_scale(scale):
    first, *others = mock_gradients("tensorflow")
    arrays = list(map(widen, mock_gradients()))
    arrays[0] = np.pad([arrays[0][row::5].sum(0) for row in range(5)], ((0, 59), (0, 0)))
    assert_close(repeated(first), arrays[0], rtol=1e-7, atol=0)
    optimizer = keras.optimizers.SGD()
    scaler = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=scale) if scale else optimizer
    logs = observe([repeated(first), *others], scaler)
    norms = np.array([np.linalg.norm(array) for array in arrays]) / (scale or 1)
    assert_close([logs[f"grad_norm/{index}"] for index in range(6)], norms, rtol=1e-6, atol=0)
    assert logs["grad_norm"] == pytest.approx(np.linalg.norm(norms), rel=1e-6)


@on_tensorflow
def test_repeated_rows_that_cancel_have_no_norm():
    ones = mock_gradients("tensorflow", "ones")[0]
    cancelling = type(ones)(ones.values * [[1], [-1], [2], [-1], [-1]], ones.indices * 0, ones.dense_shape)
    assert observe([cancelling], keras.optimizers.SGD())["grad_norm"] == 0


@pytest.mark.parametrize(("kind", "expected"), [("ones", [5, 2, 1]), ("zeros", [0, 0, 0])])
def test_scaled_half_precision_gradients_neither_overflow_the_norm_nor_count_as_skipped(kind, expected):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    gradients = [from_numpy(array * 2**15, ACTIVE) for array in mock_gradients("numpy", kind, dtype="float16")]
    scale = loss_scale(optimizer)
    rows = measure_gradients(gradients, scale)
    assert (to_numpy(rows)[:, 0].tolist(), float(scale)) == (expected, 2**15)
    assert float(was_skipped(rows, scale, scale)) == 0
    assert float(was_skipped(measure_gradients([gradients[0] / 0, *gradients[1:]], scale), scale, scale / 2)) == 1


def test_the_replays_figures():
    exact, half = (list(map(widen, mock_gradients(dtype=dtype))) for dtype in ("float64", "float16"))
    assert 0.1 < worst_error(exact, half, [0.0] * 6) / format_of("float16").roundoff < 1
    # Under 2**-25 a value rounds to zero. Of a normal's magnitude, 1 - exp(-1/2) lies within one deviation.
    assert lost_share(exact[0], 2.0**-25, format_of("float16")) == pytest.approx(1 - np.exp(-0.5), abs=0.04)
    assert lost_share(widen(mock_gradients(kind="zeros")[0]), 1.0, format_of("float16")) == 0
