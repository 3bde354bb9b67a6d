"""Runs both sides' optimizers alone, from the same weights and on the same gradients."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp import backend
from mpexp.backend.gradients import optimizers_of
from mpexp.engine.causes.trace import Trace
from mpexp.engine.subject import Batch, Withheld
from mpexp.evidence import State
from mpexp.formats.floats import format_of
from mpexp.keras_support import internals
from mpexp.keras_support.building import scaler_settings
from mpexp.keras_support.tensors import as_tensors, to_array
from mpexp.subject.runner import Runner

UPDATES = 8
"""So many updates get past a first learning rate of zero, and a few rounds of gradient accumulation."""


class OptimizerPair:
    """The engine's `OptimizerTrial`."""

    steps = UPDATES

    def __init__(self, reference: Runner, candidate: Runner, state: State, batch: Batch) -> None:
        self._sides = reference, candidate
        held = {name: format_of(weight.dtype).round(state[name]) for name, weight in candidate.weights.items()}
        self.start = state | {name: values.astype(state[name].dtype) for name, values in held.items()}
        names = {id(weight): name for name, weight in reference.weights.items()}
        self._calls: list[tuple[int, State]] = []
        """Each call's optimizer, and its unscaled gradients by weight."""
        reference.load(self.start)
        reference.set_loss_scale(1.0)
        for call in reference.dry_step(as_tensors(batch)).handovers:
            factor = _inner(reference, call.optimizer).loss_scale_factor or 1.0
            pairs = zip(call.weights, map(backend.active().as_tensor, call.gradients), strict=True)
            gradients = {names[id(weight)]: to_array(one) / factor for weight, one in pairs if id(weight) in names}
            self._calls.append((call.optimizer, gradients))

    def changes(self, of_candidate: bool) -> State:
        runner = self._sides[of_candidate]
        with self._from_the_start(runner):
            return {name: to_array(change) for name, change in self._updated(runner, runner.weights).items()}

    def trace(self, weight: str, of_candidate: bool) -> Trace:
        runner = self._sides[of_candidate]
        with self._from_the_start(runner):
            return backend.active().trace(lambda: list(self._updated(runner, [weight]).values()))

    @property
    def settings(self) -> dict[str, float]:
        configs = (_inner(self._sides[1], index).get_config() for index, _ in self._calls)
        return {name: value for config in configs for name, value in config.items() if isinstance(value, float)}

    def withheld(self) -> Withheld | None:
        candidate = self._sides[1]
        for scaler in optimizers_of(candidate.model):
            settings = scaler_settings(scaler)
            if settings:
                # An optimizer reads some settings only as it is built.
                given = type(scaler.inner_optimizer).from_config(scaler.inner_optimizer.get_config())
                vars(given).update({name: vars(scaler)[name] for name in settings if name in vars(scaler)})
                given.build(internals.optimizer_weights(scaler.inner_optimizer))
                with internals.replaced(scaler, "inner_optimizer", lambda _: given):  # noqa: B023
                    changes = self.changes(True)
                name = min(settings, key=len)
                return Withheld(name.strip("_"), settings[name], changes)
        return None

    @contextmanager
    def _from_the_start(self, runner: Runner) -> Iterator[None]:
        runner.load(self.start)
        runner.reset_optimizers()
        with keras.StatelessScope() if backend.active().is_stateless else nullcontext():
            yield

    def _updated(self, runner: Runner, names: Collection[str]) -> dict[str, Any]:
        """Gives the change in each of these weights that gets a gradient."""

        def read(name: str) -> Any:
            tensor = backend.active().as_tensor(runner.weights[name].value)
            return ops.cast(backend.active().protector()(tensor), "float32")

        calls = [(index, {name: one for name, one in given.items() if name in names}) for index, given in self._calls]
        before = {name: read(name) for _, given in calls for name in given}
        for index, given in calls * UPDATES:
            optimizer, weights = _inner(runner, index), [runner.weights[name] for name in given]
            scaled = [np.float32(optimizer.loss_scale_factor or 1.0) * one.astype(np.float32) for one in given.values()]
            if weights:
                optimizer.apply([ops.cast(*pair) for pair in zip(scaled, _dtypes(weights), strict=True)], weights)
        return {name: read(name) - start for name, start in before.items()}


def _inner(runner: Runner, index: int) -> keras.Optimizer:
    """A loss scaler only unscales the gradients, and hands them to this."""
    optimizer = optimizers_of(runner.model)[index]
    return getattr(optimizer, "inner_optimizer", optimizer)


def _dtypes(weights: list[keras.Variable]) -> list[str]:
    return [weight.dtype for weight in weights]
