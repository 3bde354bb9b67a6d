"""Fine-tunes a pretrained keras-hub backbone on photographs, kept in one folder for each class. From this folder:

pip install keras-hub safetensors huggingface_hub
mpexp --config-dir conf +experiment=photos dataset.args.folder=PHOTOS train.steps_per_epoch=8 train.epochs=2
mpexp --config-dir conf +experiment=photos dataset.args.folder=PHOTOS task=train
"""

from pathlib import Path

import keras
import keras_hub


def build(preset, folder, size, frozen):
    """`frozen` is the share of the backbone's layers, from its input, that keep their weights.

    It is not compiled, so the configured optimizer and schedule apply.
    """
    backbone = keras_hub.models.Backbone.from_preset(preset)
    for layer in backbone.layers[: round(frozen * len(backbone.layers))]:
        layer.trainable = False
    converter = keras_hub.layers.ImageConverter.from_preset(preset)
    classes = sum(path.is_dir() for path in Path(folder).iterdir())
    return keras.Sequential(
        [
            keras.Input((size, size, 3)),
            keras.layers.Rescaling(converter.scale, converter.offset, dtype="float32", name="rescale"),
            backbone,
            keras.layers.GlobalAveragePooling2D(name="pool"),
            keras.layers.Dense(classes, "softmax", dtype="float32", name="head"),
        ]
    )


def data(folder, size, batch_size):
    train, validation = keras.utils.image_dataset_from_directory(
        folder, image_size=(size, size), batch_size=batch_size, validation_split=0.2, subset="both", seed=0, verbose=0
    )
    return {"train": train, "validation": validation}
