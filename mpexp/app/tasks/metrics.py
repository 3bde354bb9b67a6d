"""The metrics that `train.metrics` adds to a model's own."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from mpexp.app.config.mistakes import choose_from
from mpexp.app.config.request import Request
from mpexp.app.config.targets import bind, made
from mpexp.errors import MpexpError
from mpexp.keras_support import internals
from mpexp.keras_support.objectives import SHORTHANDS


@contextmanager
def adding_metrics(request: Request, weighted: bool) -> Iterator[None]:
    """Adds `train.metrics` to whichever `compile` is called, since Keras has no way to add a metric later."""
    key = "weighted_metrics" if weighted else "metrics"

    def wrap(compile_model: Callable[..., None]) -> Callable[..., None]:
        def with_metrics(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(compile_model).bind(*args, **kwargs).arguments
            given_metrics = [given.get(name) or [] for name in ("metrics", "weighted_metrics")]
            if any(isinstance(part, dict) for part in given_metrics):
                raise MpexpError("train.metrics cannot join metrics that are given by output. Add them in compile.")
            added = [
                metric for metric in configured_metrics(request) if metric not in (*given_metrics[0], *given_metrics[1])
            ]
            compile_model(**given | {key: [*(given.get(key) or []), *added] or None})

        return with_metrics

    if not request.config.train.metrics:
        yield
        return
    with internals.replaced(keras.Model, "compile", wrap):
        yield


def configured_metrics(request: Request) -> list[Any]:
    metrics = []
    for one in request.composed.train.get("metrics") or ():
        if isinstance(one, str) and one not in SHORTHANDS:
            try:
                keras.metrics.get(one)
            except (ValueError, TypeError):
                names = ["accuracy", *(name for name in dir(keras.metrics) if name[0].isupper())]
                raise MpexpError(
                    f"train.metrics holds {one}, which is no Keras metric. {choose_from(one, names)}"
                ) from None
        metrics.append(one if isinstance(one, str) else made("train.metrics", bind("train.metrics", one)))
    return metrics
