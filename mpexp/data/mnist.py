"""The MNIST digits, scaled to [0, 1], as (rows, 28, 28, 1)."""

from pathlib import Path

import numpy as np

from mpexp.data.dataset import Dataset, check_arrays
from mpexp.data.npz import read_arrays, read_headers
from mpexp.errors import DataError
from mpexp.settings import require_integer

KEYS = ["x_train", "y_train", "x_test", "y_test"]
PADDING = 4


def mnist(*, path: str | None = None, rows: int | None = None, augment: bool = False) -> Dataset:
    """Reads MNIST from Keras's `mnist.npz` at `path`, or else has Keras download it.

    `rows` keeps the first rows of each split.
    """
    if rows is not None:
        require_integer("dataset.rows", rows, 1)
    x_train, y_train, x_test, y_test = _download() if path is None else _read(Path(path).expanduser())
    train, test = (
        (x[:rows].reshape(-1, 28, 28, 1).astype(np.float32) / 255, y[:rows].astype(np.int32))
        for x, y in ((x_train, y_train), (x_test, y_test))
    )
    if augment:
        # SINGA shuffles too. The file's last rows are unlike the rest, and a run that ends on them leans their way.
        order = np.random.default_rng(0).permutation(len(train[1]))
        train = train[0][order], train[1][order]
    unused = {"rows": f"there are only {len(x_train):,} training images"} if (rows or 0) > len(x_train) else {}
    return Dataset(train, test, classes=10, augment=crop_and_flip if augment else None, unused=unused)


def crop_and_flip(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Crops each image at random after mirroring its border outwards, and flips it left to right half the time."""
    count, height, width, _ = images.shape
    padded = np.pad(images, ((0, 0), (PADDING, PADDING), (PADDING, PADDING), (0, 0)), mode="symmetric")
    top, left = rng.integers(0, 2 * PADDING + 1, (2, count, 1))
    columns = np.where(rng.random((count, 1)) < 0.5, np.arange(width), np.arange(width)[::-1])
    return padded[np.arange(count)[:, None, None], (top + np.arange(height))[:, :, None], (left + columns)[:, None, :]]


def _read(path: Path) -> list[np.ndarray]:
    missing = [key for key in KEYS if key not in read_headers(path)]
    if missing:
        raise DataError(f"{path} is not Keras's mnist.npz: it lacks {', '.join(missing)}. Use dataset=arrays for it.")
    loaded = read_arrays(path, KEYS)
    for start in (0, 2):
        check_arrays({f"{path}: {KEYS[index]}": loaded[index] for index in (start, start + 1)})
        if loaded[start][0].size != 28 * 28:
            raise DataError(f"{path} has images of shape {loaded[start].shape[1:]}, not 28 x 28. Use dataset=arrays.")
    return loaded


def _download() -> list[np.ndarray]:
    import keras

    try:
        train, test = keras.datasets.mnist.load_data()
    except Exception as error:  # Keras raises a bare Exception when the download fails.
        raise DataError(f"MNIST could not be downloaded ({error}). Set dataset.path to a copy of mnist.npz.") from None
    return [*train, *test]
