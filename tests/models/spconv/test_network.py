import keras
import numpy as np
import pytest
from keras import ops

from mpexp import backend, build_model
from mpexp.data.clouds.scenes import scenes
from mpexp.data.clouds.sequencer import Sequencer
from mpexp.data.dataset import Dataset
from mpexp.errors import DataError, MpexpError
from mpexp.keras_support.paths import layer_paths
from mpexp.keras_support.tensors import to_array
from mpexp.models.spconv import network
from mpexp.models.spconv.network import spconv

MIXED = ["mixed_float16", "mixed_bfloat16"]


@pytest.fixture(scope="module")
def dataset():
    return scenes(seed=0, batch_size=2, count=8, validation_count=2, size=16, depths=2)


def build(dataset, policy="float32", optimizer=None, **options):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    return spconv(dataset, optimizer or keras.optimizers.Adam(1e-2), **options)


@pytest.mark.exhaustive
def test_learns_under_xla_in_blocks_and_half_precision(dataset, monkeypatch):
    monkeypatch.setattr(network, "SMALL_GATHER", 0)
    model = build(dataset, "mixed_float16", filters=8)
    model.jit_compile = True
    losses = model.fit(dataset.train, epochs=10, shuffle=False, verbose=0).history["loss"]
    assert model.get_layer("encoder_0").downsample.block_rows is not None
    assert losses[-1] < losses[0] / 2
    assert model.evaluate(dataset.validation, verbose=0) < losses[0] / 2
    assert dataset.score(model)["val_accuracy"] > 0.9


@pytest.mark.parametrize(("gpu", "block_rows"), [(None, 1024), (("H100", (9, 0)), 65536)])
def test_a_large_cloud_gets_blocks_that_suit_the_device(dataset, monkeypatch, gpu, block_rows):
    monkeypatch.setattr(network, "SMALL_GATHER", 0)
    monkeypatch.setattr(backend.active(), "first_gpu", lambda: gpu)
    assert build(dataset).get_layer("encoder_0").downsample.block_rows == block_rows


@pytest.mark.parametrize("policy", MIXED)
def test_follows_the_global_policy_up_to_a_float32_head(dataset, policy):
    model = build(dataset, policy)
    weighted = {layer.name: layer for layer in model.layers if layer.weights}
    assert list(weighted) == ["stem", "encoder_0", "decoder_0", "cwise_out"]
    assert weighted.pop("cwise_out").dtype_policy.name == "float32"
    assert {inner.dtype_policy.name for layer in weighted.values() for inner in layer._flatten_layers()} == {policy}
    assert keras.backend.standardize_dtype(model(dataset.train[0][0]).dtype) == "float32"


def test_padding_changes_no_loss_statistic_or_update(dataset):
    results = []
    tight = Sequencer(dataset.train.groups[:1])
    for batches in (tight, Sequencer(tight.groups, [2 * rows for rows in tight.rows])):
        model = build(dataset, optimizer=keras.optimizers.SGD(1.0), focal_gamma=1.0)
        model.run_eagerly, model.jit_compile = keras.backend.backend() == "tensorflow", False
        before = model.get_weights()
        loss = model.train_on_batch(*batches[0])
        results.append([loss, *(new - old for new, old in zip(model.get_weights(), before, strict=True))])
    for plain, padded in zip(*results, strict=True):
        assert np.abs(plain).max() > 1e-4
        np.testing.assert_allclose(padded, plain, rtol=1e-3, atol=1e-6)


def test_a_patch_predicts_the_same_alone_as_in_a_batch():
    deep = scenes(seed=1, batch_size=3, count=3, validation_count=1, size=16, depths=3)
    model, patches = build(deep, convolutions=2, residual=False), deep.train.groups[0]
    together = ops.convert_to_numpy(model(deep.train[0][0]))
    alone = np.concatenate(
        [to_array(model(Sequencer([[patch]], deep.train.rows)[0][0]))[: len(patch.cells)] for patch in patches]
    )
    assert len(patches) == 3
    assert alone.std(axis=0).min() > 1e-4
    np.testing.assert_allclose(together[: len(alone)], alone, atol=1e-6)


def test_survives_saving_and_loading(dataset, tmp_path):
    model = build(dataset, "mixed_bfloat16", filters=4, convolutions=2, residual=False, momentum=0.5, focal_gamma=2.0)
    x, y, weight = dataset.train[0]
    model(x, training=True)
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    keras.config.set_dtype_policy("float32")
    loaded = keras.saving.load_model(tmp_path / "model.keras")

    np.testing.assert_array_equal(to_array(loaded(x)), to_array(model(x)))
    assert float(loaded.loss(y, loaded(x), weight)) == float(model.loss(y, model(x), weight))
    assert loaded.get_layer("decoder_0").get_config() == model.get_layer("decoder_0").get_config()
    assert loaded.get_layer("decoder_0").upsample.compute_dtype == "bfloat16"


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_pins_on_sublayers_survive_saving_and_loading(dataset, tmp_path, policy):
    def dtypes(model):
        layers = layer_paths(model).items()
        return {path: (layer.dtype_policy.name, [weight.dtype for weight in layer.weights]) for path, layer in layers}

    pins = ["stem", "encoder_0/submanifold_0", "encoder_0/downsample", "decoder_0/norm", "decoder_0/join"]
    model = build_model(lambda: spconv(dataset, keras.optimizers.SGD(), filters=4), policy, pins)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)

    assert {path for path, (name, _) in dtypes(loaded).items() if name != policy} == {*pins, "cwise_out"}
    assert dtypes(loaded) == dtypes(model)
    np.testing.assert_array_equal(*(to_array(one(dataset.train[0][0])) for one in (loaded, model)))


def test_fully_balanced_classes_weigh_the_same_in_all(dataset):
    counts = dataset.train.class_counts(3)
    totals = counts * build(dataset, class_balance=1.0).loss.class_weights
    np.testing.assert_allclose(totals, counts.sum() / 3)


def test_refuses_a_dataset_that_is_no_cloud():
    with pytest.raises(DataError, match="dataset=scenes or dataset=las"):
        build(Dataset((np.zeros((4, 2)), np.zeros(4)), classes=2))


@pytest.mark.parametrize("option", [{"filters": 0}, {"momentum": 1.0}, {"class_balance": 2}, {"focal_gamma": np.nan}])
def test_refuses_options_out_of_range(dataset, option):
    with pytest.raises(MpexpError, match=f"model.{next(iter(option))}="):
        build(dataset, **option)
