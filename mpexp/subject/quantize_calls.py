"""Writes the call of Keras's `quantize` that leaves out just the layers that a repair does."""

from collections.abc import Iterator

import keras

from mpexp.evidence import Evidence
from mpexp.subject.runner import Runner

KINDS = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding)
HEADING = "# Quantize the trained model with this, in the place of any other call of quantize:"


def calls_of_quantize(reference: Runner, pinned: Evidence) -> Iterator[list[str]]:
    """Gives the lines of each way, the plainest first. A filter sees only a layer's own name and its Keras path."""
    quantized = set(pinned.quantized_layers)
    layers, pins = reference.layers, pinned.policy.keep_float32
    left_out = [
        layer
        for where, layer in layers.items()
        if where not in quantized and (where in pins or isinstance(layer, KINDS))
    ]
    others = [layer for where, layer in layers.items() if where in quantized]
    mode = pinned.policy.name
    names = [layer.name for layer in left_out]
    if not any(layer.name in names for layer in others):
        yield _lines(mode, names, "layer.name not in left_out")
    endings = [_telling_end(f"/{layer.path}", [f"/{other.path}" for other in others]) for layer in left_out]
    yield _lines(mode, endings, 'not f"/{layer.path}".endswith(left_out)')


def _telling_end(path: str, others: list[str]) -> str:
    """The start of a Keras path depends on how the model came to be built, so the shortest end is the safest."""
    ends = [path[start:] for start in reversed(range(len(path))) if path[start] == "/"]
    return next((end for end in ends if not any(other.endswith(end) for other in others)), path)


def _lines(mode: str, left_out: list[str], condition: str) -> list[str]:
    listed = [f"    {name!r}," for name in dict.fromkeys(left_out)]
    return [HEADING, "left_out = (", *listed, ")", f'model.quantize("{mode}", filters=lambda layer: {condition})']
