"""Outcomes with chosen numbers, for the code that only reads outcomes."""

import numpy as np

from mpexp.report import Finding, Report
from mpexp.reports.traces import Curves
from mpexp.sweeps.outcome import Outcome

STEPS = np.arange(40.0)


def outcome(seed=0, ratio=1.0, policy="mixed_float16", verdict="pass", settings=None, conditions=None, **changes):
    loss = 0.5 + 0.1 * (seed % 5)
    metrics = {
        "baseline": {"final_loss": loss, "val_rescored_loss": loss, "val_accuracy": 0.9, "step_seconds": 0.002},
        "candidate": {
            "final_loss": loss,
            "val_rescored_loss": loss * ratio,
            "val_accuracy": 0.88,
            "step_seconds": 0.003,
        },
    }
    fields = {
        "metrics": {} if verdict == "error" else metrics,
        "findings": (Finding("layer_error", "fail" if verdict == "fail" else "pass", "Some words.", 2.0, 16.0, "a/b"),),
        "error": "It broke." if verdict == "error" else None,
        **changes.pop("report", {}),
    }
    curve = loss + 2 * np.exp(-STEPS / 8)
    scale = np.where(STEPS < 5, 32768.0, 16384.0)
    curves = Curves(*(values.tolist() for values in (STEPS, curve, curve * 1.01, scale, (STEPS >= 4) * 1.0)))
    return Outcome(
        "audit",
        f"mlp {policy} seed={seed}",
        Report(verdict, policy, seed, "CPU", **fields),
        {"model": "mlp", "policy": policy, "train.epochs": "8", **(settings or {})},
        {"device": "cpu", "files": "0"} if conditions is None else conditions,
        **{"curves": curves, **changes},
    )
