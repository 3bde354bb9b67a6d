"""Checks a GPU end to end: placement, then the verdict, step time and peak memory of each policy.

    python scripts/check_gpu.py [--device cpu] [MODEL ...]

Each model must pass under each policy, and the fault in examples/rms_norm.py must be found. Exits 1 otherwise.
`--device cpu` rehearses the same steps without a GPU.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
from built_in import MODELS, built_in
from rich.console import Console
from rich.table import Table

import mpexp
from mpexp import backend

POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")


def placed_on(device: backend.Device) -> str:
    """Where a layer's weight and output really live during an audit."""
    with backend.active().running_on(device.kind):
        layer = keras.layers.Dense(2)
        output = layer(keras.ops.ones((2, 2)))
    return " ".join(
        sorted({str(getattr(tensor.device, "platform", tensor.device)) for tensor in (layer.kernel.value, output)})
    )


def row(name: str, report: mpexp.Report) -> list[str]:
    metrics = report.metrics.get("candidate", {})
    step, memory = metrics.get("step_seconds"), metrics.get("peak_memory_bytes")
    return [
        name,
        report.policy,
        report.verdict + "".join(f" at {culprit.where}" for culprit in report.culprits[:1]),
        report.execution or "",
        f"{step * 1e3:.2f} ms" if step else "",
        f"{step / report.metrics['baseline']['step_seconds']:.2f}x" if step else "",
        f"{memory / 2**20:.0f} MiB" if memory else "not reported",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}. Choose from: {', '.join(MODELS)}")
    try:
        device = backend.select_device(args.device)
    except mpexp.MpexpError as error:
        sys.exit(str(error))
    place = placed_on(device)
    print(f"{device.name}, {backend.versions()}. Tensors live on {place}.")
    problems = [f"Tensors are not on the {device.kind}."] * any(
        device.kind not in part.lower() for part in place.split()
    )
    table = Table("Model", "Policy", "Verdict", "Mode", "Step", "Of float32", "Peak memory")
    for name in args.models:
        for policy in POLICIES:
            report = mpexp.audit(*built_in(name), policy, device=args.device)
            table.add_row(*row(name, report))
            problems += [f"{name} is healthy, but:\n{report}"] * (not report.passed)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "rms_norm.py"))
    report = mpexp.audit(example["build"], example["data"](), "mixed_float16", device=args.device)
    table.add_row(*row("rms_norm", report))
    problems += [f"The fault in norm was not named:\n{report}"] * ([one.where for one in report.culprits] != ["norm"])
    Console(markup=False, width=120).print(table)
    print(*filter(None, map(device.slow_path, ("float16", "bfloat16"))), *problems or ["All as expected."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
