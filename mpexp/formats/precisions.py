"""The precisions that a policy can name, as data. Importing this loads no framework."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quantization:
    """A way to round the operands of a layer's product, each tensor by one scale."""

    name: str
    operands: str
    """The format of the input and of the kernel."""
    gradients: str
    reaches: str
    """The layers that can take it, in words."""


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


FLOAT8 = Quantization("float8", "float8_e4m3fn", "float8_e5m2", reaches="a plain Dense or EinsumDense")
WIDE = ("mixed_bfloat16", "float32")
"""These have the range of float32."""

PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("float32", "float32", compute="float32", weights="float32"),
        Precision("mixed_float16", "mixed_float16", compute="float16", weights="float32", wider=WIDE),
        Precision("mixed_bfloat16", "mixed_bfloat16", compute="bfloat16", weights="float32", wider=("float32",)),
        Precision("float16", "float16", compute="float16", weights="float16", wider=("mixed_float16", *WIDE)),
        Precision("bfloat16", "bfloat16", compute="bfloat16", weights="bfloat16", wider=WIDE),
        Precision(
            FLOAT8.name, "mixed_bfloat16", compute="bfloat16", weights="float32", wider=WIDE, quantization=FLOAT8
        ),
    )
}
QUANTIZATIONS = {one.quantization.name: one.quantization for one in PRECISIONS.values() if one.quantization}
