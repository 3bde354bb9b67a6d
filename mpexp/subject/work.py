"""Counts what decides a policy's speed in a forward pass: its arithmetic by dtype, awkward sizes, and casts."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache, partial

import keras

from mpexp import backend
from mpexp.errors import raise_if_out_of_memory
from mpexp.evidence import Misfit, Work
from mpexp.formats.floats import HALF
from mpexp.keras_support import internals
from mpexp.keras_support.quantization import is_quantized
from mpexp.keras_support.tensors import dtype_of, floats_in
from mpexp.pins import covered_by
from mpexp.settings import Policy
from mpexp.subject.capture import LOSS, MODEL, Capture, Key

HEAVY = 0.05
"""A layer is heavy once it has this share of the multiply-adds."""
ALIGNMENT = 16
"""Tensor cores load a matrix at full speed only if its rows are a multiple of this many bytes."""


def count_work(capture: Capture, policy: Policy) -> Work:
    """Also counts by layer, where most of the work is left in another dtype."""
    runner, dtype = capture.runner, policy.compute_dtype
    inner = {key for call in capture.calls.values() for key in call.children}
    layers = {key: runner.layers.get(key[0], runner.model) for key in capture.calls if key[0] != LOSS}

    @cache
    def count(key: Key) -> Counter[str]:
        try:
            with internals.without_cudnn():  # Its one operation would hide the products that it does.
                return backend.active().multiply_adds(partial(capture.again, layers[key], capture.calls[key]))
        except Exception as error:
            raise_if_out_of_memory(error)
            return Counter()  # A layer that does not run alone is counted with the block around it.

    def low(key: Key) -> int:
        if not policy.precision.quantization:
            return count(key)[dtype]
        return count(key).total() if is_quantized(layers[key]) else sum(map(low, capture.calls[key].children))

    whole = (MODEL, 0) in capture.calls and (LOSS, 0) in capture.calls
    outermost = [(MODEL, 0)] if whole else [key for key in layers if key not in inner]
    total, reached = sum(count(key).total() for key in outermost), sum(map(low, outermost))
    left: Counter[str] = Counter()
    for key in layers if 2 * reached < total else ():
        own, *children = (count(one).total() - low(one) for one in (key, *capture.calls[key].children))
        left[key[0] or runner.model.name] += own - sum(children)
    awkward: Counter[tuple[str, tuple[int, ...], int]] = Counter()
    given = _given_sizes(capture)
    for key, layer in layers.items():
        if layer.compute_dtype not in HALF:
            continue  # An int4 kernel is packed, and has no sizes to read.
        multiple = ALIGNMENT if is_quantized(layer) else ALIGNMENT // 2
        chosen = [size for size, fixed in zip(_sizes(layer), given, strict=False) if size not in fixed]
        if any(size % multiple for size in chosen):
            awkward[key[0], _sizes(layer), multiple] += count(key).total()
    misfits = [Misfit(*one, amount / total) for one, amount in awkward.most_common() if amount >= HEAVY * total > 0]
    is_unreached = bool(total) and not reached and not _reaches_without_products(capture, layers, count)
    quantized: Counter[str] = Counter()
    for key in (key for key, layer in layers.items() if is_quantized(layer)):
        quantized[key[0]] += count(key).total()
    casts = _casts(capture, policy)
    return Work(total, reached, dict((+left).most_common()), tuple(misfits), *casts, is_unreached, dict(quantized))


def _reaches_without_products(
    capture: Capture, layers: dict[Key, keras.Layer], count: Callable[[Key], Counter[str]]
) -> bool:
    """An embedding applies its weights without a product. And a model may have none but in its float32 heads."""
    leaves = {key: layer for key, layer in layers.items() if not internals.sublayers(layer)}
    low = [key for key, layer in leaves.items() if layer.compute_dtype in HALF or is_quantized(layer)]
    if any(leaves[key].weights and not count(key).total() for key in low):
        return True
    producers = set(map(capture.producer, capture.outputs))
    multiplying = [key for key in leaves if count(key).total()]
    last = [key for key in multiplying if key[0] in producers or key == multiplying[-1]]
    heads = [key for key in last if leaves[key].compute_dtype not in HALF]
    return (MODEL, 0) in layers and sum(count(key).total() for key in heads) == count((MODEL, 0)).total()


def _given_sizes(capture: Capture) -> tuple[set[int], set[int]]:
    """Gives the channel counts of the model's inputs and of its outputs. The data decides those, and not the user."""
    call = capture.calls.get((MODEL, 0))
    ends = floats_in((call.args, call.kwargs)) if call else [], floats_in(capture.outputs)
    shapes = [[tuple(tensor.shape[1:]) for tensor in tensors] for tensors in ends]
    taken, made = ({size for shape in end for size in (*shape[-1:], math.prod(shape))} for end in shapes)
    return taken, made


def _sizes(layer: keras.Layer) -> tuple[int, ...]:
    """Gives the channels that its kernel takes and gives, or nothing for a layer that tensor cores do not run."""
    owner = layer.cell if isinstance(layer, keras.layers.RNN) else layer
    shapes = [tuple(one.shape) for one in internals.own_variables(owner) if "kernel" in one.name and one.ndim > 1]
    if not shapes or "Depthwise" in type(layer).__name__:
        return ()
    if not isinstance(layer, keras.layers.EinsumDense):
        return shapes[-1][-2:] if "Separable" in type(layer).__name__ else shapes[0][-2:]
    operands, kept = layer.equation.split("->")
    axes = list(zip(operands.split(",")[1], shapes[0], strict=True))
    return tuple(math.prod(size for label, size in axes if (label in kept) == is_kept) for is_kept in (False, True))


def _casts(capture: Capture, policy: Policy) -> tuple[int, int]:
    """Counts the tensors that are cast on their way into or out of a pinned layer, and their values in all."""
    layers = capture.runner.layers
    pinned = covered_by(policy.keep_float32, {path: type(layer).__name__ for path, layer in layers.items()})
    sizes = [
        math.prod(tensor.shape)
        for (path, _), call in capture.calls.items()
        if path in layers and (internals.casts_inputs(layers[path]) or not internals.sublayers(layers[path]))
        for tensor, source in zip(floats_in((call.args, call.kwargs)), call.sources, strict=True)
        if dtype_of(tensor) != layers[path].compute_dtype and (path in pinned) != (source in pinned)
    ]
    return len(sizes), sum(sizes)
