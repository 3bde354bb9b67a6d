"""Each function here rewrites a generated case as the same model in another form.

A variant is again a case, whose `hazard.is_at` recognises the planted culprit under its new path. Under one seed it
starts from the same weights. Variants are made from the generated case, not from one another.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from .cases import Case, Hazard
from .recipes import (
    Block,
    Part,
    Recipe,
    Stage,
    build_functional,
    compiled,
    connect,
    make_heads,
    make_input,
    make_layers,
    one_or_all,
)
from .steps import STEPS


class Trunk(keras.Layer):
    def __init__(self, recipe: Recipe) -> None:
        # A cast here would round the inputs before a float32 layer sees them, which the flat model does not do.
        super().__init__(name="trunk", autocast=False)
        self.stages = make_layers(recipe.stages)
        self.connect = partial(connect, recipe)
        self.make_input = partial(make_input, recipe)

    def build(self, shape: tuple) -> None:
        # Left to be built inside a traced call, `Normalization` would keep a tracer for its mean.
        self.connect(self.stages, self.make_input())

    def call(self, x: Any) -> Any:
        return self.connect(self.stages, x)


class Subclassed(keras.Model):
    def __init__(self, recipe: Recipe) -> None:
        # A cast here would round the inputs before a float32 layer sees them, which a Functional model does not do.
        super().__init__(name="model", autocast=False)
        self.stages = make_layers(recipe.stages)
        self.heads = make_heads(recipe)
        self.connect = partial(connect, recipe)
        self.make_input = partial(make_input, recipe)

    def build(self, shape: tuple) -> None:
        # Left to be built inside a traced call, `Normalization` would keep a tracer for its mean.
        self.call(self.make_input())

    def call(self, x: Any, training: bool = False) -> Any:
        """`fit` passes `training` only to a model that takes it. Keras then hands it on to the layers."""
        features = self.connect(self.stages, x)
        return one_or_all([head(features) for head in self.heads])


def build_nested(recipe: Recipe) -> keras.Model:
    trunk = Trunk(recipe)
    heads = make_heads(recipe)
    inputs = make_input(recipe)
    features = trunk(inputs)
    outputs = one_or_all([head(features) for head in heads])
    return compiled(keras.Model(inputs, outputs, name="model"), recipe)


def build_subclassed(recipe: Recipe) -> keras.Model:
    model = Subclassed(recipe)
    model.build((None, *recipe.inputs.shape[1:]))
    return compiled(model, recipe)


def moved(hazard: Hazard | None, paths: dict[str, str]) -> Hazard | None:
    if hazard is None:
        return None
    also_accept = tuple(paths.get(where, where) for where in hazard.also_accept)
    return replace(hazard, where=paths.get(hazard.where, hazard.where), also_accept=also_accept)


def renamed(case: Case) -> Case:
    """The new names say nothing of the layers, and sort against their order."""
    recipe = case.recipe
    stages = [*recipe.stages, *(head.stage for head in recipe.heads)]
    names = {stage.name: f"part{len(stages) - index:02d}" for index, stage in enumerate(stages)}

    def rename(stage: Stage) -> Stage:
        return replace(stage, name=names[stage.name])

    entry, *body = (Block(tuple(map(rename, block.stages)), block.rank) for block in recipe.blocks)
    heads = tuple(replace(head, stage=rename(head.stage)) for head in recipe.heads)
    recipe = replace(recipe, entry=entry, body=tuple(body), heads=heads)
    return replace(case, recipe=recipe, hazard=moved(case.hazard, names))


def nested(case: Case) -> Case:
    paths = {stage.name: f"trunk/{stage.name}" for stage in case.recipe.stages}
    return replace(case, assemble=build_nested, hazard=moved(case.hazard, paths))


def subclassed(case: Case) -> Case:
    return replace(case, assemble=build_subclassed)


def with_own_step(case: Case) -> Case:
    return replace(case, assemble=partial(build_functional, model_class=STEPS[keras.backend.backend()]))


def with_ema(case: Case) -> Case:
    """`fit` ends by replacing the weights with their averages, so this variant alone trains to another model."""
    optimizer = case.recipe.optimizer
    # At the default momentum of 0.99, the average of so short a run would stay near the first weights.
    averaging = Part(optimizer.kind, {**optimizer.options, "use_ema": True, "ema_momentum": 0.8})
    return replace(case, recipe=replace(case.recipe, optimizer=averaging))


VARIANTS: dict[str, Callable[[Case], Case]] = {
    variant.__name__: variant for variant in (renamed, nested, subclassed, with_own_step, with_ema)
}
