"""What mpexp costs, beside the same training without it.

    python scripts/benchmark_audit.py audit [transformer ResNet50] [--mnist MNIST.npz] [--float32-head] [--profile]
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
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
from applications import application, digits
from built_in import MODELS, built_in

import mpexp

EPOCHS, BATCH_SIZE, RESNET_ROWS = 8, 32, 512


def subject(name: str, mnist: str | None, float32_head: bool = False) -> tuple[Callable[[], keras.Model], Any]:
    if name in MODELS:
        return built_in(name)
    if mnist is None:
        sys.exit(f"{name} learns digits: give --mnist.")
    return partial(application, name, float32_head=float32_head), digits(mnist, RESNET_ROWS)


def plain_model(build: Callable[[], keras.Model], policy: str) -> keras.Model:
    keras.config.set_dtype_policy(policy)
    model = build()
    keras.config.set_dtype_policy("float32")
    model.jit_compile = keras.backend.backend() != "torch"
    return model


def fit(model: keras.Model, data: Any, epochs: int, callbacks: list | None = None) -> None:
    given = {"x": data[0], "y": data[1], "batch_size": BATCH_SIZE} if isinstance(data, tuple) else {"x": data}
    model.fit(**given, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)


def plain_fit(build: Callable[[], keras.Model], data: Any, policy: str, epochs: int) -> None:
    keras.backend.clear_session()
    fit(plain_model(build, policy), data, epochs)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def audit(build: Callable[[], keras.Model], data: Any, args: argparse.Namespace) -> tuple[float, float]:
    """Gives the seconds of an audit, and of its two fits. It prints the verdict, on which the time depends."""

    def run() -> None:
        print(repr(mpexp.audit(build, data, args.policy, epochs=EPOCHS, batch_size=BATCH_SIZE)), flush=True)

    fits = sum(seconds(partial(plain_fit, build, data, policy, EPOCHS)) for policy in ("float32", args.policy))
    if not args.profile:
        return seconds(run), fits
    with cProfile.Profile() as profile:
        ours = seconds(run)
    pstats.Stats(profile).sort_stats("cumulative").print_stats("mpexp/", 30)
    return ours, fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=["audit", "help"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--policy", default="mixed_float16")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--mnist")
    parser.add_argument("--float32-head", action="store_true", help="keep ResNet50's softmax in float32")
    parser.add_argument("--profile", action="store_true", help="show where an audit's time goes")
    args = parser.parse_args()
    if args.work == "help":
        command = partial(subprocess.run, [sys.executable, "-m", "mpexp", "--help"], check=True, capture_output=True)
        print(f"--help: {statistics.median(seconds(command) for _ in range(args.repeats)):.2f} s")
        return
    # The process's first fit also pays for lazy imports, which belong to neither side.
    plain_fit(*subject("cnn", None), args.policy, 1)
    for name in args.names or ["transformer", "ResNet50"]:
        pairs = [audit(*subject(name, args.mnist, args.float32_head), args) for _ in range(args.repeats)]
        ratios = sorted(ours / plain for ours, plain in pairs)
        ours, plain = map(statistics.median, zip(*pairs, strict=True))
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{args.work} {name}: {ours:.4g} s against {plain:.4g} s, {statistics.median(ratios):.2f}x ({spread})")


if __name__ == "__main__":
    main()
