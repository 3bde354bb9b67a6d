"""Features and labels from an .npz file."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mpexp.data.dataset import Dataset, check_arrays
from mpexp.data.labels import LABEL_TYPES, count_classes
from mpexp.data.npz import MAX_BYTES, read_arrays, read_headers
from mpexp.data.roles import Names, Roles, assign_roles
from mpexp.errors import DataError, MpexpError
from mpexp.settings import require_choice

GOLDEN_RATIO = (1 + 5**0.5) / 2


def arrays(
    *,
    path: str,
    validation_share: float = 0.2,
    max_bytes: int = MAX_BYTES,
    features: Names = None,
    labels: Names = None,
    weights: str | None = None,
    validation_features: Names = None,
    validation_labels: Names = None,
    validation_weights: str | None = None,
    label_type: str = "auto",
) -> Dataset:
    """Arrays that no option names are found by names such as `x`, `X_train` or `train_images`.

    A list of names is joined as columns. Without held-out arrays, a share of the rows is held out.
    """
    if not 0 <= validation_share < 1:
        raise MpexpError(f"dataset.validation_share={validation_share} is not valid. Give a share from 0 to under 1.")
    require_choice("dataset.label_type", label_type, LABEL_TYPES)
    file = Path(path).expanduser()
    headers = read_headers(file)
    options = {
        "features": features,
        "labels": labels,
        "weights": weights,
        "validation_features": validation_features,
        "validation_labels": validation_labels,
        "validation_weights": validation_weights,
    }
    splits = assign_roles(file, headers, options)
    used = list(dict.fromkeys(name for roles in splits for names in roles.values() for name in names))
    loaded = dict(zip(used, read_arrays(file, used, max_bytes), strict=True))
    data = [_split(file, roles, loaded, label_type) for roles in splits]
    if "labels" not in splits[0]:
        reason = f"{file} has no labels"
        return Dataset(data[0][0], unused=dict.fromkeys(("validation_share", "label_type"), reason))
    for names, own, other in zip(splits[-1].values(), data[-1], data[0], strict=False):
        if own.shape[1:] != other.shape[1:]:
            raise DataError(
                f"{file}: {_joined(names)} has rows of shape {own.shape[1:]}, but training rows are {other.shape[1:]}."
            )
    every_label = np.concatenate([split[1] for split in data])
    classes = count_classes(f"{file}: {_joined(splits[0]['labels'])}", every_label, label_type)
    _warn_of_unused(file, splits, [name for name in headers if name not in used])

    if len(data) == 2:
        reason = f"{file} has its own held-out rows, in {_joined(splits[1]['features'])}"
        return Dataset(data[0], data[1], classes, unused={"validation_share": reason})
    train, validation = _hold_out(data[0], validation_share)
    if validation is None and validation_share:
        reason = f"that share of the {len(train[0]):,} rows of {file} is less than one row, so none is held out"
        return Dataset(train, None, classes, unused={"validation_share": reason})
    return Dataset(train, validation, classes)


def _split(file: Path, roles: Roles, loaded: Mapping[str, np.ndarray], label_type: str) -> tuple[np.ndarray, ...]:
    """Checks the arrays of one split, and gives them as `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
    own = {f"{file}: {name}": loaded[name] for names in roles.values() for name in names}
    for name, array in own.items():
        if array.dtype.kind not in "biuf":
            raise DataError(f"{name} holds {array.dtype}, not numbers. Encode it as integers or floats.")
        if 0 in array.shape[1:]:
            raise DataError(f"{name} has no columns (its shape is {array.shape}). Give each row a value.")
    check_arrays(own)
    for name in roles.get("weights", ()):
        if loaded[name].min() < 0 or not loaded[name].any():
            raise DataError(f"{file}: {name} has negative weights or only zeros. Correct them, or leave it out.")
    parts = {role: _columns(file, names, loaded) for role, names in roles.items()}
    # A model takes integer labels for classes.
    if label_type == "regression" and "labels" in parts:
        parts["labels"] = parts["labels"].astype(np.float32)
    return tuple(parts.values())


def _columns(file: Path, names: list[str], loaded: Mapping[str, np.ndarray]) -> np.ndarray:
    if len(names) == 1:
        return loaded[names[0]]
    for name in names:
        if loaded[name].ndim > 2:
            raise DataError(
                f"{file}: {name} has shape {loaded[name].shape}, and only arrays of one or two axes are joined as "
                "columns. Name one array, or join them before saving."
            )
    return np.column_stack([loaded[name] for name in names])


def _warn_of_unused(file: Path, splits: list[Roles], unused: list[str]) -> None:
    if unused:
        read = ", ".join(
            f"{prefix}{role}={_joined(names)}"
            for prefix, roles in zip(("dataset.", "dataset.validation_"), splits, strict=False)
            for role, names in roles.items()
        )
        warnings.warn(
            f"{file} has arrays that are not used: {', '.join(unused)}. It is read as {read}. "
            "Set such keys to read it otherwise.",
            stacklevel=3,
        )


def _joined(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"[{','.join(names)}]"


def _hold_out(data: tuple[np.ndarray, ...], share: float) -> tuple[tuple, tuple | None]:
    """Holds out rows spread evenly but with no period, so that every class is on both sides whether the file is
    sorted by class or cycles through the classes."""
    rows = len(data[0])
    held = np.zeros(rows, bool)
    held[np.argsort(np.arange(1, rows + 1) * GOLDEN_RATIO % 1)[: int(rows * share)]] = True
    if not held.any():
        return data, None
    return tuple(array[~held] for array in data), tuple(array[held] for array in data)
