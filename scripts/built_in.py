"""The built-in models on their synthetic data, for the scripts beside this one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from mpexp.data import synthetic
from mpexp.data.clouds.scenes import scenes
from mpexp.models.cnn import cnn
from mpexp.models.mlp import mlp
from mpexp.models.recurrent import gru, lstm
from mpexp.models.spconv.network import spconv
from mpexp.models.transformer import transformer

MODELS = {
    "spconv": (spconv, partial(scenes, batch_size=4)),
    "cnn": (cnn, synthetic.images),
    "lstm": (lstm, synthetic.sequences),
    "transformer": (transformer, synthetic.sequences),
    "gru": (gru, synthetic.sequences),
    "mlp": (mlp, synthetic.vectors),
}


def built_in(name: str) -> tuple[Callable[[], keras.Model], Any]:
    """The builder and the training data."""
    model, synthesizer = MODELS[name]
    dataset = synthesizer(seed=0)
    return lambda: model(dataset, keras.optimizers.Adam()), dataset.train
