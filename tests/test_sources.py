"""A model that exists, another method than predict, and data in the forms that people hand over."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import softmax

import mpexp
from mpexp.data.files import folder, lines
from mpexp.data.splits import as_dataset
from mpexp.errors import DataError, ModelError
from tests.small import blamed, data, line_of, stack, tensorflow_only, torch_only

X, Y = data()


class Gain(layers.Layer):
    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return ops.tanh(x * self.factor / self.factor)


class Forgetful(Gain):
    def get_config(self):
        return {"name": self.name}


class Coder(keras.Model):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor, self.first, self.second = factor, layers.Dense(4, name="first"), layers.Dense(2, name="second")

    def call(self, x):
        return self.first(x)

    def decode(self, x):
        return ops.tanh(ops.square(self.second(x) * self.factor) / self.factor**2 * 0.1)

    def describe(self, x):
        values = ops.convert_to_numpy(ops.cast(self.decode(x), "float32"))
        return [" ".join("high" if value > 0.1 else "low" if value > 0 else "none" for value in row) for row in values]


def snapshot(model):
    return [one.numpy().tolist() for one in (*model.variables, *model.optimizer.variables)], model.to_json()


@pytest.mark.slow
def test_a_model_is_audited_and_repaired_and_left_as_it_was():
    model = stack(Gain(1e5, name="gain"))
    model.fit(X, Y, verbose=0)
    before = snapshot(model)
    report = mpexp.audit(model, {"train": (X, Y), "validation": (X[:32], Y[:32])}, epochs=2, repair=True)
    assert blamed(report)[0] == ("gain", "overflow")
    assert "val_loss" in report.metrics["baseline"]
    assert snapshot(model) == before
    names = {"model": model, "mpexp": mpexp}
    exec("\n".join(report.repair.advice), names)
    assert [layer.compute_dtype for layer in names["model"].layers] == ["float16", "float32", "float16"]
    np.testing.assert_allclose(names["model"].predict(X, verbose=0), model.predict(X, verbose=0), atol=0.02)


def test_a_copy_has_the_weights_the_lambdas_and_the_frozen_layers():
    model = stack(layers.Lambda(lambda x: ops.sin(x)))
    model.layers[0].trainable = False
    copy = mpexp.build_model(model, "mixed_bfloat16")
    assert (copy.layers[0].compute_dtype, len(copy.trainable_weights), copy.compiled) == ("bfloat16", 2, True)
    np.testing.assert_allclose(
        ops.convert_to_numpy(ops.cast(copy(X), "float32")), ops.convert_to_numpy(model(X)), atol=0.05
    )


class Net(keras.Model):
    """It has no get_config, and keeps only one of its arguments."""

    def __init__(self, width, activation="relu"):
        super().__init__()
        self.width, self.hidden = width, layers.Dense(width, activation, name="hidden")

    def call(self, x):
        return self.hidden(x)


def test_a_subclassed_model_is_copied():
    model = Net(5)
    model(X)
    copy = mpexp.build_model(model)
    assert copy.hidden.compute_dtype == "float16"
    np.testing.assert_array_equal(copy.get_weights()[0], model.get_weights()[0])


@tensorflow_only
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_copy_has_what_its_layers_adapted_to(is_saved, tmp_path):
    codes = np.array([[7], [9], [9], [30]])
    lookup, centre = layers.IntegerLookup(output_mode="one_hot"), layers.Normalization()
    lookup.adapt(codes), centre.adapt(lookup(codes).numpy())
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, centre, layers.Dense(2)])
    model.save(tmp_path / "net.keras")
    copy = mpexp.build_model(tmp_path / "net.keras" if is_saved else model, "float32")
    np.testing.assert_array_equal(copy(codes), model(codes))


def test_a_model_whose_config_forgets_an_argument_is_refused():
    with pytest.raises(ModelError, match="gives hidden another `activation`: 'relu' for 'tanh'"):
        mpexp.build_model(Net(5, "tanh"))
    with pytest.raises(ModelError, match=r"gives gain another `factor`: 1\.0 for 300\.0"):
        mpexp.scan(stack(Forgetful(300.0, name="gain")), X)


def test_a_builder_that_loads_a_file_is_refused_and_its_path_is_taken(tmp_path):
    stack().save(tmp_path / "net.keras")
    with pytest.raises(ModelError, match="or the path of its"):
        mpexp.build_model(lambda: keras.saving.load_model(tmp_path / "net.keras"))
    assert mpexp.scan(tmp_path / "net.keras", X, execution="eager").passed


@pytest.mark.slow
def test_a_scan_gives_the_figures_of_serving():
    model = stack()
    report = mpexp.scan(model, X, "mixed_bfloat16", execution="eager")
    sides = model, mpexp.build_model(model, "mixed_bfloat16")
    exact, found = (softmax(ops.convert_to_numpy(ops.cast(side(X), "float32")), axis=1) for side in sides)
    figures = report.metrics["candidate"]
    assert figures["top_agreement"] == np.mean(exact.argmax(axis=1) == found.argmax(axis=1))
    assert figures["largest_probability_change"] == pytest.approx(np.abs(exact - found).max(), rel=0.01)
    assert figures["weight_bytes"] == 4 * model.count_params()
    assert "latency of a batch" in str(report)


def coder(factor):
    model = Coder(factor)
    model(X), model.decode(X)
    return model


@pytest.mark.slow
def test_another_method_is_scanned_in_the_place_of_predict():
    assert mpexp.scan(lambda: coder(1000.0), X).passed
    assert mpexp.scan(lambda: coder(1.0), X, method="decode").passed
    report = mpexp.scan(lambda: coder(1000.0), X, method="decode")
    assert blamed(report)[0] == ("decode", "overflow")
    assert report.culprits[0].source == line_of("ops.square(self.second", __file__)


@pytest.mark.slow
def test_a_method_that_writes_text_is_compared_word_by_word():
    sound, faulty = (mpexp.scan(lambda f=factor: coder(f), X, method="describe") for factor in (1.0, 1e-5))
    assert sound.passed and "texts from describe are float32's" in str(sound.findings)
    assert faulty.failed_checks == ["predictions"]


def test_a_method_that_the_model_lacks_is_refused():
    with pytest.raises(ModelError, match="has no method 'generate'"):
        mpexp.scan(stack, X, method="generate")


@torch_only
def test_a_bare_module_gets_the_lines_that_wrap_it():
    import torch

    for given in (torch.nn.Linear(6, 3), lambda: torch.nn.Linear(6, 3)):
        with pytest.raises(ModelError, match=r"keras\.layers\.TorchModuleWrapper"):
            mpexp.scan(given, X)


def test_two_datasets_are_told_from_two_inputs_and_two_outputs():
    first, second = iter([(X, Y)]), iter([(X, Y)])
    assert as_dataset((first, second)).validation is second
    assert len(as_dataset(((X, Y), (X[:9], Y[:9]))).validation[0]) == 9
    assert as_dataset(((X, X), (Y, Y))).validation is None
    with pytest.raises(DataError, match="given twice"):
        as_dataset((first, second), validation=(X, Y))


def test_lines_are_read_as_people_save_them(tmp_path):
    file = tmp_path / "texts.txt"
    file.write_bytes("café one\r\n\r\ntwo\r\n".encode("utf-8-sig"))
    assert lines(path=str(file)).train == ["café one", "two"]
    file.write_bytes("café".encode("utf-16"))
    with pytest.raises(DataError, match="not UTF-8"):
        lines(path=str(file))


def test_images_in_one_folder_have_no_labels(tmp_path):
    with pytest.raises(DataError, match="No images found"):
        folder(path=str(tmp_path))
    keras.utils.save_img(tmp_path / "one.png", np.full((6, 4, 1), 7, "uint8"), scale=False)
    dataset = folder(path=str(tmp_path), size=2)
    assert dataset.classes is None
    np.testing.assert_array_equal(next(iter(dataset.train)), np.full((1, 2, 2, 3), 7))
