import numpy as np
from keras import ops

from mpexp.models.spconv import DenseWithGroundRow


def test_bias_and_activation_reach_every_row_but_the_first(differentiate):
    generator = np.random.default_rng(0)
    features, kernel, bias = (generator.standard_normal(shape, np.float32) for shape in ((6, 3), (3, 2), (2,)))
    layer = DenseWithGroundRow(2, activation="sigmoid")
    output, _, _, to_bias = differentiate(layer, features, [], [kernel, bias], np.ones((6, 2), np.float32))

    expected = 1 / (1 + np.exp(-(features[1:] @ kernel + bias)))
    assert output[0].tolist() == [0, 0]
    np.testing.assert_allclose(output[1:], expected, rtol=1e-5)
    np.testing.assert_allclose(to_bias, (expected * (1 - expected)).sum(axis=0), rtol=1e-5)


def test_the_ground_row_survives_an_overflow():
    layer = DenseWithGroundRow(1, bias_initializer=lambda shape, dtype: ops.full(shape, 1e6), dtype="mixed_float16")
    assert ops.convert_to_numpy(layer(np.zeros((2, 1), np.float32))).tolist() == [[0], [np.inf]]
