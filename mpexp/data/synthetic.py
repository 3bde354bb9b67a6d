"""Seeded classification tasks that a small model learns in a few epochs, but never perfectly."""

import numpy as np
from scipy.ndimage import gaussian_filter

from mpexp.data.dataset import Dataset
from mpexp.settings import require_integer


def vectors(*, seed: int, rows: int = 1024, features: int = 20, classes: int = 4) -> Dataset:
    """Draws overlapping Gaussian clusters, as (rows, features)."""
    require_integer("dataset.features", features, 1)
    rng, labels = _labels(seed, rows, classes)
    centres = rng.normal(0, 2.2 / np.sqrt(features), (classes, features))
    return _split(centres[labels] + rng.normal(size=(len(labels), features)), labels, rows, classes)


def images(*, seed: int, rows: int = 1024, size: int = 16, classes: int = 4) -> Dataset:
    """Draws a smooth pattern for each class, shifted and buried in noise, as (rows, size, size, 1)."""
    require_integer("dataset.size", size, 4)
    rng, labels = _labels(seed, rows, classes)
    patterns = gaussian_filter(rng.normal(size=(classes, size, size)), (0, 1.5, 1.5), mode="wrap")
    patterns *= 4 / np.linalg.norm(patterns, axis=(1, 2), keepdims=True)
    shifts = rng.integers(-1, 2, (len(labels), 2))
    clean = np.stack([np.roll(patterns[label], shift, (0, 1)) for label, shift in zip(labels, shifts, strict=True)])
    return _split((clean + rng.normal(size=clean.shape))[..., None], labels, rows, classes)


def sequences(*, seed: int, rows: int = 1024, length: int = 16, features: int = 4, classes: int = 4) -> Dataset:
    """Draws noisy waves whose frequencies give the class, as (rows, length, features)."""
    require_integer("dataset.length", length, 2)
    require_integer("dataset.features", features, 1)
    rng, labels = _labels(seed, rows, classes)
    rates = rng.uniform(0.2, 1.5, (classes, 1, features))
    phases = rng.normal(0, 0.7, (len(labels), 1, features))
    waves = np.sin(rates[labels] * np.arange(length)[:, None] + phases)
    return _split(waves + rng.normal(0, 1.5, waves.shape), labels, rows, classes)


def _labels(seed: int, rows: int, classes: int) -> tuple[np.random.Generator, np.ndarray]:
    """Draws labels for `rows` training rows and a quarter as many held-out ones."""
    require_integer("dataset.rows", rows, 4, 10**7)
    require_integer("dataset.classes", classes, 2)
    rng = np.random.default_rng(seed)
    return rng, rng.integers(0, classes, rows + rows // 4).astype(np.int32)


def _split(x: np.ndarray, y: np.ndarray, rows: int, classes: int) -> Dataset:
    x = x.astype(np.float32)
    return Dataset((x[:rows], y[:rows]), (x[rows:], y[rows:]), classes)
