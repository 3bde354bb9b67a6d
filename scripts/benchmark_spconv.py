"""Times the submanifold convolution beside `spconv` and beside one gather and einsum under autodiff.

    pip install torch==2.13.0 spconv    # only for the `spconv` rows
    python scripts/benchmark_spconv.py

It runs on the CPU, with the active Keras backend. Neighbour tables are built beforehand on both sides.
The contenders take turns and each keeps its best time, so other load on the machine touches them alike.
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3")

import keras
import numpy as np
from keras import ops

from mpexp.data.clouds.tables import neighbours
from mpexp.models.spconv import SubmanifoldSpConv3DLayer

ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
MODES = {"XLA": True, "graph mode": False} if keras.backend.backend() == "tensorflow" else {"XLA": True}


@dataclass(frozen=True)
class Contender:
    run: Callable[[], list[Any]]
    peak_bytes: Callable[[], int] | None = None
    """What one call allocates on top of its inputs, as the backend counts it."""


def slab(count: int, generator: np.random.Generator) -> np.ndarray:
    """`count` sorted cells that fill about half of a slab 8 cells thick, so that 46% of neighbours are present."""
    side = int(np.ceil(np.sqrt(count / 0.49 / 8)))
    chosen = np.sort(generator.choice(side * side * 8, count, replace=False))
    return np.column_stack(np.unravel_index(chosen, (side, side, 8)))


def layer_form(channels: int, dtype: str) -> Callable[..., Any]:
    layer = SubmanifoldSpConv3DLayer(channels, dtype=dtype)
    layer.build([(None, channels), (None, 27)])
    return lambda features, kernel, table: layer.stateless_call([kernel], [], [features, table])[0]


def einsum_form(features: Any, kernel: Any, table: Any) -> Any:
    return ops.pad(ops.einsum("vpc,pcf->vf", ops.take(features, table, axis=0), kernel), ((1, 0), (0, 0)))


def product_form(gathered: Any, matrix: Any, table: Any) -> Any:
    """Only the matrix product, on neighbourhoods gathered beforehand."""
    return ops.matmul(gathered, matrix)


def compiled(
    form: Callable[..., Any], arrays: list[np.ndarray], dtype: str, backward: bool, xla: bool = True
) -> Contender:
    """Runs `form`, and returns its output and, if `backward`, the gradients of features and kernel."""
    tensors = [ops.cast(array, dtype if array.dtype.kind == "f" else "int32") for array in arrays]
    if keras.backend.backend() == "jax":
        import jax

        def jax_step(features: Any, kernel: Any, table: Any, incoming: Any) -> list[Any]:
            output, pull_back = jax.vjp(lambda *both: form(*both, table), features, kernel)
            return [output, *pull_back(incoming)] if backward else [output]

        program = jax.jit(jax_step).lower(*tensors).compile()
        memory = program.memory_analysis()
        peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
        return Contender(lambda: jax.block_until_ready(program(*tensors)), lambda: peak)

    import tensorflow as tf

    def tensorflow_step(features: Any, kernel: Any, table: Any, incoming: Any) -> list[Any]:
        with tf.GradientTape() as tape:
            tape.watch([features, kernel])
            output = form(features, kernel, table)
        gradients = tape.gradient(output, [features, kernel], incoming) if backward else []
        return [output, *map(tf.convert_to_tensor, gradients)]

    def peak_bytes() -> int:
        tf.config.experimental.reset_memory_stats("CPU:0")
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        function(*tensors)
        return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before

    function = tf.function(tensorflow_step, jit_compile=xla, autograph=False)
    function(*tensors)
    return Contender(lambda: function(*tensors), peak_bytes)


def both_forms(arrays: list[np.ndarray], dtype: str, xla: bool) -> list[Contender]:
    forms = (layer_form(arrays[0].shape[1], dtype), einsum_form)
    return [compiled(form, arrays, dtype, backward=True, xla=xla) for form in forms]


def peak_memory(arrays: list[np.ndarray]) -> dict[tuple[str, str], str]:
    """For a process of its own. TensorFlow counts CPU memory only under an allocator that changes the timings."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    return {
        (dtype, mode): " / ".join(f"{one.peak_bytes() / 1e6:.0f}" for one in both_forms(arrays, dtype, xla)) + " MB"
        for mode, xla in MODES.items()
        for dtype in ROUNDOFF
    }


def spconv_forward(cells: np.ndarray, features: np.ndarray, kernel: np.ndarray, threads: int) -> Contender:
    import spconv.pytorch as spconv
    import torch

    torch.set_num_threads(threads)
    channels = features.shape[1]
    layer = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="table").eval().requires_grad_(False)
    layer.weight.copy_(torch.from_numpy(kernel.reshape(3, 3, 3, channels, channels)).permute(4, 0, 1, 2, 3))
    indices = torch.from_numpy(np.pad(cells, ((0, 0), (1, 0))).astype(np.int32))
    tensor = spconv.SparseConvTensor(torch.from_numpy(features[1:]), indices, (cells.max(axis=0) + 1).tolist(), 1)
    # The first call builds the neighbour pairs, and its output carries them.
    tensor = layer(tensor).replace_feature(tensor.features)
    return Contender(lambda: [layer(tensor).features])


def error(candidate: Any, reference: Any) -> float:
    """Relative L2 error over the real rows, which come last."""
    candidate, reference = np.asarray(candidate).astype(np.float64), np.asarray(reference).astype(np.float64)
    return float(np.linalg.norm(candidate[-len(reference) :] - reference) / np.linalg.norm(reference))


def require_close(what: str, measured: float, limit: float) -> None:
    if not measured <= limit:
        sys.exit(f"{what}: the results differ by {measured:.2g}, and the limit is {limit:.2g}.")


def best_milliseconds(contenders: list[Contender], repeats: int) -> list[float]:
    best = [np.inf] * len(contenders)
    for _ in range(repeats):
        for index, contender in enumerate(contenders):
            # The previous contender's worker threads keep spinning for a moment.
            time.sleep(0.05)
            start = time.perf_counter()
            contender.run()
            best[index] = min(best[index], 1000 * (time.perf_counter() - start))
    return best


def report(work: str, beside: str, contenders: list[Contender], target: float, repeats: int, memory: str = "") -> None:
    ours, theirs = best_milliseconds(contenders, repeats)
    ratio = f"{ours / theirs:.2f} | {target} {'met' if ours / theirs <= target else 'missed'}"
    print(f"| {work} | {beside} | {ours:.0f} ms / {theirs:.0f} ms | {ratio} | {memory} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cells", type=int, default=50_000)
    parser.add_argument("--channels", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    channels, generator = options.channels, np.random.default_rng(0)

    cells = slab(options.cells, generator)
    table = neighbours(cells)
    features, incoming = generator.standard_normal((2, 1 + len(cells), channels), np.float32)
    features[0] = 0
    kernel = generator.standard_normal((27, channels, channels), np.float32) / 16
    arrays = [features, kernel, table, incoming]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        memory = pool.apply(peak_memory, [arrays])
    print(
        f"{len(cells):,} cells, {np.mean(table > 0):.0%} of neighbours present, {channels} channels, "
        f"{keras.backend.backend()}, {os.cpu_count()} cores, best of {options.repeats}\n\n"
        "| Work | Beside | Time, mpexp / other | Ratio | Target | Peak memory, mpexp / other |\n" + "|---" * 6 + "|"
    )

    if importlib.util.find_spec("spconv"):
        forward = compiled(layer_form(channels, "float32"), arrays, "float32", backward=False)
        for threads in sorted({1, os.cpu_count() or 1}):
            pair = [forward, spconv_forward(cells, features, kernel, threads)]
            difference = error(pair[0].run()[0], pair[1].run()[0])
            # On several threads, spconv 2.3.8 gets different rows wrong in each call.
            if threads == 1:
                require_close("spconv", difference, 1e-5)
            beside = f"`spconv`, threads={threads}, outputs {difference:.0e} apart"
            report("Forward, float32, XLA", beside, pair, 0.8, options.repeats)
    else:
        print("| Forward, float32 | `spconv` is not installed | | | | |")

    output, to_features, to_kernel = compiled(einsum_form, arrays, "float32", backward=True).run()
    for (mode, xla), (dtype, roundoff) in itertools.product(MODES.items(), ROUNDOFF.items()):
        pair = both_forms(arrays, dtype, xla)
        # Autodiff piles the gradient of every missing neighbour onto the ground row, so that row is left out.
        for result, reference in zip(pair[0].run(), (output, to_features[1:], to_kernel), strict=True):
            require_close(dtype, error(result, reference), max(4 * roundoff, 1e-5))
        work = f"Forward and backward, {dtype}, {mode}"
        report(work, "gather and einsum", pair, 0.4, options.repeats, memory[dtype, mode])

    gathered = [features[table].reshape(len(table), -1), kernel.reshape(-1, channels), table, incoming[1:]]
    product = compiled(product_form, gathered, "float32", backward=False)
    one, whole = best_milliseconds([product, compiled(einsum_form, arrays, "float32", backward=True)], options.repeats)
    print(
        f"\nForward and backward take three matrix products of one size. In float32 one takes {one:.0f} ms "
        f"with no gather, so three are {3 * one / whole:.2f} of the einsum form's {whole:.0f} ms."
    )


if __name__ == "__main__":
    main()
