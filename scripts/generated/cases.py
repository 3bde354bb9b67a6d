"""A seed gives one healthy case, and the same model with one hazard planted in it."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from .draws import pick
from .hazards import hazards_for, marked_line
from .models import healthy_recipe
from .recipes import BATCH_SIZE, Recipe, build_functional, one_or_all


@dataclass(frozen=True)
class Hazard:
    name: str
    where: str
    """This is the layer's path without the model's name, or `input` or `loss`."""
    also_accept: tuple[str, ...]
    """Blaming one of these is as fair, such as the layer that casts a hazardous input."""
    source: str
    """The line at fault is at this `file:line`."""
    code: str

    def is_at(self, where: str | None) -> bool:
        return where in (self.where, *self.also_accept)


@dataclass(frozen=True)
class Case:
    seed: int
    recipe: Recipe
    hazard: Hazard | None
    assemble: Callable[[Recipe], keras.Model] = build_functional
    batch_size: int = BATCH_SIZE

    def build(self) -> keras.Model:
        """Returns a new, compiled model under the global policy."""
        return self.assemble(self.recipe)

    @property
    def data(self) -> tuple[Any, Any]:
        return self.recipe.inputs, one_or_all([head.targets for head in self.recipe.heads])

    @property
    def policy(self) -> str:
        return self.recipe.policy

    @property
    def epochs(self) -> int:
        return self.recipe.epochs

    @property
    def fingerprint(self) -> str:
        """Returns a checksum of the layers, losses and optimizer with their arguments, but not of their code."""
        return f"{zlib.crc32(repr(self.recipe).encode()):08x}"


def generate(seed: int, hazard: bool) -> Case:
    """Draws a case without touching any global random state. The two cases of a seed are twins."""
    random = np.random.default_rng(seed)
    recipe = healthy_recipe(random)
    if not hazard:
        return Case(seed, recipe, None)
    plant = pick(random, hazards_for(recipe))
    planting = plant(random, recipe)
    source, code = marked_line(planting.holder)
    return Case(seed, planting.recipe, Hazard(plant.__name__, planting.places[0], planting.places[1:], source, code))
