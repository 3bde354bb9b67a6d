"""Run with KERAS_BACKEND=jax."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp import backend
from mpexp.keras_support.internals import replaced
from tests.small import compiled, data

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs KERAS_BACKEND=jax")


def test_a_cpu_multiplies_in_float16_and_adds_in_float32_only_inside_an_audit():
    import jax

    left, right = np.random.default_rng(0).uniform(1, 200, (2, 4, 64)).astype("float32")

    def product():
        return jax.jit(lambda a, b: jax.numpy.matmul(a, b.T, precision="F16_F16_F32"))(left, right)

    with backend.active().running_on(backend.select_device("cpu").kind) as cautions:
        result = product()
    rounded = [side.astype("float16").astype("float64") for side in (left, right)]
    np.testing.assert_allclose(result, rounded[0] @ rounded[1].T, rtol=1e-6)
    assert len(cautions) == 1
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match="not supported"):
        product()


def test_a_gpu_is_spared_the_tuning_of_eager_products_but_not_of_a_step():
    from jax._src import compiler

    from mpexp.backend.jax import UNTUNED, untuned_lone_products

    x, options = ops.ones((3, 7, 11, 5)), []

    def noting(compile_):
        def note(client, program, devices, chosen, *args, **kwargs):
            options.append(dict(chosen.env_option_overrides))
            return compile_(client, program, devices, chosen, *args, **kwargs)

        return note

    def is_untuned(work):
        options.clear()
        with replaced(compiler, "compile_or_get_cached", noting), untuned_lone_products():
            work()
        assert options
        return UNTUNED in options

    assert is_untuned(lambda: layers.Dense(13)(x))
    assert is_untuned(lambda: layers.EinsumDense("abcd,de->abce", (7, 11, 17))(x))
    assert is_untuned(lambda: layers.Conv2D(13, 3)(x))
    assert not is_untuned(lambda: backend.active().compiled(lambda x: ops.matmul(x, x[0, 0].T))(x))


def test_float16_attention_on_a_cpu_passes_with_a_caution():
    def build():
        inputs = keras.Input((6,))
        steps = layers.Reshape((2, 3))(inputs)
        attended = layers.Flatten()(layers.MultiHeadAttention(1, 4)(steps, steps))
        return compiled(keras.Model(inputs, layers.Dense(3, dtype="float32")(attended)))

    report = mpexp.audit(build, data(64), epochs=2, device="cpu")
    assert report.passed, report
    assert ["need a GPU" in one.message for one in report.findings if one.check == "device"] == [True]
