"""What a training step costs under `PrecisionMonitor`, and under TensorFlow's `enable_check_numerics`.

    python scripts/benchmark_monitor.py [cnn transformer spconv embedding] [--policy mixed_bfloat16] [--checks]

The fits take turns, an epoch each, so that drift in the machine's speed touches them alike. A figure is the median
ratio to the plain fit's epoch of the same turn. All are compiled with XLA, but for the checks and on PyTorch.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Semaphore
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from benchmark_audit import BATCH_SIZE, fit, plain_model
from built_in import built_in

import mpexp

GRAPH, CHECKS = "graph mode", "graph mode with enable_check_numerics"
CHECKED_EPOCHS = 3
IDS_IN_A_BATCH = 8192


class TakingTurns(keras.callbacks.Callback):
    def __init__(self, mine: Semaphore, next_one: Semaphore) -> None:
        super().__init__()
        self.mine, self.next_one = mine, next_one
        self.step_seconds: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.mine.acquire()
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.step_seconds.append((time.perf_counter() - self.start) / self.params["steps"])
        self.next_one.release()


def embedding() -> tuple[Callable[[], keras.Model], Any]:
    """Gives the builder and the data of a model whose gradient is sparse, with many repeated rows."""
    length, rows = IDS_IN_A_BATCH // BATCH_SIZE, 32 * BATCH_SIZE

    def build() -> keras.Model:
        layers = [keras.layers.Embedding(20_000, 64), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((length,), dtype="int32"), *layers])
        model.compile("adam", "mse")
        return model

    return build, (np.random.default_rng(0).integers(0, 20_000, (rows, length)), np.ones((rows, 1)))


def step_seconds(name: str, policy: str, epochs: int, sides: dict[str, list]) -> dict[str, list[float]]:
    """`sides` holds the callbacks of each fit."""
    build, data = embedding() if name == "embedding" else built_in(name)
    turns = [Semaphore(index == 0) for index in range(len(sides))]
    timers = {side: TakingTurns(*pair) for side, *pair in zip(sides, turns, turns[1:] + turns[:1], strict=True)}
    models = {side: plain_model(build, policy) for side in sides}

    def run(side: str) -> None:
        with ExitStack() as stack:
            stack.callback(timers[side].next_one.release, 1 + epochs)  # If it raises, the others go on.
            models[side].jit_compile &= side not in (GRAPH, CHECKS)
            if side == CHECKS:
                import tensorflow as tf

                tf.debugging.enable_check_numerics()  # For this thread alone.
                stack.callback(tf.debugging.disable_check_numerics)
            fit(models[side], data, 1 + epochs, [*sides[side], timers[side]])

    with ThreadPoolExecutor(len(sides)) as pool:
        list(pool.map(run, sides))
    return {side: timer.step_seconds[1:] for side, timer in timers.items()}


def show(name: str, sides: dict[str, list[float]]) -> None:
    (base, plain), *others = sides.items()
    print(f"{name}, {base}: {1000 * statistics.median(plain):.3g} ms a step")
    for side, seconds in others:
        low, middle, high = statistics.quantiles(a / b for a, b in zip(seconds, plain, strict=True))
        print(f"  {side}: {middle:.2f}x (quartiles {low:.2f} and {high:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["cnn", "transformer", "spconv"])
    parser.add_argument("--policy", default="mixed_float16")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--checks", action="store_true", help="also time enable_check_numerics, on TensorFlow")
    args = parser.parse_args()
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            monitors = {"monitor": {}, "everything on": {"headroom": True, "incident_dir": folder}}
            watched = {side: [mpexp.PrecisionMonitor(**options)] for side, options in monitors.items()}
            show(name, step_seconds(name, args.policy, args.epochs, {"plain": [], "plain again": [], **watched}))
        if args.checks:
            try:
                show(name, step_seconds(name, args.policy, CHECKED_EPOCHS, {GRAPH: [], CHECKS: []}))
            except Exception as error:
                found = [line for line in str(error).splitlines() if "Detected" in line]
                print(f"  {CHECKS} ends the run: {found[-1][:200] if found else error}")


if __name__ == "__main__":
    main()
