import keras
import numpy as np
import pytest

from mpexp.models.spconv import CellCrossEntropy


@pytest.mark.parametrize("padding", [0, 70])
@pytest.mark.parametrize(("weights", "gamma"), [(None, 0), ([0.5, 1, 4], 0), ([0.5, 1, 4], 2)])
def test_is_the_weighted_mean_over_real_cells(weights, gamma, padding):
    generator = np.random.default_rng(0)
    probabilities, labels = generator.dirichlet([1, 1, 1], 30 + padding), generator.integers(3, size=30 + padding)
    right = probabilities[np.arange(30), labels[:30]]
    expected = np.mean(-np.log(right) * (1 - right) ** gamma * np.array(weights or [1, 1, 1])[labels[:30]])

    loss = CellCrossEntropy.from_config(CellCrossEntropy(weights, gamma).get_config())
    assert float(loss(labels, probabilities, np.arange(30 + padding) < 30)) == pytest.approx(expected, rel=1e-5)


def test_a_batch_without_a_label_costs_nothing():
    assert float(CellCrossEntropy()(np.zeros(4), np.full((4, 2), 0.5), np.zeros(4))) == 0


def test_the_focal_gradient_is_finite_at_certainty(differentiate):
    loss = CellCrossEntropy(focal_gamma=0.5)
    layer = keras.layers.Lambda(lambda logits: loss(np.array([0, 1]), keras.activations.softmax(logits)))
    _, gradient = differentiate(layer, np.array([[60, 0], [1, 0]], np.float32), [], [], np.float32(1))
    assert np.isfinite(gradient).all()
    assert gradient[1, 1] < 0


def test_weights_must_match_the_classes():
    with pytest.raises(ValueError, match="2 class weights for 3 classes"):
        CellCrossEntropy([1, 2])(np.zeros(1), np.full((1, 3), 1 / 3))
