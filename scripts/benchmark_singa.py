"""Trains SINGA's MNIST networks under four policies, and sets their test accuracy beside the published one.

    python scripts/benchmark_singa.py MNIST.npz [singa_mlp singa_cnn]

Exits 1 if an audit does not pass, or an accuracy is over one point from the published.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

POLICIES = ("float32", "float16", "mixed_float16", "mixed_bfloat16")
PUBLISHED = {"singa_mlp": {"float32": 0.9383, "float16": 0.9372}, "singa_cnn": {"float32": 0.9600, "float16": 0.9593}}


def sweep(preset: str, mnist: Path, folder: Path) -> None:
    overrides = [f"+experiment={preset}", f"dataset.path={mnist}", f"policy={','.join(POLICIES)}"]
    subprocess.run([sys.executable, "-m", "mpexp", "-m", *overrides, "hydra.sweep.dir=jobs"], cwd=folder, check=False)


def matches(preset: str, jobs: Path) -> bool:
    reports = [json.loads(file.read_text()) for file in sorted(jobs.glob("*/report.json"))]
    good = len(reports) == len(POLICIES)
    for report in reports:
        accuracy = report["metrics"].get("candidate", {}).get("val_accuracy") or 0.0
        published = PUBLISHED[preset].get(report["policy"])
        good &= report["verdict"] == "pass" and (published is None or abs(accuracy - published) <= 0.01)
        print(f"{preset} {report['policy']:15} {report['verdict']} {accuracy:.4f}, published {published or 'none'}")
    return good


def main() -> int:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(PUBLISHED):
        sys.exit(__doc__)
    good = True
    for preset in sys.argv[2:] or PUBLISHED:
        with tempfile.TemporaryDirectory() as folder:
            sweep(preset, Path(sys.argv[1]).resolve(), Path(folder))
            good &= matches(preset, Path(folder, "jobs"))
    return int(not good)


if __name__ == "__main__":
    sys.exit(main())
