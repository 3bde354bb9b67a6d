import keras
import numpy as np
import pytest
from keras import layers

import mpexp
from mpexp.errors import ModelError
from mpexp.keras_support.paths import layer_paths
from mpexp.models.custom import custom
from mpexp.parts.sources import load_module
from tests.small import compiled, data, stack

LAYERS = """
import keras

class Twice(keras.layers.Layer):
    def build(self, shape):
        self.inner = keras.layers.Dense(8, name="inner")
        self.inner.build(shape)

    def call(self, x):
        return 2 * self.inner(x)
"""


def load(path, policy="mixed_float16", **options):
    return mpexp.build_model(lambda: custom(None, keras.optimizers.SGD(), source=str(path), **options), policy)


def policies(model):
    return {path: layer.dtype_policy.name for path, layer in layer_paths(model).items()}


def test_a_saved_model_is_retyped_and_keeps_its_trained_weights(tmp_path):
    model = stack(keras.Sequential([layers.Dense(4, name="deep")], name="nested"))
    model.fit(*data(), verbose=0)
    model.save(tmp_path / "m.keras")
    loaded = load(tmp_path / "m.keras")
    assert set(policies(loaded).values()) == {"mixed_float16"}
    assert isinstance(loaded.optimizer, keras.optimizers.LossScaleOptimizer)
    assert int(loaded.optimizer.iterations.numpy()) == 0
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert keras.backend.standardize_dtype(loaded(data()[0]).dtype) == "float16"


def test_a_model_saved_in_half_precision_keeps_its_float32_layers(tmp_path):
    mpexp.build_model(stack).save(tmp_path / "m.keras")
    assert policies(load(tmp_path / "m.keras", "mixed_bfloat16")) == {"hidden": "mixed_bfloat16", "head": "float32"}
    assert type(load(tmp_path / "m.keras", "float32").optimizer) is keras.optimizers.Adam


def test_custom_layers_come_from_the_named_module(tmp_path):
    (module := tmp_path / "own.py").write_text(LAYERS)
    stack(load_module(str(module)).Twice(name="twice")).save(tmp_path / "m.keras")
    with pytest.raises(ModelError, match=r"Twice.*model\.module"):
        load(tmp_path / "m.keras")
    assert policies(load(tmp_path / "m.keras", module=str(module)))["twice/inner"] == "mixed_float16"


def test_code_in_a_saved_model_is_not_run(tmp_path):
    compiled(stack(layers.Lambda(lambda x: 2 * x))).save(tmp_path / "m.keras")
    with pytest.raises(ModelError, match="safe mode"):
        load(tmp_path / "m.keras")


def test_an_uncompiled_model_takes_its_loss_from_the_config(tmp_path):
    keras.Sequential([keras.Input((6,)), layers.Dense(1)]).save(tmp_path / "m.keras")
    assert type(load(tmp_path / "m.keras", "float32", loss="mse").optimizer) is keras.optimizers.SGD
    with pytest.raises(ModelError, match=r"model\.loss="):
        mpexp.audit(lambda: load(tmp_path / "m.keras", "float32"), data())
    with pytest.raises(ModelError, match=r"Choose from.*mean_squared_error"):
        load(tmp_path / "m.keras", loss="squared")
