import keras
import numpy as np
import pytest
from keras import layers

import mpexp
from mpexp.keras_support.paths import layer_paths, variable_paths
from tests.small import compiled, data, stack


class Late(layers.Layer):
    """Creates its sublayers at the first call."""

    def build(self, shape):
        self.first, self.second = layers.Dense(4), keras.Sequential([layers.Dense(4, name="deep")], name="inner")

    def call(self, x):
        return self.second(self.first(x))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.entry, self.late = layers.Identity(dtype="float32", name="entry"), Late(name="late")

    def call(self, x):
        return self.entry(x), self.late(x)


def dtypes(model):
    return {path: layer.compute_dtype for path, layer in layer_paths(model).items()}


@pytest.mark.parametrize(
    ("pins", "half"),
    [
        ([], {"late", "late/dense", "late/inner", "late/inner/deep"}),
        (["late"], set()),
        (["late/dense"], {"late", "late/inner", "late/inner/deep"}),
        (["late/inner"], {"late", "late/dense"}),
        (["*/deep"], {"late", "late/dense", "late/inner"}),
    ],
)
def test_policy_and_pins_hold_for_layers_created_at_the_first_call(pins, half):
    model = mpexp.build_model(Net, "mixed_bfloat16", pins)
    layers.Dense(1)  # Shifts Keras's automatic names.
    model(data()[0])
    assert {path for path, dtype in dtypes(model).items() if dtype == "bfloat16"} == half
    assert keras.config.dtype_policy().name == "float32"


def test_a_pin_applies_before_a_functional_model_calls_the_layer():
    def build():
        return stack(layers.Lambda(lambda x: keras.ops.rfft(x)[0], output_shape=(5,), name="fft[1]"))

    model = mpexp.build_model(build, "mixed_bfloat16", ["fft[1]"])
    assert dtypes(model) == {"hidden": "bfloat16", "fft[1]": "float32", "head": "float32"}


def test_the_input_pin_stops_the_cast_of_a_subclassed_model():
    x = np.full((1, 6), 1001, "float32")
    assert float(mpexp.build_model(Net, "mixed_bfloat16")(x)[0][0, 0]) == 1000
    assert float(mpexp.build_model(Net, "mixed_bfloat16", ["input"])(x)[0][0, 0]) == 1001


def test_the_input_pin_covers_the_first_layer_of_a_sequential_model():
    model = mpexp.build_model(lambda: stack(layers.ReLU(name="relu")), keep_float32=["input"])
    assert dtypes(model) == {"hidden": "float32", "relu": "float16", "head": "float32"}


def test_the_loss_pin():
    def build():
        model = stack()
        model.compile("sgd", keras.losses.MeanSquaredError(dtype=keras.config.dtype_policy()))
        return model

    assert mpexp.build_model(build).loss.dtype == "float16"
    assert mpexp.build_model(build, keep_float32=["loss"]).loss.dtype == "float32"


def test_float32_overrides_a_builder_that_names_a_half_policy():
    model = mpexp.build_model(lambda: stack(layers.Dense(3, dtype="mixed_float16")), "float32")
    assert set(dtypes(model).values()) == {"float32"}


def test_pins_do_not_change_the_seeded_weights():
    weights = []
    for pins in ([], ["hidden"]):
        keras.utils.set_random_seed(3)
        weights.append(mpexp.build_model(stack, keep_float32=pins).get_weights()[0])
    np.testing.assert_array_equal(*weights)


@pytest.mark.parametrize(("loss_scale", "factor"), [("auto", 2**15), ("dynamic", 2**15), ("none", 1), (128, 128)])
def test_loss_scale(loss_scale, factor):
    assert float(mpexp.build_model(stack, loss_scale=loss_scale).optimizer.scale_loss(1.0)) == factor


def test_a_mistyped_pin_lists_the_near_ones():
    with pytest.raises(mpexp.MpexpError, match=r"'hiden'.*Choose from: hidden"):
        mpexp.build_model(stack, keep_float32=["hiden"])


def test_the_global_policy_survives_a_builder_that_sets_it_and_raises():
    def build():
        keras.backend.clear_session(free_memory=False)
        keras.config.set_dtype_policy("float16")
        raise KeyError

    with pytest.raises(KeyError):
        mpexp.build_model(build)
    assert keras.config.dtype_policy().name == "float32"


def test_a_pinned_model_saves_and_loads_in_plain_keras(tmp_path):
    mpexp.build_model(lambda: stack(layers.ReLU(name="relu")), keep_float32=["relu"]).save(tmp_path / "m.keras")
    assert dtypes(keras.models.load_model(tmp_path / "m.keras")) == {
        "hidden": "float16",
        "relu": "float32",
        "head": "float32",
    }


def test_paths_tell_nested_models_apart_and_give_a_shared_layer_its_first():
    shared = layers.Dense(6, name="shared")
    towers = [keras.Sequential([layers.Dense(6, name="dense"), shared], name=name) for name in ("left", "right")]
    model = compiled(keras.Sequential([keras.Input((6,)), *towers]))
    assert list(layer_paths(model)) == ["left", "left/dense", "left/shared", "right", "right/dense"]
    assert len(variable_paths(model)) == len(model.variables)
