"""A model and its data are described by plain values, from which a new Keras model can be built at any time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import keras

BATCH_SIZE = 32


@dataclass(frozen=True)
class Part:
    """A layer, loss, metric or optimizer is kept as a class and its arguments, so that no two builds share one."""

    kind: type
    options: dict[str, Any]

    def make(self, **more: Any) -> Any:
        return self.kind(**self.options, **more)


def part(kind: type, **options: Any) -> Part:
    return Part(kind, options)


@dataclass(frozen=True)
class Stage:
    name: str
    layer: Part
    wiring: Literal["chain", "skip", "self"] = "chain"
    """A layer takes the last output alone, in a list with the input of its block, or as both query and value."""


@dataclass(frozen=True)
class Block:
    stages: tuple[Stage, ...]
    rank: int
    """The output has this many axes, counting the batch's."""


@dataclass(frozen=True)
class Head:
    stage: Stage
    loss: Part
    metrics: tuple[Part, ...]
    targets: Any = field(repr=False)


@dataclass(frozen=True)
class Recipe:
    family: str
    policy: str
    epochs: int
    width: int
    """Every block of the body returns this many channels."""
    entry: Block
    """These stages bring the inputs to a usual scale."""
    body: tuple[Block, ...]
    heads: tuple[Head, ...]
    optimizer: Part
    inputs: Any = field(repr=False)
    latent: Any = field(repr=False)
    """Both inputs and targets are noisy functions of these values, of shape (rows, 3)."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.entry, *self.body)

    @property
    def stages(self) -> list[Stage]:
        """Returns the stages before the heads, in order."""
        return [stage for block in self.blocks for stage in block.stages]


def one_or_all(values: Sequence[Any]) -> Any:
    """Returns a single value bare, as Keras takes it for a model with one output."""
    return values[0] if len(values) == 1 else list(values)


def make_layers(stages: Sequence[Stage]) -> list[keras.Layer]:
    return [stage.layer.make(name=stage.name) for stage in stages]


def make_heads(recipe: Recipe) -> list[keras.Layer]:
    return make_layers([head.stage for head in recipe.heads])


def make_input(recipe: Recipe) -> keras.KerasTensor:
    return keras.Input(recipe.inputs.shape[1:], dtype=recipe.inputs.dtype.name, name="rows")


def connect(recipe: Recipe, layers: Sequence[keras.Layer], x: Any) -> Any:
    """Passes a symbolic or real tensor through `layers`, which were made from the recipe's stages."""
    by_name = {layer.name: layer for layer in layers}
    for block in recipe.blocks:
        block_input = x
        for stage in block.stages:
            layer = by_name[stage.name]
            if stage.wiring == "skip":
                x = layer([x, block_input])
            elif stage.wiring == "self":
                x = layer(x, x)
            else:
                x = layer(x)
    return x


def compiled(model: keras.Model, recipe: Recipe) -> keras.Model:
    losses = [head.loss.make() for head in recipe.heads]
    metrics = [[metric.make() for metric in head.metrics] for head in recipe.heads]
    model.compile(recipe.optimizer.make(), one_or_all(losses), metrics=one_or_all(metrics))
    return model


def build_functional(recipe: Recipe, model_class: type = keras.Model) -> keras.Model:
    layers = make_layers(recipe.stages)
    heads = make_heads(recipe)
    inputs = make_input(recipe)
    features = connect(recipe, layers, inputs)
    outputs = one_or_all([head(features) for head in heads])
    return compiled(model_class(inputs, outputs, name="model"), recipe)
