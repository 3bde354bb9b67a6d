"""A recipe says how each operand of a dense layer's three products is rounded. Importing this loads no framework."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from mpexp.errors import MpexpError

ELEMENTS = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e3m2": "float6_e3m2fn",
    "e2m3": "float6_e2m3fn",
    "e2m1": "float4_e2m1fn",
}
SCALES = {
    "ceil": "a power of two that is rounded up",
    "floor": "a power of two that is rounded down",
    "e4m3": "an e4m3 number under one scale for the tensor",
    "float32": "a float32 number",
}
ROUNDINGS = ("nearest", "stochastic")
WHOLE_AXIS = "axis"
OPERANDS = ("inputs", "weights", "gradients")


@dataclass(frozen=True)
class Rounding:
    """How one operand is rounded."""

    elements: str
    block: int | str
    """How many values share a scale, along the axis that the product sums over. It may be `WHOLE_AXIS`."""
    scale: str
    rounding: str = "nearest"
    square: bool = False
    """Whether a block is as long along the other axis, so that it is the same block in a transposed product."""

    @property
    def dtype(self) -> str:
        return ELEMENTS[self.elements]

    def __str__(self) -> str:
        block = f"{self.block} x {self.block}" if self.square else self.block
        size = f"in blocks of {block}"
        if self.block == WHOLE_AXIS:
            size = "by the tensor" if self.square else "by the row"
        drawn = ", with stochastic rounding" if self.rounding == "stochastic" else ""
        return f"{self.elements} {size}, scaled by {SCALES[self.scale]}{drawn}"


ROUNDING_KEYS = tuple(field.name for field in fields(Rounding))
RECIPE_KEYS = (*ROUNDING_KEYS, *OPERANDS, "hadamard")


@dataclass(frozen=True)
class Recipe:
    inputs: Rounding
    weights: Rounding
    gradients: Rounding
    hadamard: int = 0
    """The size of the Hadamard transform that mixes the rows of the weight gradient's operands. 0 is none."""

    @staticmethod
    def from_dict(content: Mapping[str, Any]) -> "Recipe":
        """Reads the keys of a policy's file. An operand takes from the top level what its own section leaves out."""
        _require_keys("policy", content, RECIPE_KEYS)
        shared = {key: value for key, value in content.items() if key in ROUNDING_KEYS and value is not None}
        for key, value in shared.items():
            _require_value(f"policy.{key}", key, value)
        size = content.get("hadamard") or 0
        if not _is_whole(size) or size < 0 or size & (size - 1):
            raise MpexpError(f"policy.hadamard={size!r} is not valid. Give a power of two, or 0 for no transform.")
        inputs, weights, gradients = (_rounding(name, shared, content.get(name) or {}) for name in OPERANDS)
        return Recipe(inputs, weights, gradients, size)

    @property
    def bits(self) -> int:
        """The bits of one value of each operand, together."""
        return sum(int(one.dtype.removeprefix("float")[0]) for one in (self.inputs, self.weights, self.gradients))

    def to_dict(self) -> dict[str, Any]:
        """Gives the shortest form that `from_dict` reads."""
        shared = asdict(self.inputs)
        content = dict(shared)
        for name in OPERANDS:
            own = {key: value for key, value in asdict(getattr(self, name)).items() if value != shared[key]}
            if own:
                content[name] = own
        return content | {"hadamard": self.hadamard}

    def __str__(self) -> str:
        alike: dict[Rounding, list[str]] = {}
        for name in OPERANDS:
            alike.setdefault(getattr(self, name), []).append(name)
        sentences = [f"{_listed(names).capitalize()} are {rounding}." for rounding, names in alike.items()]
        if self.hadamard:
            sentences.append(f"The weight gradient's operands first pass a {self.hadamard}-point Hadamard transform.")
        return " ".join(sentences)


def is_of_the_recipe(setting: str) -> bool:
    """Tells whether a key of the command line, such as `policy.weights.block`, belongs to a recipe."""
    group, _, rest = setting.partition(".")
    return group == "policy" and rest.partition(".")[0] in RECIPE_KEYS


def _rounding(operand: str, shared: dict[str, Any], section: Any) -> Rounding:
    _require_keys(f"policy.{operand}", section, ROUNDING_KEYS)
    own = {key: value for key, value in section.items() if value is not None}
    for key, value in own.items():
        _require_value(f"policy.{operand}.{key}", key, value)
    values = shared | own
    for key in ("elements", "block", "scale"):
        if key not in values:
            raise MpexpError(f"The recipe gives its {operand} no {key}. Set policy.{key} or policy.{operand}.{key}.")
    return Rounding(**values)


def _require_keys(name: str, section: Any, known: tuple[str, ...]) -> None:
    if not isinstance(section, Mapping):
        raise MpexpError(f"{name}={section!r} is not valid. Give a section with some of: {', '.join(known)}.")
    for key in section:
        if key not in known:
            raise MpexpError(f"{name}.{key} is not a key of a recipe. Choose from: {', '.join(known)}.")


def _require_value(name: str, key: str, value: Any) -> None:
    if key == "block":
        is_valid = value == WHOLE_AXIS or (_is_whole(value) and value >= 1)
        rule = f"Give a whole number, at least 1, or {WHOLE_AXIS} for the whole axis."
    elif key == "square":
        is_valid, rule = isinstance(value, bool), "Give true or false."
    else:
        choices = {"elements": tuple(ELEMENTS), "scale": tuple(SCALES), "rounding": ROUNDINGS}[key]
        is_valid, rule = value in choices, f"Choose from: {', '.join(choices)}."
    if not is_valid:
        raise MpexpError(f"{name}={value!r} is not valid. {rule}")


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
