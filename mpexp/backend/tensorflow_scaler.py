"""Keras's loss scaler without its branch, which XLA takes minutes to compile for a CPU if a model has many weights."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from mpexp.backend.gradients import optimizers_of
from mpexp.backend.protocol import Function
from mpexp.keras_support import internals


def without_branch(model: keras.Model, train_step: Function) -> Function:
    """Gives a step that makes every update, and takes back one that the scaler would skip. It computes what it did."""

    @tf.autograph.experimental.do_not_convert
    def step(data: Any) -> Any:
        with ExitStack() as hooks:
            for scaler in filter(_is_stock_scaler, optimizers_of(model)):
                hooks.enter_context(internals.choosing_updates(scaler, partial(_update_or_undo, scaler)))
            return train_step(data)

    return step


def _is_stock_scaler(optimizer: keras.Optimizer) -> bool:
    """Only Keras's own optimizers are known to alter nothing but their variables and the weights."""
    is_scaler = type(optimizer) is keras.optimizers.LossScaleOptimizer
    return is_scaler and type(optimizer.inner_optimizer).__module__.startswith("keras.")


def _update_or_undo(
    scaler: keras.Optimizer, is_finite: Any, weights: list[Any], update: Callable[[], None], skip: Callable[[], None]
) -> None:
    variables = [one.value if isinstance(one, keras.Variable) else one for one in (*weights, *scaler.variables)]
    before = [variable.read_value() for variable in variables]
    update()
    for variable, value in zip(variables, before, strict=True):
        variable.assign(tf.where(is_finite, variable, value), read_value=False)
    tf.cond(is_finite, lambda: None, skip)
