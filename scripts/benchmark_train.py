"""`task=train` beside a plain `fit` without a monitor, its memory on ten times the rows, and the cost of resuming.

    python scripts/benchmark_train.py time [--epochs 10] [--repeats 4]
    python scripts/benchmark_train.py memory [--rows 10000]
    python scripts/benchmark_train.py resume [--steps 100000]

Each side is a whole process, started in a folder whose MLflow store exists. Choose `--epochs` for a fit of a minute.
The plain side is this file run with `plain`. It neither logs nor saves. Exits 1 if a limit is missed,
which for time a noisy machine can cause: read the range too.
"""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from processes import measure

HERE = Path(__file__).resolve()
POLICY, BATCH, SIDE = "mixed_bfloat16", 32, 28
EPOCH = 1000
MOST_TIME, MOST_MEMORY, MOST_RESUMING = 1.1, 1.1, 1.5


def build():
    import keras
    from keras import layers

    hidden = [layers.Dense(512, "relu") for _ in range(3)]
    head = layers.Dense(10, "softmax", dtype="float32")
    model = keras.Sequential([keras.Input((SIDE, SIDE, 3)), layers.Flatten(), *hidden, head])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def data(rows=4096):
    """Made batch by batch: 9.4 kB a row if it were held."""
    import keras
    import numpy as np

    class Images(keras.utils.PyDataset):
        def __init__(self, batches, seed):
            super().__init__()
            self.batches, self.seed = batches, seed

        def __len__(self):
            return self.batches

        def __getitem__(self, index):
            x = np.random.default_rng([self.seed, index]).random((BATCH, SIDE, SIDE, 3), np.float32) - 0.5
            return x, x[:, 0, :10, 0].argmax(axis=1)

    return {"train": Images(rows // BATCH, 0), "validation": Images(16, 1)}


def small():
    import keras

    head = keras.layers.Dense(3, "softmax", dtype="float32")
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "relu"), head])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def arrays():
    import numpy as np

    x = np.random.default_rng(0).normal(size=(EPOCH * BATCH, 8))
    return x, x[:, :3].argmax(axis=1)


def stopper():
    """Sends SIGTERM in the middle of the last epoch, once."""
    import keras

    class Stopper(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.is_last = epoch == self.params["epochs"] - 1

        def on_train_batch_end(self, batch, logs=None):
            if self.is_last and batch == EPOCH // 2 - 1:
                signal.raise_signal(signal.SIGTERM)

    return Stopper()


def time_resuming(folder, steps):
    """Returns the seconds up to the stop, and from there to the end."""
    sources = [f"model.source={HERE}:small", f"dataset.source={HERE}:arrays"]
    stop = "+callbacks.stop._target_=benchmark_train.stopper"
    overrides = [*sources, stop, f"train.epochs={steps // EPOCH}", f"hydra.run.dir=run-{steps}", "resume=true"]
    return train(folder, *overrides, expected=128 + signal.SIGTERM).seconds, train(folder, *overrides).seconds


def plain(epochs):
    import keras

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(POLICY)
    model, parts, start = build(), data(), time.perf_counter()
    model.fit(parts["train"], validation_data=parts["validation"], epochs=epochs, verbose=0)
    print(f"  its fit alone: {time.perf_counter() - start:.1f} s", file=sys.stderr)


def train(folder, *overrides, expected=0):
    sources = ["model=custom", f"model.source={HERE}:build", f"dataset.source={HERE}:data"]
    return measure(folder, "-m", "mpexp", "task=train", f"policy={POLICY}", *sources, *overrides, expected=expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["time", "memory", "resume", "plain"])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.what == "plain":
        return plain(arguments.epochs)
    with tempfile.TemporaryDirectory() as folder:
        train(folder, "train.epochs=1", "+dataset.args.rows=32")
        if arguments.what == "resume":
            times = {steps: time_resuming(folder, steps) for steps in (EPOCH, arguments.steps)}
            for steps, (before, after) in times.items():
                print(f"{before:.1f} s to step {steps - EPOCH // 2:,}, and {after:.1f} s to resume and end")
            return times[arguments.steps][1] > MOST_RESUMING * times[EPOCH][1]
        if arguments.what == "memory":
            sizes = arguments.rows, 10 * arguments.rows
            peaks = [train(folder, "train.epochs=1", f"+dataset.args.rows={rows}").mebibytes for rows in sizes]
            print("\n".join(f"{rows:,} rows: {peak:,.0f} MiB" for rows, peak in zip(sizes, peaks, strict=True)))
            return peaks[1] > MOST_MEMORY * peaks[0]
        ratios = []
        for _ in range(arguments.repeats):
            theirs = measure(folder, str(HERE), "plain", f"--epochs={arguments.epochs}", quiet=False).seconds
            ours = train(folder, f"train.epochs={arguments.epochs}").seconds
            print(f"plain {theirs:.1f} s, mpexp {ours:.1f} s", flush=True)
            ratios.append(ours / theirs)
    print(f"mpexp takes {statistics.median(ratios):.2f}x the plain script ({min(ratios):.2f} to {max(ratios):.2f})")
    return statistics.median(ratios) > MOST_TIME


if __name__ == "__main__":
    sys.exit(int(bool(main())))
