"""Prints what a monitor logs and saves on one logical device and on two. They must be set up before anything runs."""

import json
import os
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import keras
import numpy as np
import pytest

import mpexp
from mpexp import backend
from mpexp.app.main import main as command
from mpexp.watching.incident import Incident
from tests.app.project import SMALL
from tests.small import compiled, data
from tests.tracking.stores import empty_store

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


def build(**options):
    parts = [keras.layers.Dense(8, name="hidden"), keras.layers.Dense(3, dtype="float32", name="head")]
    return compiled(keras.Sequential([keras.Input((6,)), *parts]), keras.optimizers.SGD(0.1, **options))


def scoped():
    with backend.active().on_every_device("cpu"):
        return build()


def fit(spread, rows, monitor, group=1, **options):
    steps = []
    reader = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(dict(logs)))
    keras.utils.set_random_seed(0)
    with backend.active().on_every_device("cpu") if spread else nullcontext(2) as devices:
        assert devices == 2
        model = mpexp.build_model(lambda: build(**options))
        model.steps_per_execution = group
        model.fit(*rows, shuffle=False, verbose=0, callbacks=[monitor, reader])
    return steps


def resumed(folder):
    """The exit statuses of a training, and of one more epoch of it."""
    os.chdir(folder)
    empty_store(Path(folder))
    statuses = []
    for epochs in (1, 2):
        sys.argv[1:] = ["task=train", *SMALL, f"train.epochs={epochs}", "train.distribute=true", "resume=true"]
        sys.argv.append("hydra.run.dir=run")
        with pytest.raises(SystemExit) as ending:
            command()
        statuses.append(ending.value.code)
    return statuses


def main(folder):
    warnings.simplefilter("ignore")
    # Under a strategy, Keras itself cannot accumulate gradients.
    accumulation = {"gradient_accumulation_steps": 2} if keras.backend.backend() == "jax" else {}
    ways = {
        "plain": ({"per_weight": True}, {}),
        "grouped": ({}, {"group": 2}),
        "everything": ({"per_layer": True, "incident_dir": folder}, {"group": 2, **accumulation}),
    }
    logs = {
        name: [fit(spread, data(), mpexp.PrecisionMonitor(**watching), **fitting) for spread in (False, True)]
        for name, (watching, fitting) in ways.items()
    }
    x, y = data()
    x[94] = 6e4 * np.sign(x[94])  # In the second half of the third batch.
    fit(True, (x, y), monitor := mpexp.PrecisionMonitor(headroom=True, incident_dir=folder))
    saved = Incident.load(monitor.incident)
    milder = data()[0]
    milder[94] *= 300  # Its scaled gradient overflows, on the second device alone.
    routine = fit(True, (milder, y), mpexp.PrecisionMonitor())
    found = {
        "routine": [[step["skipped_steps"] for step in routine], bool(np.isfinite(routine[-1]["loss"]))],
        "resumed": resumed(folder),
        "logs": logs,
        "incident": [saved.step, bool(np.array_equal(saved.batch[0], x[64:96]))],
        "culprit": mpexp.diagnose(scoped, monitor.incident, repair=False).culprits[0].where,
        "audit": mpexp.audit(scoped, data(), epochs=2, checks=["layer_error", "finite_loss"]).verdict,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
