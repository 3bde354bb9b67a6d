"""Takes one eager step of a model, without updating its weights."""

from contextlib import ExitStack
from typing import Any

import keras

from mpexp import backend
from mpexp.backend.gradients import optimizers_of
from mpexp.engine.subject import Batch
from mpexp.keras_support.internals import replaced


def dry_train_step(model: keras.Model, batch: Batch, bare: bool) -> dict[str, Any]:
    """Gives the step's own logs. Its optimizers apply nothing, but it may change weights that are not trained."""
    with ExitStack() as hooks:
        for optimizer in optimizers_of(model):
            if not optimizer.built and not backend.active().builds_in_step:
                optimizer.build(model.trainable_variables)
            hooks.enter_context(replaced(optimizer, "apply", lambda _: _apply_nothing))
            hooks.enter_context(replaced(optimizer, "stateless_apply", lambda _: _give_back))
        model.reset_metrics()
        return backend.active().eager_train_step(model, batch[0] if bare else batch)


def _apply_nothing(grads: Any, trainable_variables: Any = None) -> None:
    pass


def _give_back(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> tuple[Any, Any]:
    return trainable_variables, optimizer_variables
