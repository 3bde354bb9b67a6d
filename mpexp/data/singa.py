"""The toy problem of Apache SINGA's half-precision comparison: which side of a line a noisy point lies on."""

import numpy as np

from mpexp.data.dataset import Dataset


def toy() -> Dataset:
    points, labels, _ = toy_draws()
    return Dataset((points, labels), classes=2)


def toy_draws() -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Draws points, labels and the two first kernels. The published losses need this generator and this order."""
    rng = np.random.RandomState(0)
    x = rng.uniform(-1, 1, 400)
    y = 5 * x + 1 + 2 * rng.standard_normal(400)
    kernels = [rng.normal(0, 0.1, shape).astype(np.float32) for shape in ((2, 3), (3, 2))]
    return np.stack([x, y], axis=1).astype(np.float32), (5 * x + 1 > y).astype(np.int32), kernels
