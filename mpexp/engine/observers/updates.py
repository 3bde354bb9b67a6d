"""Observes what reaches the weights: the size of the first gradient, and updates that round away."""

import math
from collections.abc import Iterator

import numpy as np

from mpexp.engine.bench import Bench, Record
from mpexp.engine.floor import jittered_state
from mpexp.formats.closeness import norm
from mpexp.formats.floats import HALF, format_of
from mpexp.observations import OPTIMIZER, Kind, Observation, Place, Quantity, Snapshot, Weights

ROUNDING_FACTOR = 2
"""Rounding changes a deep network's gradient by up to about its own size."""


def observe_updates(bench: Bench) -> Iterator[Record]:
    yield from _gradient_sizes(bench)
    yield from _lost_updates(bench)


def _gradient_sizes(bench: Bench) -> Iterator[Observation]:
    """Compares the first gradient that was applied with float32's, at each call of an optimizer."""
    run, baseline, evidence = bench.run, bench.baseline, bench.evidence
    step = run.first_applied
    # Scales that are learnt start at 1, so its first gradient shows nothing.
    if step is None or (evidence.learns_scales and not run.dynamic_scale):
        return
    for weights in run.updates or [list(range(len(run.weight_names)))]:
        found = norm(run.gradient_norms[step, weights])
        # After skips the candidate has float32's first weights but a later batch, so either step may be its match.
        references = np.linalg.norm(baseline.gradient_norms[: step + 1, weights], axis=1)
        if not np.isfinite(found) or not (references > 0).all():
            continue
        least, most = float(references.min()), float(references.max())
        if not least / ROUNDING_FACTOR <= found <= most * ROUNDING_FACTOR:
            start = jittered_state(baseline.initial_state, baseline.weight_names, evidence.coarsest.roundoff, 0)
            noise = bench.subject.train_briefly(bench.reference, start, baseline.execution, 1).gradient_norms[0]
            # At a stationary point the gradient is whatever rounding leaves, from nothing up to the noise.
            if norm(noise[weights]) > ROUNDING_FACTOR * least:
                least, most = 0.0, max(most, norm(noise[weights]))
        expected = float(np.clip(found, least, most))
        smaller, larger = sorted((found, expected))
        factor = larger / smaller if smaller else math.inf if larger else 1.0
        snapshot = Snapshot(bench.subject.start_name, step=step)
        yield Observation(OPTIMIZER, snapshot, Quantity.GRADIENT_SIZE, factor, reference=expected, candidate=found)


def _lost_updates(bench: Bench) -> Iterator[Observation]:
    """Gives the share of float32's last update that vanishes when it is added to a layer's half-precision weights."""
    totals: dict[str, np.ndarray] = {}
    for name, update in bench.baseline.last_update.items():
        dtype = bench.evidence.weight_dtypes.get(name)
        if dtype in HALF:
            weight = format_of(dtype).round(bench.baseline.final_state[name])
            is_lost = format_of(dtype).round(weight + update) == weight
            layer = totals.setdefault(name.rpartition("/")[0], np.zeros(2))
            layer += np.abs(update[is_lost]).sum(), np.abs(update).sum()
    for where, (lost, total) in totals.items():
        share = float(lost / total) if total else 0.0
        yield Observation(
            Place(Kind.OPTIMIZER, where), Snapshot(Weights.TRAINED_IN_FLOAT32), Quantity.LOST_UPDATE, share
        )
