"""Counts how much of a forward pass's arithmetic runs in the policy's dtype."""

from collections import Counter
from functools import partial

from mpexp import backend
from mpexp.errors import tolerated
from mpexp.evidence import Work
from mpexp.replay.capture import LOSS, MODEL, Call, Capture


def count_work(capture: Capture, dtype: str) -> Work:
    """Also by layer, where most of it is left in another dtype."""
    runner = capture.runner
    inner = {key for call in capture.calls.values() for key in call.children}

    def count(call: Call) -> Counter[str]:
        layer = runner.layers.get(call.key[0], runner.model)
        with tolerated():  # A layer that does not run alone is counted with the block around it.
            return backend.active().multiply_adds(partial(capture.again, layer, call))
        return Counter()

    if (model := capture.calls.get((MODEL, 0))) is not None and (LOSS, 0) in capture.calls:
        outermost = [model]
    else:
        outermost = [call for key, call in capture.calls.items() if key not in inner]
    counts = sum(map(count, outermost), Counter())
    if 2 * counts[dtype] >= counts.total():
        return Work(counts.total(), counts[dtype], {})
    wide = {key: (found := count(call)).total() - found[dtype] for key, call in capture.calls.items() if key[0] != LOSS}
    left: Counter[str] = Counter()
    for key, amount in wide.items():
        left[key[0] or runner.model.name] += amount - sum(wide[child] for child in capture.calls[key].children)
    return Work(counts.total(), counts[dtype], dict((+left).most_common()))
