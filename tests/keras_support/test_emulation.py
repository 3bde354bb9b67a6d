import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp import backend
from mpexp.errors import ModelError
from mpexp.formats.closeness import relative_error
from mpexp.keras_support.emulation import emulate, mixed_rows, product
from mpexp.keras_support.quantization import quantized_layers
from mpexp.settings import Policy
from tests.keras_support.blocks import by_gfloat
from tests.small import data, stack

RECIPES = ["float8_rowwise", "mxfp8", "mxfp4", "nvfp4"]


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def three_products(inputs, kernel, upstream, recipe):
    def forward(primals):
        outputs = product(*primals, recipe)
        return ops.sum(outputs * ops.convert_to_tensor(upstream)), outputs

    outputs, gradients = backend.active().differentiate(forward, list(map(ops.convert_to_tensor, (inputs, kernel))))
    return list(map(ops.convert_to_numpy, (outputs, *gradients)))


@pytest.mark.parametrize("name", RECIPES[:3])
def test_each_product_rounds_along_its_own_summed_axis(name):
    recipe, (x, w, g) = Policy(name).recipe, normal((40, 50), (50, 36), (40, 36))
    rounding = recipe.inputs
    expected = [
        by_gfloat(x, rounding, -1) @ by_gfloat(w, rounding, -2),
        by_gfloat(g, rounding, -1) @ by_gfloat(w, rounding, -1).T,
        by_gfloat(x, rounding, -2).T @ by_gfloat(g, rounding, -2),
    ]
    for found, exact in zip(three_products(x, w, g, recipe), expected, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-4)


def test_the_hadamard_transform_cancels_and_spreads_an_outlier():
    x, g = normal((40, 5), (40, 3))
    x[7] *= 1000
    with backend.active().exact_float32():
        mixed_x, mixed_g = (ops.convert_to_numpy(mixed_rows(ops.convert_to_tensor(one), 16)) for one in (x, g))
    assert relative_error(x.T @ g, mixed_x.T @ mixed_g) < 1e-5
    assert np.abs(mixed_x).max() < np.abs(x).max() / 3


def test_nvfp4s_gradients_are_near_the_true_ones_and_are_drawn_anew_when_the_kernel_moves():
    recipe, (x, w, g) = Policy("nvfp4").recipe, normal((70, 48), (48, 32), (70, 32))
    _, of_inputs, of_kernel = three_products(x, w, g, recipe)
    assert 0.1 < relative_error(g @ w.T, of_inputs) < 0.25
    assert 0.1 < relative_error(x.T @ g, of_kernel) < 0.25
    np.testing.assert_array_equal(three_products(x, w, g, recipe)[2], of_kernel)
    assert not np.array_equal(three_products(x, w * 1.001, g, recipe)[2], of_kernel)


@pytest.mark.parametrize(
    ("equation", "output_shape", "shape"),
    [
        ("abc,cde->abde", (None, 2, 3), (4, 5, 6)),
        ("abcd,cde->abe", (None, 3), (4, 5, 2, 6)),
        ("...x,xy->...y", (3,), (4, 5, 2, 6)),
        ("ab...,bc->ac...", (3,), (4, 6, 5)),
        ("abc,bcd->abd", (5, 3), (4, 5, 6)),
        ("btd,ndh->btnh", (None, 2, 3), (4, 5, 6)),
    ],
)
def test_an_einsum_keeps_its_meaning(equation, output_shape, shape):
    """Small whole numbers are exact in e4m3."""
    rng = np.random.default_rng(0)
    layer, inputs = layers.EinsumDense(equation, output_shape, "relu"), rng.integers(-4, 5, shape).astype("float32")
    layer.build(shape)
    layer.set_weights([rng.integers(-4, 5, layer.kernel.shape)])
    expected = ops.convert_to_numpy(layer(inputs))
    emulate(layer, Policy("mxfp8").precision.quantization)
    np.testing.assert_array_equal(ops.convert_to_numpy(layer(inputs)), expected)
    assert not np.allclose(ops.convert_to_numpy(layer(inputs * 1.01)), expected * 1.01)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("name", ["float8_rowwise", "nvfp4"])
def test_a_built_model_trains_in_a_plain_fit_with_a_ragged_last_batch(name, compiled):
    model = mpexp.build_model(stack, name)
    model.jit_compile = compiled and keras.backend.backend() != "torch"
    losses = model.fit(*data(150), epochs=8, verbose=0).history["loss"]
    assert list(quantized_layers(model)) == ["hidden"]
    assert losses[-1] < 0.7 * losses[0]


def test_a_layer_can_be_left_out_and_a_model_out_of_reach_is_refused():
    model = mpexp.build_model(lambda: stack(layers.Dense(4, name="second")), "mxfp4", keep_bfloat16=["hidden"])
    assert list(quantized_layers(model)) == ["second"]
    with pytest.raises(ModelError, match="no layer that mxfp4 reaches"):
        mpexp.build_model(lambda: keras.Sequential([keras.Input((4, 2)), layers.Conv1D(2, 2)]), "mxfp4")
