"""A user's folder, and the command line run in it."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import mpexp
from mpexp.tracking import address
from mpexp.tracking.store import open_store

# XLA's compilation would be most of the time of a test that is not about it.
SHORT = ["train.epochs=2", "train.execution=graph"]
SMALL = ["model=mlp", "dataset.rows=128", *SHORT]
CUSTOM = ["model=custom", "model.source=net.py:build", "dataset.source=net.py:data", *SHORT]
BARE = ["model=custom", "model.source=net.py:bare", "model.loss=mse", "dataset.source=net.py:split", *SHORT]
GRID = ["-m", "policy=mixed_float16,float32,mixed_bfloat16", "seed=0,1,2"]

NET = '''
import keras
import numpy as np


class Loud(keras.layers.Layer):
    """Harmless in float32 and bfloat16. In float16 the exponential overflows."""

    def call(self, x):
        big = keras.ops.exp(keras.ops.tanh(x) + 14.0)
        return x * big / keras.ops.stop_gradient(big)


def network(*middle):
    layers = [keras.Input((4,)), keras.layers.Dense(8, activation="tanh", name="first"), *middle]
    model = keras.Sequential([*layers, keras.layers.Dense(1, dtype="float32", name="head")])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    return model


def build():
    return network()


def faulty():
    return network(Loud(name="loud"))


def data():
    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
    return x, x[:, :1] - x[:, 1:2]


def bare(width=8):
    layers = [keras.layers.Dense(width, activation="tanh", name="first"), keras.layers.Dropout(0.1)]
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, dtype="float32", name="head")])


def split(rows=192):
    x, y = data()
    return {"train": (x[:rows], y[:rows]), "validation": (x[192:], y[192:])}
'''


@dataclass
class Result:
    status: int
    out: str
    err: str


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.started = []
        (folder / "net.py").write_text(NET)

    def add(self, code):
        (self.folder / "net.py").write_text(NET + code, encoding="utf-8")

    def start(self, *arguments, env=None, before=(), python=("-m", "mpexp"), **options):
        """A real process. `before` is a command that wraps it."""
        environment = {**os.environ, "PYTHONPATH": str(Path(mpexp.__file__).parents[1]), **(env or {})}
        # The tests' own settings must not do the command's work for it.
        for name in ("TF_CPP_MIN_LOG_LEVEL", "KERAS_BACKEND"):
            environment.pop(name, None)
        process = subprocess.Popen(
            [*before, sys.executable, *python, *arguments],
            cwd=self.folder,
            env=environment,
            text=True,
            start_new_session=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )
        self.started.append(process)
        return process

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def stop(self):
        for process in self.started:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.communicate()

    def files(self, name):
        """Oldest first."""
        found = [file for top in ("outputs", "multirun") for file in (self.folder / top).rglob(name)]
        return sorted(found, key=lambda file: file.stat().st_mtime_ns)

    def read(self, name):
        return [json.loads(file.read_text(), parse_constant=_refuse) for file in self.files(name)]

    def store(self, uri=None):
        return open_store(uri or address.sqlite_uri(self.folder / "mlflow.db"), "mpexp", create=False)

    def runs(self, uri=None):
        store = self.store(uri)
        return list(reversed(store.client.search_runs([store.experiment_id])))


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def finish(process):
    out, err = process.communicate(timeout=600)
    return Result(process.returncode, out, err)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def logged_steps(database, table="metrics"):
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        return connection.execute(f"SELECT count(*) FROM {table} WHERE key = 'loss'").fetchone()[0]


def roles(runs, *names):
    return [run for run in runs if run.data.tags["mpexp.role"] in names]


def curve(project, run, name):
    points = project.store().client.get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)
