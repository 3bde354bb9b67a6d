"""Checks mpexp on a GPU within ten minutes, and prints one Markdown table for docs/backends.md.

    KERAS_BACKEND=jax python scripts/check_gpu.py [--minutes 10] [--device cpu] [MODEL ...]

It times each built-in model under each policy and under the monitor, and the sparse convolution at each block size. The
timings take turns, with the device otherwise idle. Then it audits those models and the fault cases, several at a time.
It exits 1 if a verdict is wrong, or the time ran out. `--device cpu` rehearses the same steps without a GPU.
"""

import argparse
import io
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from multiprocessing.pool import AsyncResult
from typing import Any

# Several processes share the device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import benchmark_faults
import keras
import numpy as np
from built_in import MODELS, built_in

import mpexp
from mpexp import backend
from mpexp.data.clouds.tables import neighbours
from mpexp.keras_support.quantization import quantized_layers
from mpexp.models.spconv import SubmanifoldSpConv3DLayer
from mpexp.training.batches import read_epoch

POLICIES = ("float32", "mixed_float16", "mixed_bfloat16", "float8")
WATCHED = {"the monitor": {}, "the monitor with headroom and incidents": {"headroom": True}}
MONITORED = ("cnn", "transformer")
BLOCKS, CELLS, CHANNELS = (1024, 8192, 65536, None), 100_000, 32
TIMED_STEPS, TURNS = 16, 3
MONITORED_STEPS = 50 if keras.backend.backend() == "torch" else 250
"""A monitor compiles again in each `fit`, so it gets one long turn. An eager step takes ten times as long."""
COARSE = (("mlp", "mxfp8"), ("mlp", "int8"))
COLUMNS = ("Subject", "Setting", "Result", "Step", "Of the first", "Memory, of float32's")
LATE = "NOT RUN: out of time"
MOST_AUDITS_AT_ONCE = 12
"""Each process holds a CUDA context of its own."""

Row = dict[str, str]
Step = Callable[[], float]
"""Trains a little, and gives the seconds of a step."""


class Stopwatch(keras.callbacks.Callback):
    """Times the last epoch. A hook on each batch would turn off Keras's asynchronous dispatch."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = (time.perf_counter() - self.start) / self.params["steps"]


def fitting(model: keras.Model, batch: tuple, steps: int, *callbacks: keras.callbacks.Callback) -> Step:
    def step() -> float:
        # The first epoch may compile.
        batches, watch = (batch for _ in range(2 * steps)), Stopwatch()
        model.fit(batches, epochs=2, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=[*callbacks, watch])
        return watch.seconds

    return step


def model_steps(name: str) -> dict[str, Step]:
    """As a user's own `fit` runs it, so with TensorFloat-32 as the backend has it."""
    build, data = built_in(name)
    batch, models = read_epoch(data, 32, 0).batches[0], {one: mpexp.build_model(build, one) for one in POLICIES}
    reached = {one: model for one, model in models.items() if one != "float8" or quantized_layers(model)}
    return {one: fitting(model, batch, TIMED_STEPS) for one, model in reached.items()}


def monitor_steps(name: str) -> dict[str, Step]:
    build, data = built_in(name)
    batch, folder = read_epoch(data, 32, 0).batches[0], tempfile.gettempdir()
    steps = {"mixed_float16": fitting(mpexp.build_model(build), batch, MONITORED_STEPS)}
    for setting, options in WATCHED.items():
        monitor = mpexp.PrecisionMonitor(**options, incident_dir=folder if options else None)
        steps[setting] = fitting(mpexp.build_model(build), batch, MONITORED_STEPS, monitor)
    return steps


def block_steps(cells: int) -> dict[str, Step]:
    """Forward and backward, on a slab of which half the cells are active."""
    rng, side = np.random.default_rng(0), round((cells / 4) ** 0.5) + 1
    chosen = np.sort(rng.choice(side * side * 8, cells, replace=False))
    table = neighbours(np.column_stack(np.unravel_index(chosen, (side, side, 8))))
    features = rng.normal(size=(1 + cells, CHANNELS)).astype("float16")
    given = [keras.ops.convert_to_tensor(array) for array in (features, table)]

    def timing(block_rows: int | None) -> Step:
        layer = SubmanifoldSpConv3DLayer(CHANNELS, block_rows=block_rows, dtype="mixed_float16")
        layer.build([features.shape, table.shape])

        def gradients(features: Any, table: Any, kernel: Any) -> list[Any]:
            def total(primals: list[Any]) -> tuple[Any, None]:
                output = layer.stateless_call(primals[1:], [], [primals[0], table])[0]
                return keras.ops.mean(keras.ops.square(keras.ops.cast(output, "float32"))), None

            return backend.active().differentiate(total, [features, kernel])[1]

        compiled, kernel = backend.active().compiled(gradients), backend.active().as_tensor(layer.kernel.value)

        def step() -> float:
            start = time.perf_counter()
            backend.active().as_array(compiled(*given, kernel)[1])
            return time.perf_counter() - start

        return step

    return {f"block_rows={rows}": timing(rows) for rows in BLOCKS}


def timed(subject: str, make: Callable[[], dict[str, Step]], ready: Any, turn: Any) -> list[Row]:
    """Compiles beside the other processes, waits for them all, and then has the device to itself."""
    try:
        steps = make()
        for step in steps.values():
            step()
    finally:
        ready.wait()
    with turn:
        turns = [[step() for step in steps.values()] for _ in range(1 if make.func is monitor_steps else TURNS)]
    seconds = list(map(statistics.median, zip(*turns, strict=True)))
    return [
        dict(zip(COLUMNS, (subject, setting, "", f"{own * 1e3:.3g} ms", f"{own / seconds[0]:.2f}x"), strict=False))
        for setting, own in zip(steps, seconds, strict=True)
    ]


def audited(name: str, policy: str) -> list[Row]:
    report = (mpexp.scan if policy == "int8" else mpexp.audit)(*built_in(name), policy=policy)
    row = {"Subject": name, "Setting": policy, "Result": "passes" if report.passed else f"WRONG: {report!r}"}
    own, exact = (report.metrics.get(side, {}) for side in ("candidate", "baseline"))
    for key, kind in ("compiled_memory_bytes", "compiled"), ("peak_memory_bytes", "peak"):
        if own.get(key) and exact.get(key):
            row[COLUMNS[-1]] = f"{own[key] / 2**20:.1f} MiB {kind}, {own[key] / exact[key]:.2f}x"
    return [row]


def attention() -> list[Row]:
    """Its shapes are ones that cuDNN's fused attention takes."""

    def build() -> keras.Model:
        sequence = keras.Input((64, 64))
        pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.MultiHeadAttention(2, 32)(sequence, sequence))
        return keras.Model(sequence, keras.layers.Dense(1, dtype="float32")(pooled))

    x = np.random.default_rng(0).normal(size=(128, 64, 64)).astype("float32")
    report = mpexp.audit(build, (x, x[..., :1].mean(axis=1)), "mixed_bfloat16", loss="mse", epochs=2)
    result = "passes" if report.passed else f"WRONG: {report!r}"
    return [{"Subject": "fused attention", "Setting": "mixed_bfloat16", "Result": result}]


def training(device: str) -> list[Row]:
    result = "left out: the command line needs Hydra and MLflow"
    if find_spec("hydra") and find_spec("mlflow"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "mpexp", "task=train", "model=mlp", f"device={device}"]
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        result = f"WRONG: {done.stderr[-200:]}" if done.returncode else "passes"
    return [{"Subject": "task=train", "Setting": "mlp", "Result": result}]


def fault_case(case: dict[str, Any]) -> list[Row]:
    totals: Counter[str] = Counter()
    options = argparse.Namespace(cases=benchmark_faults.FOLDER, gate=True, verbose=False)
    with redirect_stdout(io.StringIO()) as detail:
        words = benchmark_faults.score("mpexp", case, totals, options)
    print(detail.getvalue(), end="", file=sys.stderr)
    return [{"Subject": case["name"], "Setting": case["policy"], "Result": "WRONG: " * totals["wrong"] + words}]


def placement(kind: str) -> str:
    """Where a layer's weight and output really live during an audit."""
    with backend.active().running_on(kind):
        layer = keras.layers.Dense(2)
        tensors = layer(keras.ops.ones((2, 2))), layer.kernel.value
    names = {str(getattr(one.device, "platform", one.device)).lower().replace("cuda", "gpu") for one in tensors}
    return f"on the {kind}" if all(kind in name for name in names) else f"WRONG: on {', '.join(sorted(names))}"


def collected(jobs: dict[tuple[str, str], AsyncResult], deadline: float) -> list[Row]:
    """Prints each row as it comes, so that a time limit from outside loses none."""
    rows = []
    for (subject, setting), job in jobs.items():
        try:
            own = job.get(max(deadline - time.monotonic(), 0))
        except Exception as error:
            result = LATE if isinstance(error, multiprocessing.TimeoutError) else f"WRONG: raised {error!r:.200}"
            own = [{"Subject": subject, "Setting": setting, "Result": result}]
        rows += map(printed, own)
    return rows


def printed(row: Row) -> Row:
    print("|", " | ".join(" ".join(row.get(column, "").split()) for column in COLUMNS), "|", flush=True)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--faults", default="core,float8", help="sets or names of scripts/faults")
    parser.add_argument("--cells", type=int, default=CELLS, help="of the sparse convolution")
    args = parser.parse_args()
    # The margin is for starting and for ending the processes.
    start, seconds = time.monotonic(), 0.95 * 60 * args.minutes
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}. Choose from: {', '.join(MODELS)}")
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        device = backend.select_device(args.device)
    except mpexp.MpexpError as error:
        sys.exit(str(error))
    versions = ", ".join(map(" ".join, backend.versions().items()))
    print(f"{device.name}, {versions}, TensorFloat-32 {'on' if device.tensor_float32 else 'off'}.")
    print(f"\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    rows = [printed({"Subject": "tensors", "Result": placement(device.kind)})]
    spawn = multiprocessing.get_context("spawn")

    timings = {name: partial(model_steps, name) for name in args.models}
    timings |= {f"{name}, watched": partial(monitor_steps, name) for name in args.models if name in MONITORED}
    timings[f"submanifold convolution, {args.cells:,} cells"] = partial(block_steps, args.cells)
    with spawn.Manager() as manager, spawn.Pool(len(timings)) as pool:
        shared = manager.Barrier(len(timings)), manager.Lock()
        jobs = {(name, "timing"): pool.apply_async(timed, (name, make, *shared)) for name, make in timings.items()}
        rows += collected(jobs, start + seconds / 2)

    cases = json.loads((benchmark_faults.FOLDER / "truth.json").read_text())
    cases = [case for case in cases if {case["set"], case["name"]} & set(args.faults.split(","))]
    cases = [case for case in cases if keras.backend.backend() in case.get("backends", [keras.backend.backend()])]
    quantized = {name for name in args.models if quantized_layers(mpexp.build_model(built_in(name)[0], "float8"))}
    audits = [(name, one) for name in args.models for one in POLICIES[1:] if one != "float8" or name in quantized]
    audits += [audit for audit in COARSE if audit[0] in args.models]
    with spawn.Pool(min(os.cpu_count() or 1, MOST_AUDITS_AT_ONCE)) as pool:
        jobs = {audit: pool.apply_async(audited, audit) for audit in audits}
        jobs["fused attention", "mixed_bfloat16"] = pool.apply_async(attention)
        jobs["task=train", "mlp"] = pool.apply_async(training, (args.device,))
        jobs |= {(case["name"], case["policy"]): pool.apply_async(fault_case, (case,)) for case in cases}
        rows += collected(jobs, start + seconds)

    print(f"\nIt took {time.monotonic() - start:.0f} s.")
    return int(any(row.get("Result", "").startswith(("WRONG", LATE)) for row in rows))


if __name__ == "__main__":
    sys.exit(main())
