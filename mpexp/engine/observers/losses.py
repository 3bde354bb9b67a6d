"""Observes how the losses end. One that is worse is told from noise by training both sides again, and a rank test."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mpexp.engine.bench import Bench, Record
from mpexp.engine.floor import jittered_state
from mpexp.engine.judge import FLOOR_FACTOR, Limit, judge
from mpexp.engine.limits import ROUNDING, StageLimits, loss_suffers
from mpexp.engine.observers.scenes import observe_the_end, replay, scenes_between
from mpexp.engine.observers.state import observe_drifts
from mpexp.evidence import Evidence, Run
from mpexp.formats.floats import format_of
from mpexp.observations import LOSS, Doubt, Observation, Quantity, Snapshot, Weights
from mpexp.settings import Execution

SIGNIFICANCE = 0.05
REPEATS = 3
"""Each side gains this many jittered trainings at a time, while the comparison is undecided."""
MOST_REPEATS = 6

COMPARED_WITH = {
    "final_loss": "final_loss",
    "inference_loss": "inference_loss",
    "rescored_loss": "inference_loss",
    "averaged_loss": "averaged_loss",
    "val_loss": "val_loss",
    "val_rescored_loss": "val_loss",
}
"""For each of the candidate's losses, the float32 loss that it is held against."""


@dataclass(frozen=True)
class Trials:
    """The metrics of each side's trainings. The first starts from the exact weights, and the rest from jittered."""

    baseline: tuple[dict[str, float], ...]
    candidate: tuple[dict[str, float], ...]


def observe_losses(bench: Bench) -> Iterator[Record]:
    run, margin = bench.run, bench.evidence.loss_margin
    if bench.fault_is_plain:
        yield from observe_losses_once(bench)
        return
    trials, worst = _settle(bench, run)
    yield from _compare(bench, trials, run.execution)

    if len(trials.candidate) > 1 and run.skipped.any() and not loss_suffers(bench.evidence, margin):
        # Skips set the run on another course. Without them it may meet a fault that lies on float32's.
        scale = max(float(run.loss_scales.min()), 1.0)
        settled = bench.subject.train(bench.candidate, run.initial_state, run.execution, scale=scale)
        trials, worst = _settle(bench, settled, scale)
        yield from _compare(bench, trials, run.execution)

    has_suspects = _has_suspects(bench.evidence)
    if run.execution == Execution.XLA and has_suspects and not loss_suffers(bench.evidence, margin):
        # XLA keeps extra precision inside a fusion, which can hide the harm that a suspect layer does elsewhere.
        bench.progress.begin("noise floor", None)
        unfused = bench.subject.train(bench.candidate, run.initial_state, Execution.UNFUSED)
        trials, worst = _settle(bench, unfused)
        yield from _compare(bench, trials, Execution.UNFUSED)
        yield from observe_drifts(bench, unfused)

    if not worst.finite:
        yield from observe_the_end(bench, worst)
    elif not has_suspects and loss_suffers(bench.evidence, margin) and not bench.evidence.is_coarse:
        yield from replay(bench, scenes_between(bench, worst))


def observe_losses_once(bench: Bench) -> list[Observation]:
    """Compares the two trainings as they are, without the repeats that would tell their gap from noise."""
    return _compare(bench, Trials((bench.baseline.metrics,), (bench.run.metrics,)), bench.run.execution)


def compare_losses(trials: Trials, baseline: Run) -> list[Observation]:
    """With repeats, the candidate's first training is left out, since it was picked for looking bad."""
    observations, repeats = [], len(trials.candidate) - 1
    for name, against in COMPARED_WITH.items():
        if name not in trials.candidate[0] or against not in trials.baseline[0]:
            continue
        found = _not_nan([metrics[name] for metrics in trials.candidate[1:] or trials.candidate])
        exact = _not_nan([metrics[against] for metrics in trials.baseline])
        typical, expected = float(np.median(found)), float(np.median(exact))
        if np.isinf(found).any() and np.isfinite(exact).all():
            typical = math.inf
        is_finite = math.isfinite(exact[0]) and math.isfinite(expected)
        is_significant = not repeats or typical == math.inf or _ranks_higher(found, exact)
        observation = Observation(
            replace(LOSS, part=name),
            Snapshot(Weights.TRAINED, training=name == "final_loss"),
            Quantity.FINAL_LOSS,
            (typical - expected) / loss_yardstick(expected, baseline) if is_finite else 0.0,
            matters=is_finite and (name == "final_loss" or baseline.inference_settled),
            doubt=None if is_significant else Doubt.NOISY_RUNS,
            reference=expected,
            candidate=typical,
            detail=f" (medians of {repeats} repeats)" if repeats else "",
        )
        observations.append(observation)
    return observations


def needs_repeats(trials: Trials, observations: list[Observation], margin: float) -> bool:
    over = [one for one in observations if one.matters and one.error > margin and one.doubt != Doubt.VALUE_ALONE]
    if not over:
        return False
    if len(trials.candidate) == 1:
        return all(math.isfinite(one.error) for one in over)
    return len(trials.candidate) <= MOST_REPEATS and all(one.doubt for one in over)


def loss_yardstick(loss: float, baseline: Run) -> float:
    """Gives float32's loss, kept away from zero by one bfloat16 roundoff of where it started."""
    start = float(np.median(baseline.losses[: baseline.steps_per_epoch]))
    # A loss that can be negative has no natural zero, so a quarter of its fall stands in for its size.
    size = max(abs(loss), (start - loss) / 4) if baseline.losses.min() < 0 else abs(loss)
    return size + format_of("bfloat16").roundoff * abs(start) or 1.0


def is_noise_in_the_value(evidence: Evidence, gap: float) -> bool:
    """Tells whether a gap between two logged losses may be no more than the loss's own error, with a sound gradient."""
    values = evidence.observed(Quantity.OUTPUT, Quantity.STEP_LOSS)
    seen = [abs((one.candidate or 0.0) - (one.reference or 0.0)) for one in values if one.doubt == Doubt.VALUE_ALONE]
    return 0 < gap <= FLOOR_FACTOR * max(seen, default=0.0)


def _compare(bench: Bench, trials: Trials, mode: Execution) -> list[Observation]:
    observations = compare_losses(trials, bench.baseline)
    if mode == Execution.UNFUSED:
        observations = [
            replace(one, detail=f", when XLA does not fuse the operations{one.detail}") for one in observations
        ]
    if not any(one.place.part == "rescored_loss" and one.matters for one in observations):
        return observations

    def is_only_logged(loss: Observation) -> bool:
        """The same weights, scored in float32, tell what was learnt."""
        gap = (loss.candidate or 0.0) - (loss.reference or 0.0)
        return "rescored" not in loss.place.part and is_noise_in_the_value(bench.evidence, gap)

    return [replace(one, doubt=Doubt.VALUE_ALONE) if is_only_logged(one) else one for one in observations]


def _settle(bench: Bench, run: Run, scale: float | None = None) -> tuple[Trials, Run]:
    """Repeats both trainings from weights that are jittered by one roundoff. Also gives the candidate's worst."""
    subject, baseline = bench.subject, bench.baseline
    trials, worst = Trials((baseline.metrics,), (run.metrics,)), run
    while needs_repeats(trials, _compare(bench, trials, run.execution), bench.evidence.loss_margin):
        bench.progress.begin("noise floor", None)
        done = len(trials.candidate) - 1
        for index in range(done, done + REPEATS):
            # A quantized layer's roundoff would be so large a jitter that it harmed float32 too, and hid as much harm.
            roundoff = bench.evidence.format.roundoff
            start = jittered_state(baseline.initial_state, baseline.weight_names, roundoff, index)
            repeat = subject.train(bench.candidate, start, run.execution, scale=scale)
            undone = _routine_skips(repeat)
            exact = subject.baseline_from(start, baseline.execution, undone, key=(roundoff, index))
            worst = max(worst, repeat, key=lambda one: (not one.finite, one.metrics["final_loss"]))
            trials = Trials((*trials.baseline, exact), (*trials.candidate, repeat.metrics))
    return trials, worst


def _has_suspects(evidence: Evidence) -> bool:
    suspects = (one.observation for one in StageLimits().suspects(evidence))
    # No fusion can spare a layer the rounding of a coarse format.
    if any(one.doubt != Doubt.UNSETTLED and one.quantity != Quantity.COARSE_OUTPUT for one in suspects):
        return True
    limit = Limit(ROUNDING * evidence.coarsest.roundoff)
    of_the_step = evidence.observed(Quantity.STEP_LOSS, Quantity.WEIGHT_UPDATE) if evidence.own_step else []
    return any(judge(one, limit).status != "pass" for one in of_the_step)


def _routine_skips(run: Run) -> frozenset[int]:
    """Gives the skips by which the scale finds its level: before the first update, or of a batch that is applied later.

    They delay a short run and change its course, which is no harm of the precision. So float32 misses them too.
    """
    skips, epoch = np.flatnonzero(run.skipped).tolist(), run.steps_per_epoch
    return frozenset(step for step in skips if step < (run.first_applied or 0) or not run.skipped[step::epoch].all())


def _not_nan(losses: list[float]) -> np.ndarray:
    return np.where(np.isfinite(losses), losses, np.inf)


def _ranks_higher(found: np.ndarray, exact: np.ndarray) -> bool:
    from scipy.stats import mannwhitneyu  # It takes half a second to import, and few audits get here.

    return bool(mannwhitneyu(found, exact, alternative="greater", method="exact").pvalue < SIGNIFICANCE)
