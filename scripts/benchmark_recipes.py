"""What a training step costs under each emulated recipe, beside one under `mixed_bfloat16`.

    python scripts/benchmark_recipes.py [transformer] [--epochs 20]

The models take turns, an epoch each, so that drift in the machine's speed touches them alike. All are compiled with
XLA, but on PyTorch. Exits 1 if a ratio is over the limit.
"""

import argparse
import os
import statistics
import sys
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
from benchmark_audit import fit
from built_in import built_in

import mpexp
from mpexp.parts.recipe_files import built_in_names

BASE, LIMIT = "mixed_bfloat16", 3.0


class Timer(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.step_seconds = []

    def on_epoch_begin(self, epoch, logs=None):
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.step_seconds.append((time.perf_counter() - self.start) / self.params["steps"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="transformer")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    build, data = built_in(arguments.model)
    models = {policy: mpexp.build_model(build, policy) for policy in (BASE, *built_in_names())}
    timers = {policy: Timer() for policy in models}
    for model in models.values():
        model.jit_compile = keras.backend.backend() != "torch"
    for _ in range(1 + arguments.epochs):
        for policy, model in models.items():
            fit(model, data, 1, [timers[policy]])
    plain, worst = timers.pop(BASE).step_seconds[1:], 0.0
    print(f"{BASE}: {1000 * statistics.median(plain):.3g} ms a step")
    for policy, timer in timers.items():
        low, middle, high = statistics.quantiles(a / b for a, b in zip(timer.step_seconds[1:], plain, strict=True))
        print(f"  {policy}: {middle:.2f}x (quartiles {low:.2f} and {high:.2f})")
        worst = max(worst, middle)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
