"""The precisions that a policy can name, as data. Importing this loads no framework."""

from dataclasses import dataclass

from mpexp.formats.floats import format_of
from mpexp.formats.recipes import Recipe

DENSE_LAYERS = "a plain Dense or EinsumDense"


@dataclass(frozen=True)
class Quantization:
    """A way to scale and round the operands of a layer's product."""

    name: str
    operands: str
    """The format of the kernel."""
    gradients: str | None
    """It is None for a mode that cannot be trained."""
    reaches: str = DENSE_LAYERS
    """The layers that can take it, in words."""
    recipe: Recipe | None = None
    """What mpexp emulates. Without one, the name is a mode of Keras's `quantize`."""

    @property
    def is_for_serving(self) -> bool:
        return self.gradients is None

    @property
    def learns_scales(self) -> bool:
        """Whether its scales are weights that follow earlier steps. The others come from the values at hand."""
        return self.recipe is None and not self.is_for_serving

    @property
    def roundoff(self) -> float:
        """The largest error of one rounding: relative to the value, or for an integer to the largest in its block."""
        if self.is_for_serving:
            return 2.0 ** -int(self.operands.removeprefix("int"))
        if self.recipe:
            return max(format_of(one.dtype).roundoff for one in (self.recipe.inputs, self.recipe.weights))
        return format_of(self.operands).roundoff


@dataclass(frozen=True)
class Precision:
    name: str
    keras_name: str
    """Keras's global policy."""
    compute: str
    """The format of what passes between layers."""
    weights: str
    wider: tuple[str, ...] = ()
    """The precisions that have its range or more in every value, and weights that are at least as exact."""
    quantization: Quantization | None = None

    @property
    def lowest(self) -> str:
        """Gives the name of the narrowest arithmetic."""
        return self.quantization.name if self.quantization else self.compute

    @property
    def is_for_serving(self) -> bool:
        return self.quantization is not None and self.quantization.is_for_serving

    @property
    def is_coarse(self) -> bool:
        """Whether it is judged by its outcome, and not by each layer's error."""
        return self.quantization is not None and not self.quantization.learns_scales


FLOAT8 = Quantization("float8", "float8_e4m3fn", "float8_e5m2")
WIDE = ("mixed_bfloat16", "float32")
"""These have the range of float32."""
INTEGER_MODES = ("int8", "int4")


def _over_bfloat16(quantization: Quantization) -> Precision:
    return Precision(quantization.name, "mixed_bfloat16", "bfloat16", "float32", WIDE, quantization)


def _of_integers(mode: str) -> Precision:
    quantization = Quantization(mode, mode, None, reaches="a plain Dense, EinsumDense or Embedding")
    return Precision(mode, "float32", "float32", "float32", ("float32",), quantization)


def emulated(name: str, recipe: Recipe) -> Precision:
    return _over_bfloat16(Quantization(name, recipe.weights.dtype, recipe.gradients.dtype, recipe=recipe))


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("float32", "float32", compute="float32", weights="float32"),
        Precision("mixed_float16", "mixed_float16", compute="float16", weights="float32", wider=WIDE),
        Precision("mixed_bfloat16", "mixed_bfloat16", compute="bfloat16", weights="float32", wider=("float32",)),
        Precision("float16", "float16", compute="float16", weights="float16", wider=("mixed_float16", *WIDE)),
        Precision("bfloat16", "bfloat16", compute="bfloat16", weights="bfloat16", wider=WIDE),
        _over_bfloat16(FLOAT8),
        *map(_of_integers, INTEGER_MODES),
    )
}
"""Those that Keras itself runs. Every other policy is a recipe."""
KERAS_POLICIES = tuple(name for name, one in PRECISIONS.items() if name == one.keras_name)
