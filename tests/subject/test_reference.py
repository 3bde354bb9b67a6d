"""The reference is seen to be float32, operation by operation."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp.errors import ModelError
from tests.small import blamed, compiled, data, line_of, stack, statuses, torch_only


class CastsItself(layers.Layer):
    def call(self, x):
        narrow = ops.cast(x, "float16") * 300
        return ops.cast(narrow * ops.rsqrt(ops.mean(ops.square(narrow), -1, keepdims=True)), x.dtype)


class HoldsHalfWeights(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(8, 8), dtype="float16", trainable=False)

    def call(self, x):
        return ops.cast(ops.matmul(ops.cast(x, "float16"), self.kernel), x.dtype)


def audit(build, policy="mixed_float16"):
    return mpexp.audit(build, data(), policy, epochs=2, execution="graph")


def test_a_cast_of_the_models_own_is_widened_so_that_its_harm_shows():
    report = audit(lambda: stack(CastsItself(name="norm")))
    assert blamed(report) == [("norm", "overflow")]
    assert report.culprits[0].source == line_of("return ops.cast(narrow", __file__)


@pytest.mark.slow
def test_harmless_half_precision_weights_pass_against_a_wide_reference():
    report = audit(lambda: stack(HoldsHalfWeights(name="half")))
    assert report.passed, report
    (replay,) = [one for one in report.evidence.replays if one.where == "half"]
    assert 0.3 < replay.output_error < 4


@pytest.mark.slow
def test_a_float32_run_says_what_it_widened():
    report = audit(lambda: stack(CastsItself()), "float32")
    assert statuses(report)["reference"] == "warn"
    assert line_of("narrow = ops.cast", __file__) in str(report)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch's constants are widened too")
def test_what_cannot_be_widened_leaves_no_reference():
    def with_a_half_constant(x):
        return x * ops.cast(ops.exp(ops.convert_to_tensor(np.ones(8, np.float16))), x.dtype)

    with pytest.raises(ModelError, match=r"computes in float16.*no float32 reference"):
        audit(lambda: stack(layers.Lambda(with_a_half_constant)))


def test_a_model_that_is_quantized_to_integers_has_no_reference():
    def build():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(8, name="hidden")])
        model.quantize("int8")
        return model

    with pytest.raises(ModelError, match="quantizes hidden to int8"):
        mpexp.scan(build, data()[0])


@torch_only
def test_torch_autocast_is_off_in_the_reference():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(6, 32), torch.nn.Linear(32, 3)

        def forward(self, x):
            with torch.autocast("cpu", torch.float16):
                hidden = self.first(600 * x)
                return self.last(hidden * torch.rsqrt((hidden * hidden).mean(-1, keepdim=True))).float()

    report = audit(
        lambda: compiled(keras.Sequential([keras.Input((6,)), layers.TorchModuleWrapper(Net(), name="net")]))
    )
    assert blamed(report) == [("net", "overflow")]
    assert report.culprits[0].source == line_of("return self.last(hidden", __file__)
