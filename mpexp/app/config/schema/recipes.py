"""The further keys of a policy that is emulated. `mpexp.formats.recipes` checks their values."""

# A declaration returns a `dataclasses.field`, so no default is shared.
# ruff: noqa: RUF009

from dataclasses import asdict, dataclass
from typing import Any

from mpexp.app.config.schema.declaration import key
from mpexp.app.config.schema.ranges import Choice
from mpexp.app.config.schema.sections import PolicyConfig
from mpexp.formats.recipes import ELEMENTS, RECIPE_KEYS, ROUNDINGS, SCALES, Recipe
from mpexp.settings import Policy


@dataclass
class OperandConfig:
    """A key that is null takes the recipe's own value."""

    elements: str | None = None
    block: Any = None
    scale: str | None = None
    rounding: str | None = None
    square: bool | None = None


@dataclass
class RecipeConfig(PolicyConfig):
    elements: str | None = key(None, "Gives a recipe's values their format.", Choice(tuple(ELEMENTS)))
    block: Any = key(None, "Sets how many values share a scale, along the summed axis. axis is all of them.")
    scale: str | None = key(
        None, "Chooses the scale: a power of two that is rounded up or down, or a format.", Choice(tuple(SCALES))
    )
    rounding: str | None = key("nearest", "Chooses how a value is rounded.", Choice(ROUNDINGS))
    square: bool | None = key(False, "Makes a block as long along the other axis.")
    inputs: OperandConfig = key(OperandConfig, "Sets any of those five keys for a layer's inputs alone.")
    weights: OperandConfig = key(OperandConfig, "Sets them for its kernel.")
    gradients: OperandConfig = key(OperandConfig, "Sets them for the gradient at its output.")
    hadamard: int = key(0, "Mixes this many rows of the weight gradient's operands before they are rounded.")

    def policy(self) -> Policy:
        recipe = Recipe.from_dict({name: value for name, value in asdict(self).items() if name in RECIPE_KEYS})
        return Policy(self.name, self.loss_scale, self.keep_float32, self.keep_bfloat16, recipe)
