"""torchao as an oracle. It runs in the process of the PyTorch backend alone."""

import numpy as np
import pytest

from mpexp.formats.recipes import Rounding
from mpexp.settings import Policy
from tests.keras_support.blocks import awkward, ours
from tests.keras_support.test_emulation import normal, three_products
from tests.small import torch_only

pytestmark = torch_only


def with_broken_blocks():
    values = np.vstack([awkward(), *normal((3, 96))])
    values[-3:, 5] = np.nan, np.inf, -np.inf
    return values


@pytest.mark.parametrize("scale", ["floor", "ceil"])
@pytest.mark.parametrize("elements", ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"])
def test_mx_blocks_equal_torchaos_bit_for_bit(elements, scale):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    dtypes = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e2m1": torch.float4_e2m1fn_x2}
    mode = ScaleCalculationMode.FLOOR if scale == "floor" else ScaleCalculationMode.RCEIL
    values = with_broken_blocks()
    theirs = MXTensor.to_mx(torch.tensor(values), dtypes.get(elements, f"fp6_{elements}"), 32, mode)
    np.testing.assert_array_equal(ours(values, Rounding(elements, 32, scale)), theirs.dequantize(torch.float32))


def test_nvfp4_is_within_a_millionth_of_torchaos():
    """torchao keeps a block's scale normal, so the blocks here are within 2**14 of each other."""
    import torch
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    values = np.vstack([*normal((16, 96)), awkward()[8:10]])
    values[3, 7] = 300
    tensor = torch.tensor(values)
    theirs = NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=per_tensor_amax_to_scale(tensor.abs().max()))
    np.testing.assert_allclose(ours(values, Rounding("e2m1", 16, "e4m3")), theirs.dequantize(torch.float32), rtol=1e-6)


def their_layer(name, inputs, outputs):
    import torch
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear
    from torchao.prototype.moe_training.mxfp8_linear import KernelPreference, MXFP8Linear

    if name == "mxfp8":
        return MXFP8Linear(inputs, outputs, bias=False, kernel_preference=KernelPreference.EMULATED)
    config = Float8LinearConfig.from_recipe_name("rowwise")
    object.__setattr__(config, "emulate", True)
    return Float8Linear.from_float(torch.nn.Linear(inputs, outputs, bias=False), config)


@pytest.mark.parametrize("name", ["mxfp8", "float8_rowwise"])
def test_a_layers_output_and_gradients_equal_torchaos(name):
    import torch

    x, w, g = normal((64, 96), (96, 32), (64, 32))
    x[:, 5] *= 100
    layer, inputs = their_layer(name, *w.shape), torch.tensor(x, requires_grad=True)
    layer.weight.data = torch.tensor(w.T.copy())
    outputs = layer(inputs)
    outputs.backward(torch.tensor(g))
    expected = outputs.detach(), inputs.grad, layer.weight.grad.T
    for found, exact in zip(three_products(x, w, g, Policy(name).recipe), expected, strict=True):
        np.testing.assert_allclose(found, exact, rtol=1e-5, atol=1e-4)
