"""Healthy evidence, for each test to plant one fault in."""

from dataclasses import replace

import numpy as np

from mpexp.evidence import (
    Evidence,
    Gap,
    LayerDtypes,
    MetricGap,
    Prediction,
    Replay,
    Run,
    ScalerTrial,
    ShortRun,
    Trials,
    Work,
)
from mpexp.settings import Policy

STEPS = 40
LOSSES = np.linspace(2, 0.5, STEPS)


def metrics(loss=0.6, **others):
    return {"final_loss": loss, "inference_loss": loss, "rescored_loss": loss, **others}


def run(**changes):
    weights = {"hidden/kernel": np.ones(4, np.float32), "head/kernel": np.ones(4, np.float32)}
    healthy = Run(
        execution="xla",
        steps_per_epoch=10,
        losses=LOSSES,
        weight_names=tuple(weights),
        gradient_norms=np.ones((STEPS, 2)),
        loss_scales=np.ones(STEPS),
        skipped=np.zeros(STEPS, bool),
        metrics=metrics(),
        final_state=weights,
        last_update={name: np.full(4, 1e-4, np.float32) for name in weights},
    )
    return replace(healthy, **changes)


def scaled(skips=(), **changes):
    skipped = np.isin(np.arange(STEPS), skips)
    scales = 2.0 ** (15 - np.r_[0, np.cumsum(skipped)[:-1]])
    norms = np.where(skipped[:, None], np.inf, np.ones((STEPS, 2)))
    return run(**{"dynamic_scale": True, "skipped": skipped, "loss_scales": scales, "gradient_norms": norms, **changes})


def replay(where="hidden", **changes):
    return replace(Replay(where, 0.7, 0.9, None, 3.0, 0.01, 0.0, lost_gradient=0.0), **changes)


def predicted(**changes):
    return (replace(Prediction("", 128, Gap(0.001), size_error=1.0), **changes),)


def short_run(**changes):
    return (replace(ShortRun("at the first weights", Gap(1e-4), Gap(1e-3), Gap(1e-2), 1.0, {}), **changes),)


def evidence(*replays, candidate=None, baseline=None, policy="mixed_float16", **changes):
    baseline, candidate, replays = baseline or run(), candidate or scaled(), replays or (replay(),)
    healthy = Evidence(
        Policy(policy),
        baseline,
        candidate,
        dtypes=(
            LayerDtypes("hidden", "Dense", "float16", "float32", "float16"),
            LayerDtypes("head", "Dense", "float32", "float32", "float32"),
        ),
        replays=replays,
        measurements=replays,
        heads={"head": "float32"},
        weight_dtypes=dict.fromkeys(baseline.weight_names, "float32"),
        non_finite_outputs=0.0,
        modes={"xla": 0.6, "graph": 0.6001, "eager": 0.6001},
        trials=(Trials("xla", (baseline.metrics,), (candidate.metrics,)),),
        predictions=predicted(),
        metrics=(MetricGap("accuracy", 0.9, 0.901, Gap(0.001)),),
        own_step=True,
        short_runs=short_run(),
        drifts={"hidden/mean": Gap(0.01, 0.01)},
        scaler_trial=ScalerTrial(Gap(0.0), Gap(0.13, 0.5), scales_loss=True),
        work=Work(100, 90, {}),
    )
    return replace(healthy, **changes)
