"""Traces PyTorch's primitives."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from mpexp.backend.torch_taps import Primitives, array_of, name_of
from mpexp.backend.tracing import LABELS, Recorder, Seen
from mpexp.engine.causes.trace import DRAW, Arrays, Site, Trace
from mpexp.formats.floats import is_narrow
from mpexp.parts.sources import stack_lines


def trace(function: Callable[[], list[Any]], named: Sequence[tuple[Any, str]]) -> Trace:
    recorder = Recorder({_key(tensor): name for tensor, name in named})
    forward: dict[int, Site] = {}

    def site_here() -> Site:
        site, node = recorder.site(stack_lines(), LABELS), torch._C._current_autograd_node()
        if node:
            site = replace(forward.get(node._sequence_nr(), site), backward=True, caller=site.caller)
        # Autograd numbers an operation's node just before it gets here.
        forward.setdefault(torch.autograd._get_sequence_nr() - 1, site)
        return site

    def note(primitive: Any, args: tuple, kwargs: dict) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if recorder.is_full or not all(map(_has_values, _tensors(leaves))):
            return primitive(*args, **kwargs)
        inputs = list(map(_seen, _tensors(leaves)))
        returned = primitive(*args, **kwargs)
        results, name = _results(returned, args), name_of(primitive, args).removeprefix("foreach")
        if not all(map(_has_values, results)) or "empty" in name:
            return returned
        if DRAW in LABELS or torch.Tag.nondeterministic_seeded in primitive.tags:
            recorder.add_draw(list(map(_seen, results)))
        else:
            wide = partial(_run_wide, primitive, leaves, structure)
            recorder.add(name, inputs, list(map(_seen, results)), wide, site_here())
        return returned

    with Primitives(note):
        results = function()
    return recorder.finish(list(map(_seen, results)))


def _tensors(leaves: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _results(returned: Any, args: tuple) -> list[torch.Tensor]:
    """A primitive that returns nothing has changed its first argument."""
    return _tensors(pytree.tree_leaves(args[:1] if returned is None else returned))


def _has_values(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and tensor.layout == torch.strided


def _key(tensor: torch.Tensor) -> Hashable:
    """Autograd hands out several objects for the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _seen(tensor: torch.Tensor) -> Seen:
    return Seen(_key(tensor), array_of(tensor), tensor)


def _run_wide(primitive: Any, leaves: list[Any], structure: Any, arrays: Arrays) -> Arrays:
    given = iter(arrays)

    def wide(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.tensor(next(given), device=leaf.device).contiguous()
        return torch.float32 if isinstance(leaf, torch.dtype) and is_narrow(leaf) else leaf

    args, kwargs = pytree.tree_unflatten(list(map(wide, leaves)), structure)
    with torch.no_grad():
        return list(map(array_of, _results(primitive(*args, **kwargs), args)))
