"""Lists the parts of a Keras model, and what no audit of it examines."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

import keras

from mpexp import backend
from mpexp.engine.subject import Outline
from mpexp.keras_support import internals
from mpexp.keras_support.logs import loss_names
from mpexp.keras_support.paths import pinnable_paths
from mpexp.observations import Unexamined
from mpexp.settings import Execution
from mpexp.subject.crashes import definition_of, line_of
from mpexp.subject.runner import Runner

HOUSEKEEPING = (
    "get",
    "set",
    "save",
    "load",
    "export",
    "from",
    "to",
    "build",
    "make",
    "reset",
    "enable",
    "disable",
    "has",
    "is",
)
"""A method whose name begins with one of these words computes no result."""


def outline_of(reference: Runner) -> Outline:
    model, trains, habits = reference.model, reference.feed.trains, reference.habits
    feed, losses = reference.feed, list(filter(None, keras.tree.flatten(internals.given_losses(model)[0])))
    method = feed.step_method or ("predict_step" if internals.overrides(model, "predict_step") else "predict")
    can_evaluate = trains and not (habits.cannot_evaluate_training is not None and not reference.feed.validation)
    return Outline(
        model.name,
        tuple(pinnable_paths(model)),
        tuple(_innermost(reference.layers)),
        own_step=trains and internals.overrides(model, "train_step"),
        step_source=line_of(type(model).train_step),
        own_test_step=internals.overrides(model, "test_step"),
        own_predict=method != "predict" or reference.runs_own(method),
        predict_source=line_of(getattr(type(model), method, None) or getattr(model, method)),
        method=feed.step_method,
        text_method=feed.text_method,
        gives_logits=any(map(internals.takes_logits, losses)) if losses else None,
        gives_class_logits=bool(losses)
        and all(map(_takes_class_logits, keras.tree.flatten(internals.given_losses(model)[0]))),
        has_cross_entropy=bool(losses) and all("crossentropy" in _name_of(loss).lower() for loss in losses),
        own_predict_step=method != "predict",
        can_predict=internals.has_call(model) or method != "predict",
        can_evaluate=can_evaluate and internals.can_evaluate(model),
        has_loss=habits.has_loss,
        scores_outputs=model.compiled
        and habits.has_loss
        and internals.has_loss(model)
        and not habits.cannot_evaluate_training,
        unexamined=tuple(_never_examined(reference)),
    )


def _name_of(loss: object) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def _takes_class_logits(loss: object) -> bool:
    kinds = keras.losses.CategoricalCrossentropy, keras.losses.SparseCategoricalCrossentropy
    return isinstance(loss, kinds) and internals.takes_logits(loss)


def metrics_in(model: keras.Model) -> tuple[tuple[str, ...], bool]:
    """Gives the names of the metrics that it has built by now, and whether the user wrote one of them."""
    metrics = internals.metrics_of(model)
    names = tuple(metric.name for metric in metrics if not loss_names([metric.name]))
    return names, any(line_of(internals.metric_function(metric)) for metric in metrics)


def _innermost(layers: dict[str, keras.Layer]) -> Iterator[str]:
    """A library's layer may hold a weightless helper that it has no use for, as attention does a dropout of rate 0."""
    for path, layer in layers.items():
        parent = layers.get(path.rpartition("/")[0])
        is_helper = parent is not None and internals.graph_of(parent) is None and definition_of(parent) is None
        if not internals.sublayers(layer) and (layer.weights or not is_helper):
            yield path


def _never_examined(reference: Runner) -> Iterator[Unexamined]:
    for name in other_methods(reference.model):
        if name != reference.feed.method:
            yield Unexamined(name, "No step of fit, evaluate or predict calls this method. A scan can examine it.")
    if reference.habits.cannot_evaluate_training:
        failure = reference.habits.cannot_evaluate_training
        yield Unexamined("test_step", f"It does not run on the training data even in float32. {failure}")
    if reference.prefers_compiled and Execution.XLA not in backend.active().executions:
        yield Unexamined("torch.compile", "The model asks for jit_compile, and the audit ran it eagerly.")
    if reference.feed.makes_floats:
        yield Unexamined("preprocessing", "It ran once, in float32, and both models got its results.")


def other_methods(model: keras.Model) -> list[str]:
    """Names its public methods, such as `generate`, that Keras does not define and that nothing Keras calls names."""
    own = [
        kind
        for kind in type(model).__mro__[::-1]
        if kind.__module__.partition(".")[0] not in ("keras", "torch", "tensorflow")
    ]
    methods = {
        name: inspect.unwrap(getattr(value, "python_function", value))
        for kind in own
        for name, value in vars(kind).items()
    }
    functions = {name: value for name, value in methods.items() if isinstance(value, FunctionType)}
    reached = {name for name in functions if hasattr(keras.Model, name)}
    waiting = list(reached)
    while waiting:
        named = set(_names_in(functions[waiting.pop()].__code__)) & functions.keys()
        waiting += named - reached
        reached |= named
    public = [name for name in functions if name not in reached and not name.startswith("_")]
    return [name for name in public if name.partition("_")[0] not in HOUSEKEEPING]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
