"""Trains a model's own step under its loss scaler, but computing in float32."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from mpexp import backend
from mpexp.backend.gradients import is_dynamic, optimizers_of
from mpexp.engine.causes.trace import Trace
from mpexp.engine.progress import Silent
from mpexp.engine.subject import ScalerRuns
from mpexp.evidence import Run
from mpexp.keras_support import internals
from mpexp.keras_support.building import pin_layer
from mpexp.observations import Quantity
from mpexp.settings import Execution, Policy
from mpexp.subject.paired import PairedTrainer
from mpexp.subject.tracing import trace_train_step
from mpexp.training.indexed import Schedule

STEPS = 24
"""So many steps hold a few rounds of a step that acts only every so often."""
LARGE_SCALE = 2.0**15


def scaler_runs(trainer: PairedTrainer, policy: Policy, mode: Execution, scores: bool) -> ScalerRuns:
    """Every step gets the same batch, so that a skip cannot regroup them. `scores` adds an inference loss."""
    loss_scale = "auto" if policy.loss_scale == "auto" else "dynamic"
    runner = trainer.build_again(replace(policy, keep_float32=("*", "input", "loss"), loss_scale=loss_scale))
    pin_layer(runner.model)
    runner.arithmetic = trainer.reference.arithmetic
    start, batches, seed = trainer.start, [trainer.schedule[0]], trainer.schedule.seed
    draws_in_step = False

    def train(steps: int = STEPS, between: Callable[[int], None] | None = None) -> Run:
        if draws_in_step:
            backend.active().restart_streams(seed)
        run = runner.train(Schedule(batches, steps, seed), start, mode, Silent(), 1.0, between)
        if not scores or not any(map(run.changed, run.state_names)):
            return run
        runner.load(run.final_state)
        loss = runner.loss_in(runner.logs(batches, mode))
        return run if loss is None else replace(run, metrics=run.metrics | {"inference_loss": loss})

    def scale_up(taken: int) -> None:
        if taken == 0:  # The scales of several optimizers part as soon as one of them skips a step.
            runner.set_loss_scale(LARGE_SCALE, ratio=1 / 16)

    def overflow_once(taken: int) -> None:
        if taken <= 1:
            runner.set_loss_scale(1.0 if taken else math.inf)
            runner.load({name: start[name] for name in runner.seeds}, seed)

    def trace(scale: float) -> Trace:
        backend.active().restart_streams(seed)
        runner.load(start, seed)
        return trace_train_step(runner, batches[0], Quantity.GRADIENT, scale)

    scalers = list(filter(is_dynamic, optimizers_of(runner.model)))
    called: set[int] = set()
    with ExitStack() as hooks:
        for scaler in scalers:
            hooks.enter_context(internals.replaced(scaler, "scale_loss", lambda method: _noting(method, called)))
        plain = train()
    again = train()
    # Draws that no variable holds the state of, such as `tf.random`'s, would bury the effect of the scale in noise.
    draws_in_step = not np.array_equal(plain.losses, again.losses, equal_nan=True)
    if draws_in_step:
        plain, again = train(), train()
    return ScalerRuns(
        plain,
        again,
        scaled=train(between=scale_up),
        skipping=train(STEPS + 1, overflow_once),
        shortened=train(STEPS // 4),
        scales_loss=len(called) == len(scalers),
        scale=LARGE_SCALE,
        trace=trace,
    )


def _noting(method: Any, called: set[int]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        called.add(id(method.__self__))
        return method(*args, **kwargs)

    return noted
