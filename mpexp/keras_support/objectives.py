"""What a model minimises, and which way its metrics point, so that a ranking compares like with like."""

import functools
from typing import Any

import keras

from mpexp.errors import tolerated
from mpexp.keras_support import internals
from mpexp.keras_support.paths import layer_paths

SHORTHANDS = {"accuracy": "max", "acc": "max", "crossentropy": "min", "ce": "min"}
"""The names that `compile` knows beyond `keras.metrics`."""
SAME_VALUE = ("name", "dtype", "from_logits")
"""The options of a loss that do not change what it measures."""


def metric_directions(model: keras.Model) -> dict[str, str | None]:
    """Tells by each metric's own name whether its `min` or `max` is best, or None if Keras does not know."""
    directions: dict[str, str | None] = {}
    for given in (*internals.compiled_metrics(model), *model.metrics):
        if isinstance(given, str) and given.lower() in SHORTHANDS:
            directions[given] = SHORTHANDS[given.lower()]
            continue
        metric = keras.metrics.get(given)
        name = given if isinstance(given, str) else getattr(metric, "name", getattr(metric, "__name__", ""))
        if not isinstance(metric, keras.Metric):
            metric = keras.metrics.MeanMetricWrapper(metric, name="wrapped")
        directions[name] = internals.best_of(metric)
    return directions


def loss_description(model: keras.Model) -> Any:
    """Gives plain values that are equal for two models whose `loss` means the same. A penalty is part of it."""
    losses, weights = internals.given_losses(model)
    regularizers = [weight.regularizer for weight in model.weights]
    regularizers += [layer.activity_regularizer for layer in layer_paths(model).values()]
    penalties = sorted({repr(_described(one)) for one in regularizers if one is not None})
    return [[_described(loss) for loss in keras.tree.flatten(losses)], repr(keras.tree.flatten(weights)), penalties]


def _described(part: Any) -> Any:
    """A name, a function and a class of the same loss read alike."""
    if isinstance(part, str):
        with tolerated():
            part = keras.losses.get(part)
    if isinstance(part, functools.partial):
        return [_described(part.func), _numbers([*part.args, *part.keywords.values()])]
    function = getattr(part, "fn", part)
    name = getattr(function, "__name__", type(function).__name__)
    captured = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    return [name, _numbers(captured), _changed_options(part)]


def _changed_options(part: Any) -> dict[str, str]:
    """Gives the options of an object that differ from its class's defaults."""
    if not hasattr(part, "get_config"):
        return {}
    options, defaults = {}, {}
    with tolerated():  # A class may have no `get_config` of its own, or need arguments.
        options = part.get_config()
        defaults = type(part)().get_config()
    changed = {name: value for name, value in options.items() if repr(value) != repr(defaults.get(name))}
    return {name: repr(value) for name, value in changed.items() if name not in SAME_VALUE}


def _numbers(values: list[Any]) -> list[float]:
    return [float(value) for value in values if isinstance(value, int | float)]
