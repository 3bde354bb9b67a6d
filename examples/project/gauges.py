"""A project with its own conf/: which of three pumps is failing, from pressure gauges. From this folder:

mpexp --config-dir conf +experiment=gauges
mpexp --config-dir conf +experiment=gauges -m task=train model.args.width=4,64 seed=0,1,2 hydra.sweep.dir=widths
"""

import keras
import numpy as np
from keras import layers


def build(gauges, width, depth):
    """It is not compiled, so the optimizer, the schedule, the loss and the metrics come from the configuration."""
    hidden = [layers.Dense(width, activation="gelu", name=f"hidden_{index}") for index in range(depth)]
    head = layers.Dense(3, activation="softmax", dtype="float32", name="head")
    return keras.Sequential([keras.Input((gauges,)), *hidden, head])


def data(gauges, rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, gauges)).astype("float32")
    y = np.abs(x @ rng.normal(size=(gauges, 3))).argmax(axis=1)
    cut = rows * 4 // 5
    return {"train": (x[:cut], y[:cut]), "validation": (x[cut:], y[cut:])}
