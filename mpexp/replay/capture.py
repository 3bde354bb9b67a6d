"""Runs one batch eagerly, and keeps what each layer and the loss were given and the dtypes they computed in."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from mpexp import backend
from mpexp.evidence import Evidence, LayerDtypes
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import dtype_of, flat, floats_in, is_float, keep_mask, tensors_in
from mpexp.training.batches import Batch
from mpexp.training.runner import Runner, logged_loss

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


class Capture:
    """One forward pass. Nothing it does to weights or seeds lasts."""

    def __init__(self, runner: Runner, batch: Batch, training: bool) -> None:
        self.runner, self.training = runner, training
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
        if not internals.has_loss(self.runner.model):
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
        model = self.runner.model
        paths = {id(model): MODEL, **{id(layer): path for path, layer in self.runner.layers.items()}}
        counts: Counter[str] = Counter()

        def on_call(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
            if (path := paths.get(id(layer))) is None:
                return call(*args, **kwargs)
            counts[path] += 1
            return intercept((path, counts[path] - 1), call, args, kwargs)

        if not internals.has_loss(model):
            state = self.runner.state()
            with internals.intercepting_calls(on_call):
                logs = backend.active().eager_train_step(model, self.batch)
            self.runner.load(state)
            return logged_loss(logs)
        variables = [(variable, variable.value) for variable in model.variables]
        with keras.StatelessScope(variables, collect_losses=True), internals.intercepting_calls(on_call):
            outputs = model(self.batch[0], training=self.training)
            return intercept((LOSS, 0), self.loss_function(model), (outputs,), {})

    def loss_function(self, model: keras.Model) -> Callable[[Any], Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self.batch)
        return lambda outputs: internals.compute_loss(model, x, y, outputs, sample_weight, self.training)

    def _note(self, key: Key, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        path, context, parent = key[0], internals.call_context(), self._enclosing[-1]
        # A layer may change the lists it is given.
        given = tree.map_structure(lambda leaf: leaf, (args, kwargs))
        # A tensor that no layer returned was made by the code of the enclosing one.
        made_here = _Origin("input", False) if self._reads_input_next() else parent
        origins = [self._origins.get(id(tensor), made_here) for tensor in floats_in(given)]
        layer = self.runner.layers.get(path, self.runner.model)
        learned = any(origin.learned for origin in origins)
        self._enclosing.append(_Origin(path, learned or any(v.trainable for v in internals.own_variables(layer))))
        losses_before = internals.count_collected_losses()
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
            adds_loss = internals.count_collected_losses() > losses_before
            self.calls[key] = Call(key, given[0], given[1], context, sources, flags, kept, adds_loss)
            for tensor in tensors_in(outputs):
                self._origins.setdefault(id(tensor), origin)
        return outputs

    def _reads_input_next(self) -> bool:
        """A Functional model converts integer data before its first layer, which hides where that came from."""
        return not self.calls and len(self._enclosing) == 2 and bool(internals.graph_of(self.runner.model))


def _regroup(groups: dict[Key, list[Any]], flat: list[Any]) -> dict[Key, list[Any]]:
    items = iter(flat)
    return {key: [next(items) for _ in group] for key, group in groups.items()}


def with_dtypes(evidence: Evidence, run: Capture) -> Evidence:
    """Adds what one forward pass settles."""
    runner, dtypes = run.runner, []
    for where, layer in (runner.layers or {runner.model.name: runner.model}).items():
        call = run.calls.get((where if runner.layers else "", 0))
        outputs = [dtype_of(tensor) for tensor in tensors_in(call.outputs)] if call else []
        weights = [variable.dtype for variable in internals.own_variables(layer) if "float" in variable.dtype]
        leaf = not internals.sublayers(layer)
        variable, output = (next(iter(names), None) for names in (weights, outputs))
        dtypes.append(LayerDtypes(where, type(layer).__name__, layer.compute_dtype, variable, output, leaf))
    values = flat(run.outputs)
    return replace(
        evidence,
        dtypes=tuple(dtypes),
        heads={run.producer(output) or runner.model.name: dtype_of(output) for output in run.outputs},
        weight_dtypes={name: variable.dtype for name, variable in runner.variables.items() if variable.trainable},
        non_finite_outputs=float(np.mean(~np.isfinite(values))) if values.size else None,
    )
