"""Outcomes that are hard to show."""

import math
from dataclasses import replace

import numpy as np

from mpexp.evidence import Evidence, LayerDtypes
from mpexp.report import Culprit, Finding, Repair
from mpexp.reports.traces import StageFigures
from mpexp.settings import Policy
from tests.checks.evidence import STEPS, run
from tests.sweeps.samples import outcome

NAMES = [
    "[bold red]x[/]",
    "🙂 :smile:",
    "<script>alert(1)</script><img src=x>",
    "a|b `c` *d* _e_ [f](g) &amp;",
    r"$\frac{1$",
    "long" * 75,
    "]]></testcase>",
]


def failed_at(names, seed=0):
    """A failed audit in which every name is a layer, and the first ten are culprits."""
    rng = np.random.default_rng(seed)
    stages = [
        StageFigures(
            name, rng.lognormal(-0.5, 0.5), rng.lognormal(0, 0.6), None, rng.lognormal(2, 2), rng.lognormal(-7, 2), 0
        )
        for name in names
    ]
    stages[len(stages) // 2] = StageFigures(names[len(names) // 2], math.inf, math.nan, 900.0, 3e5, 1e-9, 0.2)
    report = {
        "findings": tuple(Finding("layer_error", "fail", f"See {name}", 99.0, 16.0, name) for name in names[:10]),
        "culprits": tuple(Culprit(name, "overflow", f"Blame {name}", f"{name}.py:1") for name in names[:10]),
        "repair": Repair(tuple(names[:10]), True, 0.9, f"policy.keep_float32=[{names[0]}]", ("```", *names[:10])),
    }
    dtypes = tuple(LayerDtypes(name, name[:20], "float16", "float32", "float16") for name in names)
    return outcome(seed, verdict="fail", report=report, stages=tuple(stages), dtypes=dtypes)


def with_gradients(one, names, factors, skips=(), breaks=()):
    """Each layer's gradient is float32's times its factor, but for the steps that overflow."""
    norms = np.random.default_rng(one.report.seed).lognormal(0, 0.2, (STEPS, len(names)))
    own, skipped = norms * factors, np.isin(np.arange(STEPS), skips)
    own[[*skips, *breaks], 0] = np.inf
    weights = tuple(f"{name}/kernel" for name in names)
    runs = (
        run(weight_names=weights, gradient_norms=norms),
        run(weight_names=weights, gradient_norms=own, skipped=skipped),
    )
    return replace(one, gradients=one.with_evidence(Evidence(Policy(), *runs)).gradients)


def deep(seed=0):
    return failed_at([f"backbone/stage_{index // 30}/block_{index // 5}/conv_{index}" for index in range(300)], seed)
