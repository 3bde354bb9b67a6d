"""What mpexp costs, beside the same training without it.

    python scripts/benchmark_audit.py monitor [cnn spconv]
    python scripts/benchmark_audit.py audit [transformer ResNet50] [--mnist MNIST.npz] [--profile]
    python scripts/benchmark_audit.py help

The plain side is compiled with XLA, as an audit is, and as Keras does by itself on a GPU.
"""

import argparse
import cProfile
import os
import pstats
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
from applications import application, digits

import mpexp
from mpexp.data import synthetic
from mpexp.data.clouds.scenes import scenes
from mpexp.models.cnn import cnn
from mpexp.models.spconv.network import spconv
from mpexp.models.transformer import transformer

EPOCHS, BATCH_SIZE, RESNET_ROWS = 8, 32, 512
BUILT_IN = {
    "cnn": (cnn, synthetic.images),
    "spconv": (spconv, partial(scenes, batch_size=4)),
    "transformer": (transformer, synthetic.sequences),
}


def subject(name: str, mnist: str | None) -> tuple[Callable[[], keras.Model], Any]:
    if name not in BUILT_IN:
        if mnist is None:
            sys.exit(f"{name} learns digits: give --mnist.")
        return partial(application, name), digits(mnist, RESNET_ROWS)
    model, synthesizer = BUILT_IN[name]
    dataset = synthesizer(seed=0)
    return lambda: model(dataset, keras.optimizers.Adam()), dataset.train


def plain_fit(build: Callable[[], keras.Model], data: Any, policy: str, epochs: int, callbacks: list) -> None:
    keras.backend.clear_session()
    keras.config.set_dtype_policy(policy)
    model = build()
    model.jit_compile = True
    given = {"x": data[0], "y": data[1], "batch_size": BATCH_SIZE} if isinstance(data, tuple) else {"x": data}
    model.fit(**given, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
    keras.config.set_dtype_policy("float32")


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def step_seconds(build: Callable[[], keras.Model], data: Any, policy: str, callbacks: list) -> float:
    """The median time from one step's end to the next, callbacks included."""
    ends: list[float] = []
    # Reading the loss waits for the step, as a progress bar does.
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: (float(logs["loss"]), ends.append(time.perf_counter()))
    )
    plain_fit(build, data, policy, 2 * EPOCHS, [*callbacks, clock])
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def monitor(build: Callable[[], keras.Model], data: Any, args: argparse.Namespace) -> tuple[float, float]:
    return step_seconds(build, data, args.policy, [mpexp.PrecisionMonitor()]), step_seconds(
        build, data, args.policy, []
    )


def audit(build: Callable[[], keras.Model], data: Any, args: argparse.Namespace) -> tuple[float, float]:
    def run() -> None:
        report = mpexp.audit(build, data, args.policy, epochs=EPOCHS, batch_size=BATCH_SIZE)
        if not report.passed:
            sys.exit(f"A healthy model must pass:\n{report}")

    fits = sum(seconds(partial(plain_fit, build, data, policy, EPOCHS, [])) for policy in ("float32", args.policy))
    if not args.profile:
        return seconds(run), fits
    with cProfile.Profile() as profile:
        ours = seconds(run)
    pstats.Stats(profile).sort_stats("cumulative").print_stats("mpexp/", 30)
    return ours, fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["monitor", "audit", "help"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--policy", default="mixed_float16")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--mnist")
    parser.add_argument("--profile", action="store_true", help="show where an audit's time goes")
    args = parser.parse_args()
    if args.work == "help":
        command = partial(subprocess.run, [sys.executable, "-m", "mpexp", "--help"], check=True, capture_output=True)
        print(f"--help: {statistics.median(seconds(command) for _ in range(args.repeats)):.2f} s")
        return
    measure, names = (monitor, ["cnn", "spconv"]) if args.work == "monitor" else (audit, ["transformer", "ResNet50"])
    # The process's first fit also pays for lazy imports, which belong to neither side.
    plain_fit(*subject("cnn", None), args.policy, 1, [])
    for name in args.names or names:
        pairs = [measure(*subject(name, args.mnist), args) for _ in range(args.repeats)]
        ratios = sorted(ours / plain for ours, plain in pairs)
        ours, plain = map(statistics.median, zip(*pairs, strict=True))
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{args.work} {name}: {ours:.4g} s against {plain:.4g} s, {statistics.median(ratios):.2f}x ({spread})")


if __name__ == "__main__":
    main()
