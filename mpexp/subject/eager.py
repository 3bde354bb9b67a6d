"""Takes one eager step of a model, without updating its weights."""

from dataclasses import dataclass
from typing import Any

import keras

from mpexp import backend
from mpexp.backend.gradients import hooked_optimizers, optimizers_of
from mpexp.backend.protocol import Function
from mpexp.engine.subject import Batch
from mpexp.keras_support.internals import optimizer_weights


@dataclass(frozen=True)
class Handover:
    """One call of an optimizer."""

    optimizer: int
    """Its place among the model's optimizers."""
    receiver: keras.Optimizer
    """That optimizer, or the one inside it if the step goes past the loss scaler."""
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
    optimizers, handovers = optimizers_of(model), list[Handover]()
    for optimizer in optimizers:
        if not optimizer.built and backend.active().is_stateless:
            optimizer.build(model.trainable_variables)

    def note(method: Any, gradients: Any, weights: Any = None) -> None:
        receiver = method.__self__
        index = next(at for at, one in enumerate(optimizers) if receiver in (one, getattr(one, "inner_optimizer", one)))
        pairs = zip(gradients, optimizer_weights(receiver) if weights is None else weights, strict=False)
        given = [pair for pair in pairs if pair[0] is not None]
        handovers.append(Handover(index, receiver, [pair[0] for pair in given], [pair[1] for pair in given]))

    def applying_nothing(apply: Function) -> Function:
        return lambda grads, trainable_variables=None: note(apply, grads, trainable_variables)

    def giving_back(apply: Function) -> Function:
        def unchanged(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> tuple[Any, Any]:
            note(apply, grads)
            return trainable_variables, optimizer_variables

        return unchanged

    with hooked_optimizers(model, "apply", applying_nothing), hooked_optimizers(model, "stateless_apply", giving_back):
        model.reset_metrics()
        logs, untrained = backend.active().eager_train_step(model, batch[0] if bare else batch)
    return DryStep(logs, handovers, untrained)
