"""Repairs of models that the user did not write."""

import runpy

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp.keras_support.tensors import to_array
from mpexp.parts.sources import telling_line
from tests.small import blamed, data, line_of, stack

pytestmark = pytest.mark.slow


class Unit(layers.Layer):
    def call(self, x):
        return 300 * x * ops.rsqrt(ops.mean(ops.square(300 * x), axis=-1, keepdims=True))


def loaded():
    """Keras makes these layers from their configurations, as it does those of a preset."""
    configs = [{"name": name} for name in ("north", "east", "south", "west")]
    return stack(*map(Unit.from_config, configs), layers.Dense(8))


@pytest.fixture(scope="module")
def repaired():
    return mpexp.audit(loaded, data(), epochs=2, repair=True)


@pytest.mark.exhaustive
def test_layers_of_one_class_share_one_pin(repaired):
    assert (repaired.repair.keep_float32, repaired.repair.verified) == (("Unit",), True)
    model = mpexp.build_model(loaded, keep_float32=repaired.repair.keep_float32)
    assert [layer.compute_dtype for layer in model.layers] == ["float16", *["float32"] * 4, "float16", "float32"]


def test_the_advice_is_a_program_that_works_without_mpexp(repaired, tmp_path):
    exact, model = mpexp.build_model(loaded, "float32"), mpexp.build_model(loaded)
    model.set_weights(exact.get_weights())
    x = data()[0]
    assert not np.allclose(to_array(model(x)), to_array(exact(x)), atol=0.02)
    code = "\n".join(repaired.repair.advice)
    assert "mpexp" not in code
    (tmp_path / "pasted.py").write_text(code)
    runpy.run_path(str(tmp_path / "pasted.py"), {"model": model})
    np.testing.assert_allclose(to_array(model(x)), to_array(exact(x)), atol=0.02)


def test_code_to_paste_is_not_offered_where_it_comes_too_late():
    class Gain(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.gain = ops.cast(ops.array(1e5), self.compute_dtype)

        def call(self, x):
            return x * ops.cast(self.gain, x.dtype) / 1e5

    def build():
        return stack(Gain.from_config({"name": "gain"}))

    repair = mpexp.scan(build, data()[0], repair=True).repair
    assert repair.keep_float32 == ("gain",)
    assert "model = mpexp.build_model(build, 'mixed_float16', keep_float32=['gain'])" in repair.advice


def test_a_mask_times_zero_is_not_put_down_to_an_infinity_that_float32_has_too():
    class Masked(layers.Layer):
        def call(self, x):
            buckets = ops.minimum(ops.maximum(ops.log(ops.cast(ops.arange(8), x.dtype)), 0), 1)
            padding = ops.cast(ops.arange(8) > 6, x.dtype) * ops.cast(ops.array(-1e9), x.dtype)
            return ops.softmax(x + buckets + padding)

    report = mpexp.scan(lambda: stack(Masked(name="masked")), data()[0])
    assert blamed(report) == [("masked", "overflow")]
    assert "Multiplied by zero" in report.culprits[0].message
    assert report.culprits[0].source == line_of("padding = ops.cast", __file__)


def test_a_line_in_an_installed_library_serves_where_the_user_has_none():
    framework, library = (keras.__file__, 1), (pytest.__file__, 2)
    assert telling_line([framework, library]) == f"{library[0]}:2"
    assert telling_line([framework, library, (__file__, 3)]) == f"{__file__}:3"
    assert telling_line([framework, library], callers=[library]) is None
