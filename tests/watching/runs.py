"""Short runs under a monitor."""

import warnings
from dataclasses import dataclass

import keras
from keras import layers, ops

import mpexp
from tests.small import data, stack


@dataclass
class Watched:
    model: keras.Model
    monitor: mpexp.PrecisionMonitor
    steps: list
    history: dict
    warned: list

    def warnings(self, category):
        return [one for one in self.warned if isinstance(one, category)]


def watch(build, rows, policy="mixed_float16", *, epochs=1, batch_size=32, group=1, **options):
    keras.utils.set_random_seed(0)
    model, monitor, steps = mpexp.build_model(build, policy), mpexp.PrecisionMonitor(**options), []
    model.steps_per_execution = group
    reader = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(dict(logs)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        logs = model.fit(*rows, batch_size, epochs, shuffle=False, verbose=0, callbacks=[monitor, reader]).history
    return Watched(
        model, monitor, steps, logs, [one.message for one in caught if one.category is not DeprecationWarning]
    )


def squaring(optimizer=None):
    """Its output is small, but float16 cannot square a value over 255."""
    energy = layers.Lambda(lambda x: ops.log1p(ops.square(x)), name="energy")
    return stack(energy, layers.BatchNormalization(name="norm"), layers.Dropout(0.2), optimizer=optimizer)


def spiked(size=3000.0):
    """Row 70 is in step 2."""
    x, y = data()
    x[70, 0] = size
    return x, y
