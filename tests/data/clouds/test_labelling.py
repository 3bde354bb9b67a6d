import subprocess
import sys
from pathlib import Path

import keras
import laspy
import numpy as np
import pytest

import mpexp
from mpexp.data.clouds import lasfile
from mpexp.data.clouds.las import las
from mpexp.errors import DataError, ModelError
from mpexp.models.spconv import label_tile
from mpexp.models.spconv.network import spconv

ROOT = Path(mpexp.__file__).parents[1]
OPTIONS = {"seed": 0, "batch_size": 2, "cell_size": 0.8, "patch_cells": 128, "depths": 2}


def untrained(dataset):
    """Its labels are arbitrary, and so they change with any detail of the preprocessing."""
    keras.utils.set_random_seed(0)
    model = spconv(dataset, keras.optimizers.SGD(), filters=8, momentum=0.0)
    model.jit_compile = False
    model(dataset.train[0][0], training=True)
    return model


def test_a_saved_model_labels_a_tile_as_its_training_saw_it(write_tile, tmp_path):
    write_tile("a.las", unit=0.3048)
    path = write_tile("b.laz", unit=0.3048, seed=1)
    classes = {"building": [6], "vegetation": [3, 4, 5], "ground": [2]}
    dataset = las(path=tmp_path, classes=classes, unit="foot", window=2, **OPTIONS)
    model = untrained(dataset)
    model.save(tmp_path / "model.keras")

    expected = np.zeros(16 * 16 * 6, int)
    for index, patches in enumerate(dataset.validation.groups):
        cells = np.argmax(model.predict_on_batch(dataset.validation[index][0]), axis=1)
        for patch, own in zip(patches, np.split(cells, np.cumsum([len(one.cells) for one in patches])), strict=False):
            expected[patch.points] = np.array([6, 5, 2])[own[patch.point_cells]]
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert set(expected) == {2, 5, 6}
    np.testing.assert_array_equal(label_tile(loaded, path), expected)
    assert (label_tile(loaded, write_tile("c.las", seed=1), unit="metre") == expected).mean() > 0.95


def test_dropped_points_keep_their_place_and_their_code(write_tile, monkeypatch):
    def spoil(tile):
        tile.classification = np.where(np.arange(len(tile.points)) % 10 == 0, 9, 0)
        tile.withheld = np.arange(len(tile.points)) % 10 == 1

    def thin(tile):
        tile.points = tile.points[np.arange(len(tile.points)) % 10 > 1].copy()

    monkeypatch.setattr(lasfile, "CHUNK_POINTS", 500)
    model = untrained(las(path=write_tile(), noise=[9], **OPTIONS))
    codes = label_tile(model, write_tile("raw.las", version="1.2", point_format=1, edit=spoil))
    assert (set(codes[::10]), set(codes[1::10])) == ({9}, {0})
    np.testing.assert_array_equal(codes[np.arange(len(codes)) % 10 > 1], label_tile(model, write_tile(edit=thin)))


def test_a_new_tile_needs_no_dimension_for_the_labels(write_tile):
    def extend(tile):
        tile.add_extra_dim(laspy.ExtraBytesParams("species", "i4"))
        tile.species = np.where(tile.classification == 5, 1000, -1)

    model = untrained(las(path=write_tile(edit=extend), label="species", **OPTIONS))
    assert set(label_tile(model, write_tile())) == {-1, 1000}


def test_what_cannot_be_labelled_is_said(write_tile, tmp_path):
    path = write_tile()
    model = untrained(las(path=path, **OPTIONS))
    with pytest.warns(UserWarning, match="too sparse for the model's cells of 0.8 m"):
        label_tile(model, write_tile("wide.las", unit=0.02))
    with pytest.raises(DataError, match=r"missing\.laz cannot be read"):
        label_tile(model, tmp_path / "missing.laz")
    with pytest.raises(ModelError, match=r"does not record how its tiles were read.*task=train"):
        label_tile(keras.Model(model.input, model.output), path)
    model.get_layer("cwise_out").bias.assign([0, np.nan, 0])
    with pytest.raises(ModelError, match="NaN or infinite at 1,536 of the 1,536 points"):
        label_tile(model, path)


USE = """
import sys, keras, numpy, mpexp.models.spconv
model = keras.saving.load_model(sys.argv[1])
numpy.save(sys.argv[3], mpexp.models.spconv.label_tile(model, sys.argv[2]))
"""


@pytest.mark.slow
def test_a_fresh_process_labels_a_real_tile_from_the_file_alone(real_data, tmp_path):
    folder, classes = real_data / "pointclouds/tiles", {"ground": [2], "vegetation": [3, 4, 5], "building": [6]}
    dataset = las(path=folder, seed=0, batch_size=4, classes=classes)
    keras.utils.set_random_seed(0)
    model = mpexp.build_model(lambda: spconv(dataset, keras.optimizers.Adam(3e-3)), "mixed_float16", ["*/norm"])
    model.jit_compile = True
    model.fit(dataset.train, epochs=8, verbose=0)
    model.save(tmp_path / "model.keras")

    tile = laspy.read(max(folder.iterdir()))
    truth = np.where(np.isin(tile.classification, (3, 4)), 5, tile.classification)
    tile.classification[:] = 0
    tile.write(tmp_path / "raw.laz")
    files = [tmp_path / name for name in ("model.keras", "raw.laz", "codes.npy")]
    subprocess.run([sys.executable, "-c", USE, *files], cwd=ROOT, check=True)
    accuracy = (np.load(files[2]) == truth)[np.isin(truth, (2, 5, 6))].mean()
    assert accuracy > 0.8
    assert accuracy == pytest.approx(dataset.score(model)["val_accuracy"], abs=1e-3)
