"""Runs one batch eagerly and keeps what each layer and the loss were given."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from mpexp import backend, keras_internals
from mpexp.diagnosis.tensors import floats_in, is_float, keep_mask, tensors_in
from mpexp.training.batches import Batch
from mpexp.training.recorder import logged_loss
from mpexp.training.trainee import Trainee

MODEL, LOSS = "", "/loss"
"""The keys of the two stages that have no layer path."""

MOST_CALLS = 4
"""Of a layer that is called more often, such as a recurrent cell, an even sample is replayed."""

Key = tuple[str, int]
"""A stage, and how many times it had been called before."""
Intercept = Callable[[Key, Callable[..., Any], tuple, dict], Any]


@dataclass(frozen=True)
class Call:
    key: Key
    args: tuple
    kwargs: dict[str, Any]
    context: dict[str, Any]
    sources: tuple[str, ...]
    """For each float argument, the stage that produced it."""
    learned: tuple[bool, ...]
    """For each float argument, whether a trainable weight may lie behind it."""
    outputs: Any
    adds_loss: bool

    @property
    def leaves(self) -> list[Any]:
        return tree.flatten((self.args, self.kwargs))


class _Origin(NamedTuple):
    stage: str
    learned: bool


class Pass:
    """One forward pass. Nothing it does to weights or seeds lasts."""

    def __init__(self, trainee: Trainee, batch: Batch, training: bool) -> None:
        self.trainee, self.training = trainee, training
        self.batch = tree.map_structure(lambda a: None if a is None else ops.convert_to_tensor(a), batch)
        self.calls: dict[Key, Call] = {}
        """In the order they finished, so a block comes after its layers."""
        self._origins = {id(tensor): _Origin("input", False) for tensor in tree.flatten(self.batch[0])}
        self._enclosing = [_Origin(MODEL, False)]
        self.loss = float(self._run(self._note))

    @property
    def outputs(self) -> list[Any]:
        call = self.calls.get((MODEL, 0))
        return tensors_in(call.outputs) if call else []

    def producer(self, tensor: Any) -> str:
        return self._origins.get(id(tensor), self._enclosing[0]).stage

    def sample(self) -> list[Call]:
        counts = Counter(stage for stage, _ in self.calls)
        strides = {stage: math.ceil(count / MOST_CALLS) for stage, count in counts.items()}
        return [call for (stage, n), call in self.calls.items() if (counts[stage] - 1 - n) % strides[stage] == 0]

    @functools.cached_property
    def cotangents(self) -> dict[Key, list[Any]]:
        """The loss's gradient at each float output of the sampled calls. Empty where it cannot be had."""
        if not keras_internals.has_loss(self.trainee.model):
            return {}
        zeros = {call.key: [ops.zeros_like(t) for t in floats_in(call.outputs)] for call in self.sample()}

        def with_taps(flat: list[Any]) -> tuple[Any, None]:
            taps = _regroup(zeros, flat)

            def tap(key: Key, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
                outputs, own = call(*args, **kwargs), iter(taps.get(key, ()))
                if key not in taps:
                    return outputs
                return tree.map_structure(lambda t: keep_mask(t, t + next(own)) if is_float(t) else t, outputs)

            return self._run(tap), None

        flat = [zero for group in zeros.values() for zero in group]
        return _regroup(zeros, backend.active().differentiate(with_taps, flat)[1])

    def _run(self, intercept: Intercept) -> Any:
        model = self.trainee.model
        paths = {id(model): MODEL, **{id(layer): path for path, layer in self.trainee.layers.items()}}
        counts: Counter[str] = Counter()

        def on_call(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
            if (path := paths.get(id(layer))) is None:
                return call(*args, **kwargs)
            counts[path] += 1
            return intercept((path, counts[path] - 1), call, args, kwargs)

        if not keras_internals.has_loss(model):
            state = self.trainee.state()
            with keras_internals.intercepting_calls(on_call):
                logs = backend.active().eager_train_step(model, self.batch)
            self.trainee.load(state)
            return logged_loss(logs)
        variables = [(variable, variable.value) for variable in model.variables]
        with keras.StatelessScope(variables, collect_losses=True), keras_internals.intercepting_calls(on_call):
            outputs = model(self.batch[0], training=self.training)
            return intercept((LOSS, 0), self.loss_function(model), (outputs,), {})

    def loss_function(self, model: keras.Model) -> Callable[[Any], Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self.batch)
        return lambda outputs: keras_internals.compute_loss(model, x, y, outputs, sample_weight, self.training)

    def _note(self, key: Key, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        path, context, parent = key[0], keras_internals.call_context(), self._enclosing[-1]
        # A layer may change the lists it is given.
        given = tree.map_structure(lambda leaf: leaf, (args, kwargs))
        # A tensor that no layer returned was made by the code of the enclosing one.
        made_here = _Origin("input", False) if self._reads_input_next() else parent
        origins = [self._origins.get(id(tensor), made_here) for tensor in floats_in(given)]
        layer = self.trainee.layers.get(path, self.trainee.model)
        learned = any(origin.learned for origin in origins)
        self._enclosing.append(_Origin(path, learned or any(v.trainable for v in keras_internals.own_variables(layer))))
        losses_before = keras_internals.count_collected_losses()
        try:
            outputs = call(*args, **kwargs)
        finally:
            self._enclosing.pop()
        origin = _Origin(path, learned or bool(layer.trainable_weights))
        self._enclosing[-1] = _Origin(parent.stage, parent.learned or origin.learned)
        # Inside a compiled loop there are no values to keep.
        if all(map(backend.active().is_concrete, tensors_in((given, outputs)))):
            sources, flags = tuple(o.stage for o in origins), tuple(o.learned for o in origins)
            kept = tree.map_structure(lambda leaf: leaf, outputs)
            adds_loss = keras_internals.count_collected_losses() > losses_before
            self.calls[key] = Call(key, given[0], given[1], context, sources, flags, kept, adds_loss)
            for tensor in tensors_in(outputs):
                self._origins.setdefault(id(tensor), origin)
        return outputs

    def _reads_input_next(self) -> bool:
        """A Functional model converts integer data before its first layer, which hides where that came from."""
        return not self.calls and len(self._enclosing) == 2 and bool(keras_internals.graph_of(self.trainee.model))


def _regroup(groups: dict[Key, list[Any]], flat: list[Any]) -> dict[Key, list[Any]]:
    items = iter(flat)
    return {key: [next(items) for _ in group] for key, group in groups.items()}
