"""What an audit and a scan of a pretrained keras-hub model cost, beside two plain fits of it.

    $(scripts/environment_for hub) scripts/benchmark_pretrained.py [minilm resnet18 distilgpt2]

Each job has a process of its own, and is charged its CPU time and its growth in peak memory. The plain fits
use XLA, as an audit does. Exits 1 if a verdict is not a pass or a ratio is over its limit.
"""

import argparse
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import keras_hub
import numpy as np

import mpexp

EPOCHS, STEPS = 2, 4
LIMITS = {"Audit's time": 1.2, "Audit's memory": 1.7, "Scan's time": 0.5}


class Subject(NamedTuple):
    preset: str
    policy: str
    batch_size: int


SUBJECTS = {
    "minilm": Subject("hf://sentence-transformers/all-MiniLM-L6-v2", "mixed_float16", 8),
    "resnet18": Subject("hf://timm/resnet18.a1_in1k", "mixed_bfloat16", 8),
    "distilgpt2": Subject("hf://distilbert/distilgpt2", "mixed_float16", 4),
}


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    passed: bool
    parameters: int


def build(name: str) -> keras.Model:
    backbone = keras_hub.models.Backbone.from_preset(SUBJECTS[name].preset)
    if name == "distilgpt2":
        backbone.enable_lora(4)
        model = keras_hub.models.GPT2CausalLM(backbone)
    else:
        task = keras_hub.models.BertTextClassifier if name == "minilm" else keras_hub.models.ResNetImageClassifier
        model = task(backbone, num_classes=2)
    model.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def data_for(name: str) -> tuple[Any, np.ndarray]:
    """Stripes that run across or down, or random tokens from one of two ranges."""
    rng, rows = np.random.default_rng(0), STEPS * SUBJECTS[name].batch_size
    labels = np.arange(rows, dtype="int32") % 2
    if name == "resnet18":
        waves = np.sin(rng.uniform(0.2, 1, (rows, 1, 1, 3)) * np.arange(64)[:, None]).repeat(64, axis=1)
        images = np.where(labels[:, None, None, None], waves, waves.swapaxes(1, 2))
        return (images + rng.normal(0, 0.2, images.shape)).astype("float32"), labels
    ids = rng.integers(2000, 3000, (rows, 17), "int32") + 1000 * labels[:, None]
    x = {"token_ids": ids[:, :-1], "padding_mask": np.ones_like(ids[:, 1:])}
    return (x, ids[:, 1:]) if name == "distilgpt2" else ({**x, "segment_ids": np.zeros_like(ids[:, 1:])}, labels)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run(name: str, job: str) -> Cost:
    """`job` is `download`, `audit`, `scan`, or the policy of a plain fit."""
    (_, policy, batch_size), data, passed, parameters = SUBJECTS[name], data_for(name), True, 0
    seconds, memory = time.process_time(), peak_bytes()
    if job == "download":
        parameters = build(name).count_params()
    elif job == "audit":
        passed = mpexp.audit(lambda: build(name), data, policy, epochs=EPOCHS, batch_size=batch_size).passed
    elif job == "scan":
        passed = mpexp.scan(lambda: build(name), data, policy=policy, batch_size=batch_size).passed
    else:
        keras.config.set_dtype_policy(job)
        model = build(name)
        model.jit_compile = True
        model.fit(*data, batch_size=batch_size, epochs=EPOCHS, shuffle=False, verbose=0)
    return Cost(time.process_time() - seconds, peak_bytes() - memory, passed, parameters)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(SUBJECTS))
    names, wrong = parser.parse_args().names, False
    if unknown := set(names) - set(SUBJECTS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    headings = ["Model", "Parameters", "Two fits", *LIMITS, "Bytes a parameter: fit, audit, scan", "Verdicts"]
    print(f"| {' | '.join(headings)} |", "|---" * len(headings) + "|", sep="\n")
    for name in names:
        jobs = ["download", "float32", SUBJECTS[name].policy, "audit", "scan"]
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            built, wide, half, audit, scan = pool.map(run, [name] * len(jobs), jobs)
        fits, passed = wide.seconds + half.seconds, audit.passed and scan.passed
        ratios = [audit.seconds / fits, audit.peak_bytes / wide.peak_bytes, scan.seconds / fits]
        wrong |= not passed or any(ratio > limit for ratio, limit in zip(ratios, LIMITS.values(), strict=True))
        sizes = ", ".join(f"{cost.peak_bytes / built.parameters:.0f}" for cost in (wide, audit, scan))
        cells = [
            name,
            f"{built.parameters / 1e6:.0f} M",
            f"{fits:.0f} s",
            *(f"{ratio:.2f}x" for ratio in ratios),
            sizes,
        ]
        print(f"| {' | '.join(cells)} | {'pass' if passed else 'FAIL'} |", flush=True)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
