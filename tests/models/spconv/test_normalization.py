import keras
import numpy as np
import pytest
from keras import ops

from mpexp.models.spconv import MaskedBatchNormalization


def padded(rows, padding, value):
    features = np.concatenate([np.zeros_like(rows[:1]), rows, np.full((padding, rows.shape[1]), value, rows.dtype)])
    return features, np.arange(len(rows) + padding) < len(rows)


def wide(tensor):
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("junk", [0.0, 1e4, np.nan])
def test_equals_keras_on_the_real_rows_whatever_the_padding_holds(training, junk, differentiate):
    generator = np.random.default_rng(0)
    rows = generator.normal(2, 3, (50, 4)).astype(np.float32)
    features, mask = padded(rows, 30, junk)
    incoming = generator.standard_normal(features.shape, np.float32)
    weights = list(generator.standard_normal((2, 4), np.float32))

    ours = differentiate(MaskedBatchNormalization(), features, [mask], weights, incoming, training=training)
    theirs = differentiate(keras.layers.BatchNormalization(), rows, [], weights, incoming[1:51], training=training)

    expected = [padded(theirs[0], 30, 0)[0], padded(theirs[1], 30, 0)[0], *theirs[2:]]
    for result, reference in zip(ours, expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("policy", "roundoff"), [("mixed_float16", 2**-11), ("mixed_bfloat16", 2**-8)])
def test_equals_keras_in_half_precision_with_large_means(policy, roundoff):
    dtype = policy.removeprefix("mixed_")
    rows = wide(ops.cast(np.random.default_rng(0).normal(3000, 300, (5000, 3)), dtype))
    features, mask = padded(rows, 1000, 6e4)
    ours, theirs = MaskedBatchNormalization(0.5, dtype=policy), keras.layers.BatchNormalization(momentum=0.5)

    for training in (True, False):
        output = ours([ops.cast(features, dtype), ops.convert_to_tensor(mask)], training=training)
        assert keras.backend.standardize_dtype(output.dtype) == dtype
        expected = wide(theirs(rows, training=training))
        np.testing.assert_allclose(wide(output)[1:5001], expected, rtol=2 * roundoff, atol=1e-3)
    np.testing.assert_allclose(wide(ours.moving_mean), wide(theirs.moving_mean), rtol=1e-4)
    np.testing.assert_allclose(wide(ours.moving_variance), wide(theirs.moving_variance), rtol=1e-3)


@pytest.mark.parametrize(("real", "trainable"), [(False, True), (True, False)])
def test_an_empty_batch_or_a_frozen_layer_keeps_the_moving_statistics(real, trainable):
    layer = MaskedBatchNormalization(0.5, trainable=trainable)
    output = layer([np.full((5, 2), 7, np.float32), np.full(4, real)], training=True)
    assert np.isfinite(wide(output)).all()
    assert wide(layer.moving_mean).tolist() == [0, 0]
    assert wide(layer.moving_variance).tolist() == [1, 1]
