"""Runs one batch eagerly, and keeps what each layer and the loss were given and the dtypes they computed in."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from mpexp import backend
from mpexp.errors import raise_if_out_of_memory, summarise
from mpexp.formats.floats import format_of
from mpexp.keras_support import internals
from mpexp.keras_support.logs import logged_loss
from mpexp.keras_support.tensors import (
    as_tensors,
    dtype_of,
    flat,
    floats_in,
    is_float,
    is_tensor,
    keep_mask,
    tensors_in,
)
from mpexp.subject.runner import Runner
from mpexp.training.batches import Batch, rows_of
from mpexp.training.step_loss import noting_objectives

MODEL, LOSS = "", "/loss"
"""The keys of the two stages that have no layer path."""

MOST_CALLS = 4
"""If a layer is called more often, as a recurrent cell is, an even sample of its calls is replayed."""

Key = tuple[str, int]
"""A stage, and how many times it had been called before."""
Handover = tuple[int, int]
"""A child of a block (or, after the last, the block's caller), and which of the tensors that it gets."""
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
    children: tuple[Key, ...] = ()
    """The calls of its sublayers, in order. Empty unless stand-ins could take their place."""
    passed: tuple[Handover, ...] | None = None
    """Set on a block's `between`: where each of its outputs goes."""

    @property
    def leaves(self) -> list[Any]:
        return tree.flatten((self.args, self.kwargs))


class _Origin(NamedTuple):
    stage: str
    learned: bool


class _Site(NamedTuple):
    """One of the tensors that a call takes or returns."""

    key: Key
    is_input: bool
    position: int


class Capture:
    """One pass: of the model's `call` where that is all its step does, and otherwise of the step itself.

    Nothing that it does to weights or seeds lasts.
    """

    def __init__(self, runner: Runner, batch: Batch, training: bool, through_step: bool | None = None) -> None:
        self.runner, self.training, self.rows = runner, training, rows_of(batch)
        by_call = runner.habits.step_is_call if training else runner.habits.has_loss
        self._through_step = not by_call if through_step is None else through_step
        self.no_gradients: str | None = None
        """Why the loss's gradients could not be had, once they were asked for."""
        self.batch = as_tensors(batch)
        self.calls: dict[Key, Call] = {}
        """In the order they finished, so a block comes after its layers."""
        self.called: list[str] = []
        """The paths of all the layers that ran, also inside a compiled loop."""
        batch, self._keep = protected(self.batch), backend.active().keeper()
        self._origins = {id(self._keep(tensor)): _Origin("input", False) for tensor in tree.flatten(batch[0])}
        self._enclosing = [_Origin(MODEL, False)]
        self._children: list[list[Key | None]] = [[]]
        """The children of each call that is under way, with None for a child that no stand-in can replace."""
        self.loss = float(flat([self._pass(self._note, batch)])[0])
        del self._keep  # It holds every tensor of the pass.

    @property
    def outputs(self) -> list[Any]:
        call = self.calls.get((MODEL, 0))
        return tensors_in(call.outputs) if call else []

    def results(self) -> np.ndarray:
        """Gives the loss, and then every value of the outputs."""
        return np.r_[self.loss, flat(self.outputs)]

    def producer(self, tensor: Any) -> str:
        return self._origins.get(id(tensor), self._enclosing[0]).stage

    def sample(self) -> list[Call]:
        counts = Counter(stage for stage, _ in self.calls)
        strides = {stage: math.ceil(count / MOST_CALLS) for stage, count in counts.items()}
        return [call for (stage, n), call in self.calls.items() if (counts[stage] - 1 - n) % strides[stage] == 0]

    def between(self, block: Call, passed: tuple[Handover, ...] | None = None) -> Call:
        """Makes a call of a block's own operations: from its arguments and its layers' outputs, to what they give."""
        children = [self.calls[key] for key in block.children]
        args = (block.args, [child.outputs for child in children])
        handed = [*(tensors_in((child.args, child.kwargs)) for child in children), tensors_in(block.outputs)]
        if passed is None:
            received = set(map(id, tensors_in((args, block.kwargs))))
            tensors = {(at, n): tensor for at, group in enumerate(handed) for n, tensor in enumerate(group)}
            passed = tuple(at for at, t in tensors.items() if id(t) not in received and dtype_of(t) != "string")
        own, origins = len(floats_in(block.args)), [self._origins[id(tensor)] for tensor in floats_in(args[1])]
        return replace(
            block,
            args=args,
            sources=(*block.sources[:own], *(origin.stage for origin in origins), *block.sources[own:]),
            learned=(*block.learned[:own], *(origin.learned for origin in origins), *block.learned[own:]),
            outputs=[handed[receiver][index] for receiver, index in passed],
            passed=passed,
        )

    def cotangents(self, call: Call) -> list[Any] | None:
        """Gives the loss's gradient at each float output of a sampled call, or None where that cannot be had."""
        gradients = self._gradients
        return None if gradients is None else [gradients[site] for site, _ in self._sites(call)]

    def _sites(self, call: Call) -> list[tuple[_Site, Any]]:
        outputs = tensors_in(call.outputs)
        passed = call.passed or [(len(call.children), index) for index in range(len(outputs))]
        receivers = [*((key, True) for key in call.children), (call.key, False)]
        pairs = zip(passed, outputs, strict=True)
        return [(_Site(*receivers[receiver], index), tensor) for (receiver, index), tensor in pairs if is_float(tensor)]

    @functools.cached_property
    def _gradients(self) -> dict[_Site, Any] | None:
        if self._through_step and not self.runner.feed.trains:
            return None
        calls = [*self.sample(), *(self.between(call) for call in self.sample() if call.children)]
        zeros = {site: ops.zeros_like(tensor) for call in calls for site, tensor in self._sites(call)}
        try:
            return self._steps_own_gradients(zeros) if self._through_step else self._gradients_of_the_loss(zeros)
        except Exception as error:
            raise_if_out_of_memory(error)
            self.no_gradients = summarise(error)
            return None

    def _gradients_of_the_loss(self, zeros: dict[_Site, Any]) -> dict[_Site, Any]:
        """Adds a zero at each site, and differentiates the loss by those."""

        def loss_of(primals: list[Any]) -> tuple[Any, None]:
            taps = dict(zip(zeros, primals, strict=True))
            return self.run(_at_sites(zeros, lambda site, tensor: tensor + taps[site])), None

        with self.runner.arithmetic():
            return dict(zip(zeros, backend.active().differentiate(loss_of, list(zeros.values()))[1], strict=True))

    def _steps_own_gradients(self, zeros: dict[_Site, Any]) -> dict[_Site, Any]:
        """Notes what the step's own backward pass brings to each site. Of several passes, the last one counts."""
        gradients = dict(zeros)
        self.run(_at_sites(zeros, lambda site, t: backend.active().tapped(t, partial(gradients.__setitem__, site))))
        return gradients

    def run(self, intercept: Intercept) -> Any:
        """Gives the loss of another pass, in which every stage's call goes through `intercept`."""
        return self._pass(intercept, protected(self.batch))

    def _pass(self, intercept: Intercept, batch: Batch) -> Any:
        model = self.runner.model
        backend.active().reseed(0)
        paths = {id(model): MODEL, **{id(layer): path for path, layer in self.runner.layers.items()}}
        counts: Counter[str] = Counter()

        def on_call(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
            path = paths.get(id(layer))
            if path is None:
                return call(*args, **kwargs)
            counts[path] += 1
            return intercept((path, counts[path] - 1), call, args, kwargs)

        if self._through_step:
            with self.runner.unchanged(), internals.intercepting_calls(on_call):
                return self._step(batch)
        variables = [(variable, variable.value) for variable in model.variables]
        with (
            self.runner.arithmetic(),
            backend.active().inside_functions(),
            keras.StatelessScope(variables, collect_losses=True),
            internals.intercepting_calls(on_call),
        ):
            outputs = model(batch[0], training=self.training)
            return intercept((LOSS, 0), self.loss_function(model), (outputs,), {})

    def _step(self, batch: Batch) -> Any:
        """Gives what the step differentiates, since its gradients are of that, or else what it logs."""
        if not self.runner.feed.trains:
            return _size_of(self.runner.eager_predict(batch))
        self.runner.set_loss_scale(1.0)
        with noting_objectives(self.runner.model) as objectives:
            logs = self.runner.dry_step(batch).logs
        return sum(objectives) if objectives else logged_loss(logs)

    def again(self, layer: keras.Layer, call: Call) -> None:
        """Repeats one of its calls, to no lasting effect."""
        args, kwargs = tree.pack_sequence_as((call.args, call.kwargs), protected(call.leaves))
        variables = [(variable, variable.value) for variable in layer.variables]
        with keras.StatelessScope(variables, collect_losses=True), internals.inside_call(call.context):
            layer(*args, **kwargs)

    def loss_function(self, model: keras.Model) -> Callable[[Any], Any]:
        if not self.runner.feed.trains:
            return _size_of
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(self.batch)
        return lambda outputs: internals.compute_loss(model, x, y, outputs, sample_weight, self.training)

    def _note(self, key: Key, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        path, context, parent = key[0], internals.call_context(), self._enclosing[-1]
        if key[1] == 0 and path not in (MODEL, LOSS):
            self.called.append(path)
        # A layer may change the lists it is given, and on PyTorch the tensors too.
        given = tree.map_structure(self._keep, (args, kwargs))
        # A tensor that no layer returned was made by the code of the enclosing one.
        made_here = _Origin("input", False) if self._reads_input_next() else parent
        origins = [self._origins.get(id(tensor), made_here) for tensor in floats_in(given)]
        layer = self.runner.layers.get(path, self.runner.model)
        learned = any(origin.learned for origin in origins)
        self._enclosing.append(_Origin(path, learned or any(v.trainable for v in internals.own_variables(layer))))
        self._children.append([])
        losses_before = internals.count_collected_losses()
        try:
            outputs = call(*args, **kwargs)
        finally:
            self._enclosing.pop()
            children = self._children.pop()
        origin = _Origin(path, learned or bool(layer.trainable_weights))
        self._enclosing[-1] = _Origin(parent.stage, parent.learned or origin.learned)
        # Inside a compiled loop there are no values to keep.
        kept = tree.map_structure(self._keep, outputs)
        concrete = all(map(backend.active().is_concrete, tensors_in((given, kept))))
        unchanged = len(tree.flatten(given)) == len(tree.flatten((args, kwargs)))
        self._children[-1].append(key if concrete and unchanged else None)
        if concrete:
            sources, flags = tuple(o.stage for o in origins), tuple(o.learned for o in origins)
            adds_loss = internals.count_collected_losses() > losses_before
            # A recurrent layer's own work is the loop, in which its cell's small errors add up.
            whole = None in children or path == LOSS or isinstance(layer, keras.layers.RNN)
            inner = () if whole else tuple(filter(None, children))
            self.calls[key] = Call(key, given[0], given[1], context, sources, flags, kept, adds_loss, inner)
            for tensor in tensors_in(kept):
                self._origins.setdefault(id(tensor), origin)
        return outputs

    def _reads_input_next(self) -> bool:
        """A Functional model converts integer data before its first layer, which hides where that came from."""
        return not self.calls and len(self._enclosing) == 2 and bool(internals.graph_of(self.runner.model))


def _at_sites(sites: Collection[_Site], tap: Callable[[_Site, Any], Any]) -> Intercept:
    """Makes a pass put `tap(site, tensor)` in the place of the tensor at each of the sites."""
    tapped = {site[:2] for site in sites}

    def replace_in(key: Key, is_input: bool, structure: Any) -> Any:
        if (key, is_input) not in tapped:
            return structure
        positions = itertools.count()

        def visit(leaf: Any) -> Any:
            site = _Site(key, is_input, next(positions)) if is_tensor(leaf) else None
            return keep_mask(leaf, tap(site, leaf)) if site and site in sites else leaf

        return tree.map_structure(visit, structure)

    def intercept(key: Key, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        args, kwargs = replace_in(key, True, (args, kwargs))
        return replace_in(key, False, call(*args, **kwargs))

    return intercept


def protected(structure: Any) -> Any:
    """Copies tensors for code that may change them in place."""
    return tree.map_structure(backend.active().protector(), structure)


def _size_of(outputs: Any) -> Any:
    """Gives what stands for the loss in a scan: the outputs' mean magnitude, to which every value but a mask matters.

    Its gradient has random signs, so that a softmax or a normalisation cannot cancel it.
    """
    total = ops.zeros(())
    for output in floats_in(outputs):
        values = ops.cast(output, "float32")
        values = ops.where(values < -format_of("float16").largest, 0.0, values)
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), tuple(values.shape))
        fixed = ops.stop_gradient(values)
        total += ops.sum(ops.abs(fixed) + ops.multiply(signs, values - fixed)) / max(math.prod(values.shape), 1)
    return total
