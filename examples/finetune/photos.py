"""Fine-tunes a pretrained keras-hub classifier on photographs, kept in one folder for each class. From this folder:

pip install keras-hub safetensors huggingface_hub
mpexp --config-dir conf +experiment=photos dataset.args.folder=PHOTOS train.steps_per_epoch=8 train.epochs=2
mpexp --config-dir conf +experiment=photos dataset.args.folder=PHOTOS task=train
"""

from pathlib import Path

import keras
import keras_hub


def build(preset, folder, size, frozen):
    """`frozen` is the share of the backbone's layers, from its input, that keep their weights."""
    classes = sum(path.is_dir() for path in Path(folder).iterdir())
    # Uncompiled, so that the configured optimizer and schedule apply.
    model = keras_hub.models.ImageClassifier.from_preset(
        preset, num_classes=classes, activation="softmax", head_dtype="float32", compile=False
    )
    model.preprocessor.image_size = (size, size)
    layers = model.backbone.layers
    for layer in layers[: round(frozen * len(layers))]:
        layer.trainable = False
    return model


def data(folder, size, batch_size):
    train, validation = keras.utils.image_dataset_from_directory(
        folder, image_size=(size, size), batch_size=batch_size, validation_split=0.2, subset="both", seed=0, verbose=0
    )
    return {"train": train, "validation": validation}
