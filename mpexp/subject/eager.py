"""Takes one eager step of a model, without updating its weights."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import keras

from mpexp import backend
from mpexp.backend.gradients import optimizers_of
from mpexp.engine.subject import Batch
from mpexp.keras_support.internals import optimizer_weights, replaced


@dataclass(frozen=True)
class Handover:
    """One call of an optimizer."""

    optimizer: int
    """Its place among the model's optimizers."""
    gradients: list[Any]
    weights: list[keras.Variable]


@dataclass(frozen=True)
class DryStep:
    logs: dict[str, Any]
    handovers: list[Handover]
    untrained: list[Any]
    """The new values of the model's `non_trainable_variables`."""


def dry_train_step(model: keras.Model, batch: Batch, bare: bool) -> DryStep:
    """Its optimizers apply nothing, but it may change weights that are not trained."""
    handovers: list[Handover] = []
    with ExitStack() as hooks:
        for index, optimizer in enumerate(optimizers_of(model)):
            if not optimizer.built and backend.active().is_stateless:
                optimizer.build(model.trainable_variables)
            idle = _IdleOptimizer(optimizer, index, handovers)
            hooks.enter_context(replaced(optimizer, "apply", lambda _, idle=idle: idle.apply))  # type: ignore[misc]
            hooks.enter_context(replaced(optimizer, "stateless_apply", lambda _, idle=idle: idle.give_back))  # type: ignore[misc]
        model.reset_metrics()
        logs, untrained = backend.active().eager_train_step(model, batch[0] if bare else batch)
    return DryStep(logs, handovers, untrained)


class _IdleOptimizer:
    """Notes what it is handed."""

    def __init__(self, optimizer: keras.Optimizer, index: int, handovers: list[Handover]) -> None:
        self._optimizer, self._index, self._handovers = optimizer, index, handovers

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        weights = optimizer_weights(self._optimizer) if trainable_variables is None else trainable_variables
        given = [pair for pair in zip(grads, weights, strict=False) if pair[0] is not None]
        self._handovers.append(Handover(self._index, [pair[0] for pair in given], [pair[1] for pair in given]))

    def give_back(self, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> tuple[Any, Any]:
        self.apply(grads)
        return trainable_variables, optimizer_variables
