"""Observes the optimizer alone, as a stage is, once a training has come to harm that no stage explains."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mpexp.engine.bench import Bench, Record
from mpexp.engine.causes.explaining import NO_EXPERIMENT, explain
from mpexp.engine.judge import FLOOR_FACTOR, worst_of
from mpexp.engine.limits import OWN_UPDATE, StageLimits, loss_suffers
from mpexp.engine.subject import OptimizerTrial
from mpexp.evidence import State
from mpexp.formats.closeness import norm, relative_error
from mpexp.formats.floats import format_of
from mpexp.observations import NO_CAUSE, OPTIMIZER, Mechanism, Observation, Quantity, Snapshot, Weights

WITHHELD = "lost setting"


def observe_optimizer(bench: Bench) -> Iterator[Record]:
    evidence, baseline = bench.evidence, bench.baseline
    is_broken = not bench.run.finite or evidence.observed(Quantity.FINITE_WEIGHT)
    if not (is_broken or loss_suffers(evidence, evidence.loss_margin)) or StageLimits().failures(evidence):
        return
    starts = (bench.subject.start_name, baseline.initial_state), (Weights.TRAINED_IN_FLOAT32, baseline.final_state)
    for weights, state in starts:
        with bench.examining(OPTIMIZER.path, "It could not be run alone."):
            trial = bench.subject.optimizer_trial(bench.candidate, state)
            exact, found = trial.changes(False), trial.changes(True)
            observations = (_of_weight(bench, trial, name, Snapshot(weights), exact, found) for name in exact)
            worst = worst_of(observations, OWN_UPDATE)
            if worst and worst.fails:
                yield replace(worst.observation, mechanism=_mechanism(bench, trial, worst.observation, exact))
                return


def _of_weight(
    bench: Bench, trial: OptimizerTrial, name: str, snapshot: Snapshot, exact: State, found: State
) -> Observation:
    """The floor is what merely storing the weight after each update costs."""
    size = norm(exact[name])
    storing = math.sqrt(trial.steps) * format_of(bench.evidence.weight_dtypes[name]).roundoff * norm(trial.start[name])
    return Observation(
        replace(OPTIMIZER, part=name),
        snapshot,
        Quantity.OWN_UPDATE,
        relative_error(exact[name], found[name]),
        storing / size if size else 0.0,
        reference=size,
        candidate=norm(found[name]),
        detail="" if any(change.any() for change in found.values()) else "No weight moves at all.",
    )


def _mechanism(bench: Bench, trial: OptimizerTrial, observation: Observation, exact: State) -> Mechanism:
    name = observation.place.part
    if bench.evidence.weight_dtypes[name] != "float32":
        return explain(partial(trial.trace, name), observation.error, settings=trial.settings)
    withheld = trial.withheld()
    if withheld is None or relative_error(exact[name], withheld.changes[name]) > observation.error / FLOOR_FACTOR:
        return Mechanism(NO_CAUSE, NO_EXPERIMENT)
    detail = (
        "Under this policy, compile puts a loss scaler in the optimizer's place. The scaler gets "
        f"`{withheld.setting}`, and does not pass it on. Once the optimizer has it, the update is float32's."
    )
    remedy = f"Apply {withheld.setting} to the optimizer itself, before compile."
    return Mechanism(WITHHELD, detail, withheld.source, remedy=remedy)
