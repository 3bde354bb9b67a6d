"""A trained network in use: it carries how its tiles were read, and labels another in the same way."""

import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mpexp.data.clouds.assembly import LEAST_CONNECTED, connected_share, deal
from mpexp.data.clouds.cloud import IGNORED, UNITS, Grid, Recipe
from mpexp.data.clouds.preprocessor import preprocess
from mpexp.data.clouds.sequencer import Sequencer, predict_points
from mpexp.errors import ModelError
from mpexp.settings import require_choice

BATCH_PATCHES = 4
"""A patch gets the same labels in any batch, so this only trades memory for time."""


@keras.saving.register_keras_serializable("mpexp")
class SparseNetwork(keras.Model):
    """A Functional model that saves its `recipe`. Keras would save no graph if it had an `__init__` of its own."""

    recipe: Recipe | None = None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "recipe": asdict(self.recipe) if self.recipe else None}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SparseNetwork":
        config = dict(config)
        recipe = config.pop("recipe")
        model = super().from_config(config, custom_objects)
        model.recipe = Recipe(**{**recipe, "grid": Grid(**recipe["grid"])}) if recipe else None
        return model


def label_tile(model: keras.Model, path: str | Path, *, unit: str | None = None) -> np.ndarray:
    """Gives a class code for each point of a LAS or LAZ file, `(points,)` in the file's order. It needs no labels.

    A class that merges codes gets the one that was most frequent in training. Withheld and noise points keep the code
    that they have. `unit` replaces the training's `dataset.unit`.
    """
    from mpexp.data.clouds.lasfile import read_header, read_points  # The network itself needs no reader of tiles.

    recipe = model.recipe if isinstance(model, SparseNetwork) else None
    if recipe is None:
        raise ModelError(
            f"This {type(model).__name__} does not record how its tiles were read, so it cannot label one. Train "
            "model=spconv with task=train, and pass what keras.saving.load_model returns for its model.keras."
        )
    unit = recipe.unit if unit is None else unit
    require_choice("unit", unit, ("auto", *UNITS))
    tile = read_header(Path(path).expanduser(), unit, "label_tile's unit")
    cloud, kept, dropped_codes = read_points(tile, recipe.label, recipe.noise)
    patches = preprocess(replace(cloud, labels=np.full(len(cloud.xyz), IGNORED, np.int16)), recipe.grid)
    share = connected_share(patches)
    if share < LEAST_CONNECTED:
        warnings.warn(
            f"{path} is too sparse for the model's cells of {recipe.grid.cell_size:g} m: {share:.0%} of them have a "
            "neighbour, so its labels are unreliable. Check its unit, or train with a larger dataset.cell_size.",
            stacklevel=2,
        )

    classes = np.empty(len(cloud.xyz), np.int16)
    for patch, predicted in predict_points(model, Sequencer(deal(patches, BATCH_PATCHES))):
        classes[patch.points] = predicted
    failed = int((classes == IGNORED).sum())
    if failed:
        raise ModelError(
            f"The model's output is NaN or infinite at {failed:,} of the {len(classes):,} points of {path}. "
            "Audit it on this tile to find the layer, and train again with that layer in policy.keep_float32."
        )
    codes = np.empty(tile.points, np.int64)
    codes[kept], codes[~kept] = np.asarray(recipe.codes)[classes], dropped_codes
    return codes
