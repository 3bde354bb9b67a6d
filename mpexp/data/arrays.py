"""Features and labels from an .npz file, refusing from its headers what should not be loaded."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mpexp.data.dataset import Dataset, check_arrays
from mpexp.errors import DataError, MpexpError

FEATURES = ("x", "features", "inputs", "input", "data", "images", "arr0")
LABELS = ("y", "labels", "label", "targets", "target", "arr1")
WEIGHTS = ("sampleweight", "sampleweights")
TRAIN = ("train", "training", "")
HELD_OUT = ("val", "valid", "validation", "test")
GOLDEN_RATIO = (1 + 5**0.5) / 2
MAX_BYTES = 8 * 2**30


def arrays(*, path: str, validation_share: float = 0.2, max_bytes: int = MAX_BYTES) -> Dataset:
    """Keys such as `x`, `X_train` or `train_images`. Without held-out keys, a share of the rows is held out."""
    if not 0 <= validation_share < 1:
        raise MpexpError(f"dataset.validation_share={validation_share} is not valid. Give a share from 0 to under 1.")
    file = Path(path).expanduser()
    names = array_names(file)
    train_keys, held_out_keys = _keys(names, TRAIN), _keys(names, HELD_OUT)
    if not train_keys:
        raise DataError(
            f"{file} has the arrays {', '.join(names) or '(none)'}, but no features and labels among them. "
            "Name them x and y, or x_train and y_train."
        )
    keys = train_keys + held_out_keys
    loaded = dict(zip(keys, read_arrays(file, keys, max_bytes), strict=True))
    for name, array in loaded.items():
        if array.dtype.kind not in "biuf":
            raise DataError(f"{file}: {name} holds {array.dtype}, not numbers. Encode it as integers or floats.")
        if 0 in array.shape[1:]:
            raise DataError(f"{file}: {name} has no columns (its shape is {array.shape}). Give each row a value.")
    for group in filter(None, (train_keys, held_out_keys)):
        check_arrays({f"{file}: {key}": loaded[key] for key in group})
        for key in group[2:]:
            if loaded[key].min() < 0 or not loaded[key].any():
                raise DataError(f"{file}: {key} has negative weights or only zeros. Correct them, or leave it out.")
    train = tuple(loaded[key] for key in train_keys)
    if not held_out_keys:
        return Dataset(*_hold_out(train, validation_share), _count_classes(train[1]))
    validation = tuple(loaded[key] for key in held_out_keys)
    for key, own, other in zip(held_out_keys, validation, train, strict=False):
        if own.shape[1:] != other.shape[1:]:
            raise DataError(
                f"{file}: {key} has rows of shape {own.shape[1:]}, but training rows are {other.shape[1:]}."
            )
    return Dataset(train, validation, _count_classes(np.concatenate([train[1], validation[1]])))


def _keys(names: list[str], splits: tuple[str, ...]) -> list[str]:
    """The keys of features, labels and any sample weights in the first of `splits` that has both of the former."""
    spelled = {re.sub(r"[_\-. ]", "", name.lower()): name for name in names}
    for split in splits:
        features, labels, weights = (
            [spelled[key] for word in words for key in (word + split, split + word) if key in spelled][:1]
            for words in (FEATURES, LABELS, WEIGHTS)
        )
        if features and labels:
            return features + labels + weights
    return []


def _hold_out(data: tuple[np.ndarray, ...], share: float) -> tuple[tuple, tuple | None]:
    """Holds out rows spread evenly but with no period, so that every class is on both sides whether the file is
    sorted by class or cycles through the classes."""
    rows = len(data[0])
    held = np.zeros(rows, bool)
    held[np.argsort(np.arange(1, rows + 1) * GOLDEN_RATIO % 1)[: int(rows * share)]] = True
    if not held.any():
        return data, None
    return tuple(array[~held] for array in data), tuple(array[held] for array in data)


def _count_classes(labels: np.ndarray) -> int | None:
    """From integer or one-hot labels. None for anything else, which is a regression target."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        return labels.shape[1] if one_hot else None
    if labels.ndim > 2:
        return None
    if labels.dtype.kind == "f":
        values = np.unique(labels)
        # MATLAB and R count from 1.
        if not any(np.array_equal(values, first + np.arange(len(values))) for first in (0, 1)):
            return None
    return max(int(labels.max()) + 1, 2)


def array_names(path: Path) -> list[str]:
    with _archive(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_arrays(path: Path, names: list[str], max_bytes: int = MAX_BYTES) -> list[np.ndarray]:
    with _archive(path) as archive:
        size = sum(_declared_bytes(path, archive, name) for name in names)
        if size > max_bytes:
            raise DataError(
                f"{path} unpacks to {size:,} bytes, over the limit of {max_bytes:,}. "
                "An audit needs only a sample: save fewer rows, or raise dataset.max_bytes."
            )
        arrays = [np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False) for name in names]
    # Arrays converted from FITS or IDX files are big-endian, and the frameworks take only the machine's own order.
    return [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]


def _declared_bytes(path: Path, archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(f"{name}.npy") as member:
        old = np.lib.format.read_magic(member) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)
    if dtype.hasobject:
        raise DataError(
            f"{path} holds {name!r} as pickled objects, which could run code when loaded. "
            "Save it as one numeric array, with rows of equal length."
        )
    return int(np.prod(shape, dtype=object)) * dtype.itemsize


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise DataError(f"{path} is not a file. Set dataset.path to an .npz file; paths are relative to {Path.cwd()}.")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError) as error:
        raise DataError(
            f"{path} is truncated or not an .npz file ({error}). Write it with numpy.savez(path, x=x, y=y)."
        ) from None
