"""This module holds everything that reaches past Keras's public interface. Its tests fail loudly when Keras changes."""

import collections
import copy
import functools
import importlib
import inspect
import itertools
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import keras

from mpexp.errors import MpexpError
from mpexp.parts.sources import is_users, stack_lines

try:
    from keras.src.backend import random as random_functions
    from keras.src.backend.common import global_state, standardize_shape, stateless_scope
    from keras.src.backend.common.masking import get_keras_mask as get_mask
    from keras.src.backend.common.masking import set_keras_mask as set_mask
    from keras.src.layers.layer import CallContext
    from keras.src.optimizers.base_optimizer import BaseOptimizer
    from keras.src.random import seed_generator
    from keras.src.saving import object_registration, serialization_lib
    from keras.src.trainers.data_adapters.data_adapter import DataAdapter
    from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights as sample_weights
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
    from keras.src.trainers.epoch_iterator import EpochIterator
    from keras.src.trainers.trainer import model_supports_jit
    from keras.src.utils import python_utils, rng_utils

    _NEEDED = [
        *(keras.Layer._flatten_layers, keras.Layer._maybe_build, keras.Layer._get_own_losses),
        *(keras.Model._compute_loss, keras.Operation.symbolic_call),
        *(EpochIterator._enumerate_iterator, PyDatasetAdapter._standardize_batch),
        *(global_state.GLOBAL_STATE_TRACKER, stateless_scope.get_stateless_scope),
        *(global_state.threading, seed_generator.python_random, python_utils.func_dump, python_utils.func_load),
    ]
except (ImportError, AttributeError) as moved:
    raise MpexpError(
        f"mpexp needs a private part of Keras that Keras {keras.__version__} does not have ({moved}). "
        'Install a release that it was tested with, pip install "keras>=3.12,<3.17", or a newer mpexp.'
    ) from moved

__all__ = ["get_mask", "model_supports_jit", "random_functions", "sample_weights", "set_mask"]

GLOBAL_SEED_GENERATOR, GLOBAL_RANDOM_SEED = "global_seed_generator", "global_random_seed"
_ABSENT = object()
_LINE, _BUFFERS = "_mpexp_line", "_mpexp_buffers"


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Gives the direct children, without input placeholders."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in children if not isinstance(child, keras.layers.InputLayer)]


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Gives the layer's weights, seed states and a wrapped module's buffers, without those of sublayers."""
    seeds = [generator.state for generator in layer._seed_generators]
    return [*layer._trainable_variables, *layer._non_trainable_variables, *seeds, *_buffers(layer)]


def _buffers(layer: keras.Layer) -> list[keras.Variable]:
    """Gives a wrapped PyTorch module's buffers, which Keras does not track, as variables that share their memory."""
    if not isinstance(layer, keras.layers.TorchModuleWrapper):
        return []
    if _BUFFERS not in vars(layer):
        named = layer.module.named_buffers()
        with _global_attributes(stateless_scope=None):
            vars(layer)[_BUFFERS] = [
                keras.Variable(value, dtype=value.dtype, trainable=False, name=name) for name, value in named
            ]
    return vars(layer)[_BUFFERS]


def torch_device() -> str | None:
    return global_state.get_global_attribute("torch_device")


def default_torch_device() -> str:
    """Gives the device that Keras chose for PyTorch, which `KERAS_TORCH_DEVICE` may name."""
    from keras.src.backend.torch import device_scope

    return sys.modules[device_scope.__module__].DEFAULT_DEVICE


def in_stateless_scope() -> bool:
    return stateless_scope.get_stateless_scope() is not None


def scoped_values(layer: keras.Layer) -> dict[int, Any]:
    """Gives what the stateless scope gives each weight, uncast, by the `id` of the weight's own tensor."""
    values = ((one._value, stateless_scope.get_stateless_scope().get_current_value(one)) for one in layer.weights)
    return {id(own): own if scoped is None else scoped for own, scoped in values}


def recurrent_states(model: keras.Layer) -> list[keras.Variable]:
    """Gives the states of the model's stateful recurrent layers. Keras does not count them among its variables."""
    layers = (layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN) and layer.stateful)
    return [state for layer in layers for state in keras.tree.flatten(layer.states) if state is not None]


def changing_state(model: keras.Layer) -> list[keras.Variable]:
    """Gives the variables that a call may change. A weight that was made trainable is not one, even if frozen now."""
    weights = {id(weight) for layer in model._flatten_layers() for weight in layer._trainable_variables}
    untracked = [*recurrent_states(model), *(one for layer in model._flatten_layers() for one in _buffers(layer))]
    return [*(variable for variable in model.variables if id(variable) not in weights), *untracked]


def graph_of(model: keras.Layer) -> keras.Function | None:
    """Gives the graph of a Functional or Sequential model. Gives None for a layer with a `call` of its own."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) else None


def input_readers(model: keras.Model) -> list[keras.Layer]:
    """Gives the layers that a Functional or Sequential model hands a floating-point input to."""
    graph = graph_of(model)
    if graph is None:
        return sublayers(model)[:1] if isinstance(model, keras.Sequential) else []
    inputs = {id(tensor) for tensor in graph.inputs if "float" in tensor.dtype}
    nodes = [node for level in graph._nodes_by_depth.values() for node in level if not node.is_input]
    readers = [node.operation for node in nodes if inputs & set(map(id, node.input_tensors))]
    return [reader for reader in readers if isinstance(reader, keras.Layer)]


def casts_inputs(layer: keras.Layer) -> bool:
    return bool(layer.autocast and layer._convert_input_args and graph_of(layer) is None)


def has_call(model: keras.Model) -> bool:
    return type(model).call not in (keras.Model.call, keras.Layer.call)


def has_loss(model: keras.Model) -> bool:
    """Tells whether the model has a loss to compute, which it lacks if outputs and loss exist only in `train_step`."""
    declared = model._compile_loss is not None or overrides(model, "compute_loss")
    return has_call(model) and (declared or not overrides(model, "train_step"))


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


def has_own_step(model: keras.Model) -> bool:
    return any(overrides(model, step) for step in ("train_step", "test_step", "predict_step"))


def can_evaluate(model: keras.Model) -> bool:
    return has_loss(model) or overrides(model, "test_step")


def compute_loss(model: keras.Model, x: Any, y: Any, outputs: Any, sample_weight: Any, training: bool) -> Any:
    return model._compute_loss(x, y, outputs, sample_weight, training=training)


def added_losses(layer: keras.Layer) -> list[Any]:
    """Gives what the layer itself passed to `add_loss` in the last call, its activity penalty included."""
    return layer._get_own_losses()


def count_collected_losses() -> int:
    """Counts how often `add_loss` has been called in the current stateless scope."""
    scope = stateless_scope.get_stateless_scope()
    return len(scope.losses) if scope else 0


def compiled_losses(model: keras.Model) -> list[tuple[tuple, keras.Loss]]:
    """Gives each loss with the path to the output it scores, once the loss has been computed."""
    entries = model._compile_loss and model._compile_loss._flat_losses
    return [(entry.path, entry.loss) for entry in entries or []]


def metrics_of(model: keras.Model) -> list[keras.Metric]:
    """Gives the compiled metrics, once they are built, and those that the model or a layer holds.

    Trackers of a loss are left out.
    """
    metrics = [inner for metric in model.metrics for inner in getattr(metric, "metrics", [metric])]
    losses = {id(model._loss_tracker), *map(id, getattr(model._compile_loss, "metrics", ()))}
    return [metric for metric in metrics if id(metric) not in losses]


def compiled_metrics(model: keras.Model) -> list[Any]:
    """Gives the metrics as `compile` was given them: names, functions and objects."""
    compiled = getattr(model, "_compile_metrics", None)
    given = (compiled._user_metrics, compiled._user_weighted_metrics) if compiled else ()
    return [metric for metric in keras.tree.flatten(given) if metric is not None]


def held_metrics(model: keras.Layer) -> list[keras.Metric]:
    """Gives the metrics that `compile` was given or a layer holds, also before they are built."""
    held = [metric for layer in model._flatten_layers() for metric in layer._metrics]
    return [metric for metric in (*compiled_metrics(model), *held) if isinstance(metric, keras.Metric)]


def has_logits(tensor: Any) -> bool:
    """Tells whether a softmax or a sigmoid left its input on this output, for a loss to find."""
    return hasattr(tensor, "_keras_logits")


def takes_logits(loss: Any) -> bool:
    return bool(getattr(loss, "_fn_kwargs", {}).get("from_logits"))


def best_of(metric: keras.Metric) -> str | None:
    """Tells whether `min` or `max` is best, as Keras's callbacks take it. Gives None if the metric does not say."""
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


def given_losses(model: keras.Model) -> tuple[Any, Any]:
    """Gives the losses and their weights, as `compile` was given them."""
    compiled = getattr(model, "_compile_loss", None)
    return (compiled._user_loss, compiled._user_loss_weights) if compiled else (None, None)


def metric_function(metric: keras.Metric) -> Callable[..., Any]:
    return metric._fn if isinstance(metric, keras.metrics.MeanMetricWrapper) else type(metric).update_state


def forget_quantization(layer: keras.Layer, variables: list[keras.Variable]) -> None:
    for variable in variables:
        layer._untrack_variable(variable)
    layer._is_quantized, layer.quantization_config = False, None


def track_again(model: keras.Layer) -> None:
    """On PyTorch, `zero_grad` would miss the scales that a built layer has gained, and they would add up."""
    for layer in model._flatten_layers():
        if hasattr(layer, "_torch_params"):
            layer._track_variables()


def after_quantizing(model: keras.Model, mode: str) -> None:
    """Does what `model.quantize` ends with: it drops the compiled functions, which hold the old weights."""
    model.train_function = model.test_function = model.predict_function = None
    model._post_quantize(mode)


def set_dtype(part: keras.Loss | keras.Metric, dtype: str) -> None:
    part._dtype_policy, part._dtype = keras.DTypePolicy(dtype), dtype


def build_metrics(model: keras.Model, y: Any, outputs: Any) -> None:
    """Creates the compiled metrics, as the first step would."""
    if model._compile_metrics is not None and not model._compile_metrics.built:
        model._compile_metrics.build(y, outputs)


def optimizer_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return optimizer._trainable_variables


def choosing_updates(scaler: keras.Optimizer, choose: Callable[..., None]) -> AbstractContextManager[None]:
    """A loss scaler then calls `choose(is_finite, weights, update, skip)` in the place of its own branch."""

    def apply(grads: Any, trainable_variables: Any = None) -> None:
        update = functools.partial(scaler._stateful_handle_finite_grads, grads, trainable_variables)
        weights = trainable_variables or optimizer_weights(scaler)
        choose(scaler.check_finite(grads), weights, update, scaler._stateful_handle_non_finite_grads)

    return replaced(scaler, "_common_apply", lambda _: apply)


def rate_variable(optimizer: keras.Optimizer) -> Any:
    """Gives the variable that holds the learning rate.

    Gives None for a schedule, and for an optimizer that is made of several.
    """
    rate = getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)
    return rate if isinstance(rate, keras.Variable) else None


def has_schedule(optimizer: keras.Optimizer) -> bool:
    return callable(getattr(optimizer, "_learning_rate", None))


class DirectFeed(DataAdapter):
    """Hands each batch straight to the step. `tf.data` or a `DataLoader` takes longer than a small model does."""

    def __init__(self, batches: keras.utils.PyDataset, convert: Callable[[Any], Any]) -> None:
        self._batches, self._convert = batches, convert

    @property
    def num_batches(self) -> int:
        return len(self._batches)

    def get_tf_dataset(self) -> "DirectFeed":
        return self

    def get_torch_dataloader(self) -> "DirectFeed":
        return self

    def __iter__(self) -> Iterator[Any]:
        for index in range(self.num_batches):
            yield keras.tree.map_structure(self._convert, self._batches[index], none_is_leaf=False)


class PackedBatches(PyDatasetAdapter):
    """Hands the step a lone `x` as `fit` does for arrays: itself, and not `(x,)`.

    With `direct`, TensorFlow gets the batches without `tf.data`, which takes a millisecond for each that Python makes.
    """

    def __init__(self, batches: keras.utils.PyDataset, class_weight: Any, direct: bool) -> None:
        super().__init__(batches, class_weight)
        self._direct = direct

    def get_tf_dataset(self) -> Any:
        return self if self._direct else super().get_tf_dataset()

    def __iter__(self) -> Iterator[Any]:
        """Each batch is read while the step before it runs."""
        with ThreadPoolExecutor(1) as reader:
            batches = self._get_iterator()
            ahead = reader.submit(next, batches, None)
            while True:
                batch = ahead.result()
                if batch is None:
                    break
                ahead = reader.submit(next, batches, None)
                yield keras.tree.map_structure(keras.ops.convert_to_tensor, batch, none_is_leaf=False)

    def _standardize_batch(self, batch: tuple) -> Any:
        return keras.utils.pack_x_y_sample_weight(*super()._standardize_batch(batch))


def skipping_groups(count: int) -> AbstractContextManager[None]:
    """An epoch that begins inside leaves out its first groups of steps. It reads no batch for them."""

    def wrap(enumerate_steps: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
        return lambda iterator: itertools.islice(enumerate_steps(iterator), count, None)

    return replaced(EpochIterator, "_enumerate_iterator", wrap)


@contextmanager
def noting_custom_objects() -> Iterator[dict[str, Any]]:
    """Gives the `custom_objects` that loading needs for whatever is saved inside."""
    found: dict[str, Any] = {}

    def wrap(name_of: Callable[[Any], str]) -> Callable[[Any], str]:
        def noting(thing: Any) -> str:
            name = name_of(thing)
            if not str(getattr(thing, "__module__", "")).startswith("keras."):
                found[name] = thing
            return name

        return noting

    with replaced(object_registration, "get_registered_name", wrap):
        yield found


@contextmanager
def functions_by_reference(functions: list[Callable[..., Any]]) -> Iterator[None]:
    """A config then holds a lambda as its place in the list. Keras's own copy of its code would lose its globals."""

    def dump(function: Callable[..., Any]) -> tuple[str, None, None]:
        functions.append(function)
        return str(len(functions) - 1), None, None

    def load(code: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functions[int(code if isinstance(code, str) else code[0])]

    with (
        replaced(python_utils, "func_dump", lambda _: dump),
        replaced(python_utils, "func_load", lambda _: load),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def is_deserializing() -> bool:
    return any(file == serialization_lib.__file__ for file, _ in stack_lines())


def resolve_policy_map(layer: keras.Layer) -> None:
    """Gives a built layer the policy that its `DTypePolicyMap` holds for it."""
    policies = layer._dtype_policy
    if isinstance(policies, keras.dtype_policies.DTypePolicyMap):
        layer._dtype_policy = policies[layer.path] if layer.path else policies.default_policy


def has_strategy(model: keras.Model) -> bool:
    """Tells whether the model was made in the scope of a `tf.distribute` strategy."""
    return getattr(model, "_distribute_strategy", None) is not None


@contextmanager
def without_distribution() -> Iterator[None]:
    """Keras sees no `keras.distribution`, whether it was set before or is set inside."""

    def wrap(read: Callable[..., Any]) -> Callable[..., Any]:
        return lambda name, *args, **kwargs: None if name == "distribution" else read(name, *args, **kwargs)

    with _global_attributes(distribution=None), replaced(global_state, "get_global_attribute", wrap):
        yield


@contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces an attribute of a class, module or instance by `wrap(attribute)`."""
    before = vars(owner).get(name, _ABSENT)
    assign = setattr if isinstance(owner, type) else object.__setattr__
    assign(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        if before is _ABSENT:
            (delattr if isinstance(owner, type) else object.__delattr__)(owner, name)
        else:
            assign(owner, name, before)


@contextmanager
def on_construction(notify: Callable[[Any], None]) -> Iterator[None]:
    """Calls `notify` on each new layer, loss, metric and optimizer, before its subclass's `__init__` goes on."""

    def wrap(initialise: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialise)
        def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
            initialise(self, *args, **kwargs)
            notify(self)

        # Keras derives a layer's config from this signature, and does not follow `__wrapped__`.
        wrapped.__signature__ = inspect.signature(initialise)  # type: ignore[attr-defined]
        return wrapped

    with (
        replaced(keras.Layer, "__init__", wrap),
        replaced(keras.Loss, "__init__", wrap),
        replaced(keras.Metric, "__init__", wrap),
        replaced(BaseOptimizer, "__init__", wrap),
    ):
        yield


def around_first_build(layer: keras.Layer, scope: Callable[[], Any]) -> None:
    """Enters the context `scope()` whenever the layer builds, which is the only time it can create sublayers."""

    def scoped(name: str) -> None:
        original, own = getattr(layer, name), name in vars(layer)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not layer.built:
                with scope():
                    return original(*args, **kwargs)
            if own:
                vars(layer)[name] = original
            else:
                vars(layer).pop(name, None)
            return original(*args, **kwargs)

        vars(layer)[name] = wrapped

    scoped("build")
    scoped("_maybe_build")


@contextmanager
def intercepting_calls(intercept: Callable[[keras.Layer, Callable[..., Any], tuple, dict], Any]) -> Iterator[None]:
    """Routes each layer call through `intercept(layer, call, args, kwargs)`, before Keras casts the inputs."""

    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda layer, *args, **kwargs: intercept(layer, functools.partial(call, layer), args, kwargs)

    with replaced(keras.Layer, "__call__", wrap):
        yield


def noting_calls(called: list[keras.Layer]) -> AbstractContextManager[None]:
    """Adds each layer that is called on data, and not from inside another, to the list."""
    depth = 0

    def note(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        nonlocal depth
        is_wiring = any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten((args, kwargs)))
        if not depth and not is_wiring and not any(layer is known for known in called):
            called.append(layer)
        depth += 1
        try:
            return call(*args, **kwargs)
        finally:
            depth -= 1

    return intercepting_calls(note)


@contextmanager
def operations_at_their_lines() -> Iterator[None]:
    """Runs each bare operation of a Functional model from a frame at the user's line that wired it.

    Tracebacks and traces then name that line, as they do in a subclassed model.
    """

    def wrap_wiring(wire: Callable[..., Any]) -> Callable[..., Any]:
        def wiring(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(operation, keras.Layer):
                vars(operation)[_LINE] = next((line for line in stack_lines() if is_users(line[0])), None)
            return wire(operation, *args, **kwargs)

        return wiring

    def wrap_call(call: Callable[..., Any]) -> Callable[..., Any]:
        def calling(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
            line = vars(operation).get(_LINE)
            if line is None:
                return call(operation, *args, **kwargs)
            forward = lambda: call(operation, *args, **kwargs)  # noqa: E731  A `def` would run on its second line.
            forward.__code__ = forward.__code__.replace(co_filename=line[0], co_firstlineno=line[1])
            return forward()

        return calling

    with replaced(keras.Operation, "symbolic_call", wrap_wiring), replaced(keras.Operation, "__call__", wrap_call):
        yield


def call_context() -> dict[str, Any]:
    """Gives what enclosing calls pass down outside the arguments, such as `training`."""
    context = global_state.get_global_attribute("current_call_ctx")
    return {name: value for name, value in vars(context).items() if name != "entry_layer"} if context else {}


@contextmanager
def inside_call(values: dict[str, Any]) -> Iterator[None]:
    context = CallContext(entry_layer=None)
    vars(context).update(values)
    with _global_attributes(current_call_ctx=context):
        yield


def new_name_counters() -> dict[str, int]:
    return collections.defaultdict(int)


@contextmanager
def construction_scope(policy: str, name_counters: dict[str, int]) -> Iterator[None]:
    """Sets the global policy, and numbers unnamed layers as if nothing else had been built."""
    with _global_attributes(dtype_policy=keras.DTypePolicy(policy), object_name_uids=name_counters):
        yield


def global_policy(name: str) -> AbstractContextManager[None]:
    return _global_attributes(dtype_policy=keras.DTypePolicy(name))


@contextmanager
def intercepting_policies(on_switch: Callable[[str], str | None]) -> Iterator[None]:
    """Whatever sets the global policy then sets the one that `on_switch` gives, or none.

    `clear_session` counts as a switch to float32. It also numbers the layers anew, and keeps all else.
    """

    def switch(name: str) -> None:
        chosen = on_switch(name)
        if chosen:
            global_state.GLOBAL_STATE_TRACKER.dtype_policy = keras.dtype_policies.get(chosen)

    def wrap(assign: Callable[[str, Any], None]) -> Callable[[str, Any], None]:
        return lambda name, value: switch(value.name) if name == "dtype_policy" else assign(name, value)

    def cleared() -> Any:
        switch("float32")
        global_state.get_global_attribute("object_name_uids", {}).clear()
        return global_state.GLOBAL_STATE_TRACKER

    with (
        replaced(global_state, "set_global_attribute", wrap),
        replaced(global_state, "threading", lambda _: SimpleNamespace(local=cleared)),
    ):
        yield


def default_seeds_from(seed: int) -> AbstractContextManager[None]:
    """Unseeded initializers and dropout then follow this seed, also after a call of `set_random_seed`."""
    return replaced(seed_generator, "python_random", lambda _: random.Random(seed))


@contextmanager
def audit_scope() -> Iterator[None]:
    """Keeps Keras's frames in tracebacks, since they tell which layer crashed, and restores its seeds and names."""
    names = copy.copy(global_state.get_global_attribute("object_name_uids", new_name_counters()))
    seeds = {GLOBAL_SEED_GENERATOR: None, GLOBAL_RANDOM_SEED: None}
    with _global_attributes(traceback_filtering=False, object_name_uids=names, **seeds), sparing_tensorflow():
        yield


class _IfLoaded:
    """Stands in for Keras's handle on TensorFlow, and finds TensorFlow available only if it is loaded already."""

    def __getattr__(self, name: str) -> Any:
        module = sys.modules.get("tensorflow")
        return module is not None if name == "available" else getattr(module, name)


@contextmanager
def sparing_tensorflow() -> Iterator[None]:
    """On every backend, Keras would import TensorFlow to seed it, and to see whether a value is one of its types."""
    with ExitStack() as hooks:
        # Not the handle itself: a preprocessing layer that needs TensorFlow must still get it.
        for module in rng_utils, serialization_lib, inspect.getmodule(standardize_shape):
            hooks.enter_context(replaced(module, "tf", lambda _: _IfLoaded()))
        yield


def recurrences() -> ModuleType:
    return importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn")


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keras picks cuDNN for a recurrent layer, and JAX's attention, whenever the machine has a GPU."""

    def never(_: Callable[..., bool]) -> Callable[..., bool]:
        return lambda *args, **kwargs: False

    with ExitStack() as hooks:
        hooks.enter_context(replaced(recurrences(), "cudnn_ok", never))
        if keras.backend.backend() == "jax":
            for name in ("nn", "ops.nn"):  # Keras 3.16 moved the module.
                module = sys.modules.get(f"keras.src.backend.jax.{name}")
                if module:
                    hooks.enter_context(replaced(module, "_can_use_flash_attention", never))
        yield


@contextmanager
def explicit_float64() -> Iterator[None]:
    """Turns on the mode of Keras 3.16 in which whatever asks for 64 bits gets them.

    Before that release, JAX and PyTorch never give them.
    """
    if not hasattr(keras.config, "x64_mode"):
        raise MpexpError(f"Keras {keras.__version__} computes in float64 only on TensorFlow. Keras 3.16 does here too.")
    mode = keras.config.x64_mode()
    keras.config.set_x64_mode("explicit_x64")
    try:
        yield
    finally:
        keras.config.set_x64_mode(mode)


def unseeded_generator() -> keras.random.SeedGenerator | None:
    return global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)


def use_for_unseeded_draws(generator: keras.random.SeedGenerator) -> None:
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, generator)


@contextmanager
def _global_attributes(**values: Any) -> Iterator[None]:
    tracker = vars(global_state.GLOBAL_STATE_TRACKER)
    before = {name: tracker[name] for name in values if name in tracker}
    tracker.update(values)
    try:
        yield
    finally:
        # A builder may have called `clear_session`, which swaps the tracker.
        tracker = vars(global_state.GLOBAL_STATE_TRACKER)
        for name in values:
            tracker.pop(name, None)
        tracker.update(before)
