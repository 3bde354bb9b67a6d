"""Images from a folder, and texts from a file."""

import io
from contextlib import redirect_stdout
from pathlib import Path

import keras

from mpexp.data.dataset import Dataset
from mpexp.errors import DataError


def folder(*, path: str, size: int = 224, batch_size: int = 32) -> Dataset:
    """Images have labels only if all of them lie in subfolders, which then name the classes."""
    place = Path(path).expanduser()
    entries = [entry for entry in place.iterdir() if not entry.name.startswith(".")]
    has_images = any(entry.suffix.lower() in (".bmp", ".gif", ".jpeg", ".jpg", ".png") for entry in entries)
    try:
        with redirect_stdout(io.StringIO()):
            images = keras.utils.image_dataset_from_directory(
                place,
                labels=None if has_images else "inferred",
                batch_size=batch_size,
                image_size=(size, size),
                seed=0,
                crop_to_aspect_ratio=True,
            )
    except ValueError as error:
        raise DataError(f"dataset.path={path}: {error}") from None
    return Dataset(images, classes=None if has_images else len(images.class_names))


def lines(*, path: str) -> Dataset:
    """Empty lines are passed over."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 ({error}). Save it in that encoding.") from None
    texts = [line for line in text.split("\n") if line.strip()]
    if not texts:
        raise DataError(f"{path} has no text. Give one example on each line.")
    return Dataset(texts)
