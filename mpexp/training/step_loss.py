"""Gives the logs of a model's own step a `loss`, whatever the step itself logs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
from keras import ops

from mpexp import backend
from mpexp.backend.gradients import optimizers_of
from mpexp.backend.protocol import Function
from mpexp.keras_support import internals
from mpexp.keras_support.logs import loss_names


@contextmanager
def noting_objectives(model: keras.Model) -> Iterator[list[Any]]:
    """Gives the scalars that a step differentiates inside it, as they were before `scale_loss`."""
    unscaled: list[tuple[Any, Any]] = []

    def remembering(scale_loss: Function) -> Function:
        def scaled(loss: Any) -> Any:
            unscaled.append((scale_loss(loss), loss))
            return unscaled[-1][0]

        return scaled

    def before_scaling(objective: Any) -> Any:
        return ops.cast(next((loss for scaled, loss in unscaled if scaled is objective), objective), "float32")

    with ExitStack() as hooks:
        for optimizer in optimizers_of(model):
            hooks.enter_context(internals.replaced(optimizer, "scale_loss", remembering))
        yield hooks.enter_context(backend.active().noting_objectives(before_scaling))


def logging_a_loss(model: keras.Model, names: Sequence[str], train_step: Function) -> Function:
    """The loss is the sum of the logs with these `names`. Without those or any other, it is what the step lowers."""

    def step(*arguments: Any) -> Any:
        with noting_objectives(model) as objectives:
            result = train_step(*arguments)
        # On JAX a step also returns its state.
        logs, *state = result if isinstance(result, tuple) else (result,)
        logs = logs or {}
        if names:
            logs = {**logs, "loss": sum(ops.mean(ops.cast(logs[name], "float32")) for name in names)}
        elif objectives and not loss_names(logs):
            logs = {**logs, "loss": sum(objectives)}
        return (logs, *state) if state else logs

    return step
