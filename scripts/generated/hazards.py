"""Each function here plants one hazard in a healthy recipe, at a drawn place and strength."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from keras import layers, optimizers
from numpy.random import Generator

from . import fragile
from .bodies import VOCABULARY
from .draws import between, pick
from .models import noisy_score, normalization
from .recipes import Block, Head, Part, Recipe, Stage, part

STANDARDIZE = part(layers.LayerNormalization, center=False, scale=False, epsilon=1e-5)
"""A hazard that needs values of a known size comes after this layer."""


@dataclass(frozen=True)
class Planting:
    recipe: Recipe
    holder: Any
    """This class or function holds the line at fault."""
    places: tuple[str, ...]
    """The first is where the hazard lies. Blaming another is as fair."""


def marked_line(holder: Any) -> tuple[str, str]:
    """Returns `file:line` and the code of the line that follows the holder's "Hazard" comment."""
    lines, first = inspect.getsourcelines(holder)
    comment = next(index for index, line in enumerate(lines) if line.strip().startswith("# Hazard"))
    return f"{inspect.getsourcefile(holder)}:{first + comment + 1}", lines[comment + 1].strip()


def spacing_one(recipe: Recipe) -> int:
    """Returns the magnitude from which the policy's numbers lie one apart."""
    return 1024 if recipe.policy == "mixed_float16" else 128


def rescaling(scale: float = 1.0, offset: float = 0.0) -> Part:
    return part(layers.Rescaling, scale=scale, offset=offset)


def insert(random: Generator, recipe: Recipe, *parts: Part, ranks: tuple[int, ...] = (2, 3, 4)) -> Planting:
    """Puts the layers after a drawn block whose output has one of these ranks. The last layer is the fragile one."""
    index = pick(random, [index for index, block in enumerate(recipe.body) if block.rank in ranks])
    stages = [Stage(f"prepare{number}", layer) for number, layer in enumerate(parts[:-1])]
    block = Block((*stages, Stage("custom", parts[-1])), recipe.body[index].rank)
    body = (*recipe.body[: index + 1], block, *recipe.body[index + 1 :])
    return Planting(replace(recipe, body=body), parts[-1].kind, ("custom",))


def square_overflow(random: Generator, recipe: Recipe) -> Planting:
    gain = rescaling(between(random, 200, 4000))
    return insert(random, recipe, STANDARDIZE, gain, part(fragile.RootMeanSquareNorm, constant=1e-6))


def sum_overflow(random: Generator, recipe: Recipe) -> Planting:
    gain = rescaling(between(random, 1.2e5, 2e5) / recipe.width)
    return insert(random, recipe, STANDARDIZE, gain, part(fragile.MagnitudeNorm))


def exponential_overflow(random: Generator, recipe: Recipe) -> Planting:
    return insert(random, recipe, STANDARDIZE, part(fragile.SharpSoftplus, constant=between(random, 5, 14)))


def softmax_overflow(random: Generator, recipe: Recipe) -> Planting:
    return insert(random, recipe, STANDARDIZE, part(fragile.SoftmaxGate, constant=between(random, 5, 8)))


def norm_epsilon(random: Generator, recipe: Recipe) -> Planting:
    norm = part(fragile.RootMeanSquareNorm, constant=pick(random, (1e-10, 1e-12)))
    return insert(random, recipe, rescaling(between(random, 3e-5, 2e-4)), norm)


def log_epsilon(random: Generator, recipe: Recipe) -> Planting:
    return insert(random, recipe, part(fragile.LogEnergy, constant=between(random, 1e-9, 2e-8)))


def variance_cancellation(random: Generator, recipe: Recipe) -> Planting:
    offset = rescaling(offset=between(random, 1.5, 4) * spacing_one(recipe) ** 0.5)
    return insert(random, recipe, STANDARDIZE, offset, part(fragile.OnePassNorm, constant=1e-5))


def one_plus_small(random: Generator, recipe: Recipe) -> Planting:
    rate = between(random, 0.02, 0.1) / spacing_one(recipe)
    return insert(random, recipe, rescaling(rate), part(fragile.CompoundReturn, constant=rate))


def half_positions(random: Generator, recipe: Recipe) -> Planting:
    start = between(random, 2, 30) * spacing_one(recipe)
    return insert(random, recipe, part(fragile.RatePerTick, constant=start), ranks=(3,))


def running_sum(random: Generator, recipe: Recipe) -> Planting:
    total = between(random, 12, 50) * spacing_one(recipe)
    return insert(random, recipe, part(fragile.WindowMean, constant=total), ranks=(3,))


def statistic_stalls(random: Generator, recipe: Recipe) -> Planting:
    level = round(between(random, 0.55, 0.9) * spacing_one(recipe))
    offset = rescaling(offset=level + between(random, 2, 3))
    return insert(random, recipe, STANDARDIZE, offset, part(fragile.RunningCentre, constant=level))


def statistic_overflows(random: Generator, recipe: Recipe) -> Planting:
    return insert(random, recipe, STANDARDIZE, rescaling(between(random, 9, 25)), part(fragile.RunningScale))


def mask_constant(random: Generator, recipe: Recipe) -> Planting:
    return insert(random, recipe, part(fragile.CausalMixer, constant=pick(random, (1e5, 1e9, 1e30))), ranks=(3,))


def float32_constant(random: Generator, recipe: Recipe) -> Planting:
    return insert(random, recipe, part(fragile.ChannelCode, constant=between(random, 0.05, 0.5)))


def standardized_inputs(recipe: Recipe) -> np.ndarray:
    values = recipe.inputs.astype("float64")
    axes = tuple(range(values.ndim - 1))
    return (values - values.mean(axes)) / values.std(axes)


def with_raw_inputs(recipe: Recipe, inputs: np.ndarray, holder: Callable) -> Planting:
    """The inputs are normalized, but by a layer that first casts them to half precision."""
    entry = Block((normalization(inputs),), inputs.ndim)
    return Planting(replace(recipe, inputs=inputs.astype("float32"), entry=entry), holder, ("input", "normalize"))


def large_column(random: Generator, recipe: Recipe) -> Planting:
    inputs = standardized_inputs(recipe)
    # Hazard: some values of this column are over 65,504.
    inputs[..., random.integers(inputs.shape[-1])] *= between(random, 4e4, 1e7)
    return with_raw_inputs(recipe, inputs, large_column)


def offset_columns(random: Generator, recipe: Recipe) -> Planting:
    inputs = standardized_inputs(recipe)
    # Hazard: at this offset, half precision's spacing is wider than the variation of the columns.
    inputs += random.uniform(8, 40, inputs.shape[-1]) * spacing_one(recipe)
    return with_raw_inputs(recipe, inputs, offset_columns)


def half_identifiers(random: Generator, recipe: Recipe) -> Planting:
    first = pick(random, (8, 16, 32)) * spacing_one(recipe)
    entry = Block((Stage("custom", part(fragile.RebaseTokens, constant=first)),), 2)
    # The table has spare rows, since an identifier that is rounded up must still find one.
    table = recipe.body[0].stages[0]
    larger = Part(table.layer.kind, {**table.layer.options, "input_dim": 2 * VOCABULARY})
    body = (Block((replace(table, layer=larger),), 3), *recipe.body[1:])
    planted = replace(recipe, inputs=(recipe.inputs + first).astype("float32"), entry=entry, body=body)
    return Planting(planted, fragile.RebaseTokens, ("input", "custom"))


def log_of_probability(random: Generator, recipe: Recipe) -> Planting:
    scale = between(random, 30, 80)
    initializer = {"class_name": "VarianceScaling", "config": {"scale": scale}}
    stage = Stage("head", part(layers.Dense, units=1, activation="sigmoid", kernel_initializer=initializer))
    loss = part(fragile.LogLikelihood, epsilon=between(random, 1e-10, 1e-8))
    head = Head(stage, loss, (), (noisy_score(random, recipe.latent) > 0).astype("float32"))
    body = (*recipe.body, Block((Stage("prepare0", STANDARDIZE),), 2))
    return Planting(replace(recipe, body=body, heads=(head,)), fragile.LogLikelihood, ("loss", "head"))


def faint_gradient(random: Generator, recipe: Recipe) -> Planting:
    loss = part(fragile.FaintSquaredError, unit=between(random, 3e-7, 2e-6))
    targets = noisy_score(random, recipe.latent).astype("float32")
    head = Head(Stage("head", part(layers.Dense, units=1)), loss, (), targets)
    # Adam ignores the gradient's scale, as long as its epsilon is smaller still and no penalty drowns the signal.
    optimizer = part(optimizers.Adam, learning_rate=0.01, epsilon=1e-20)
    body = tuple(replace(block, stages=tuple(map(without_penalty, block.stages))) for block in recipe.body)
    planted = replace(recipe, body=body, heads=(head,), optimizer=optimizer)
    return Planting(planted, fragile.FaintSquaredError, ("loss", "head"))


def without_penalty(stage: Stage) -> Stage:
    options = {name: value for name, value in stage.layer.options.items() if name != "kernel_regularizer"}
    return replace(stage, layer=Part(stage.layer.kind, options))


Plant = Callable[[Generator, Recipe], Planting]

ANYWHERE = (variance_cancellation, one_plus_small, statistic_stalls, float32_constant)
IN_FLOAT16 = (
    square_overflow,
    sum_overflow,
    exponential_overflow,
    softmax_overflow,
    norm_epsilon,
    log_epsilon,
    statistic_overflows,
    log_of_probability,
    faint_gradient,
)


def hazards_for(recipe: Recipe) -> list[Plant]:
    """Returns the hazards that fit the recipe. Those of range need float16, since bfloat16 has float32's range."""
    float16 = recipe.policy == "mixed_float16"
    has_tokens = recipe.family == "embedding"
    has_sequence = any(block.rank == 3 for block in recipe.body)
    plants: list[Plant] = [*ANYWHERE, half_identifiers if has_tokens else offset_columns]
    if has_sequence:
        plants += [half_positions, running_sum]
    if float16:
        plants += IN_FLOAT16
    if float16 and has_sequence:
        plants.append(mask_constant)
    if float16 and not has_tokens:
        plants.append(large_column)
    return plants
