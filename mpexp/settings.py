"""What an audit is asked to do. Importing this loads no framework, so mistakes are answered at once."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from numbers import Integral, Real
from typing import Any, TypeAlias

from mpexp.errors import MpexpError
from mpexp.formats.floats import FLOATS
from mpexp.formats.precisions import PRECISIONS, Precision, emulated
from mpexp.formats.recipes import Recipe
from mpexp.parts import recipe_files

PolicySource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
"""A policy's name, or a recipe of the user's: the path of its YAML file, or a dict with that file's keys."""
TASKS = ("audit", "scan", "train", "diagnose", "calibrate", "compare")
DEVICES = ("auto", "gpu", "cpu")
BACKENDS = ("tensorflow", "jax", "torch")
MONITORED = ("grad_norm", "loss_scale", "skipped_steps", "headroom", "underflow")
"""What a `PrecisionMonitor` logs, alone or before a slash."""
LOSS_MARGIN = 0.25
"""How far above float32's a loss may end, as a share of it. conf/checks/loss_curve.yaml gives the reason."""
CALIBRATION_OF_QUANTIZED = (
    "A quantized layer's error depends on the scales that its data gives it, so no tolerance holds. Audit or scan a "
    "model instead."
)
SCAN_OF_FLOAT32 = "A scan compares a policy with float32, so float32 has nothing to show. Choose another policy."


class Execution(StrEnum):
    """How a step runs. Each mode equals its string."""

    AUTO = "auto"
    """XLA wherever the model compiles, else graph mode. Only ever asked for."""
    XLA = "xla"
    GRAPH = "graph"
    EAGER = "eager"
    UNFUSED = "unfused"
    """The step is compiled, but rounds after every operation. Only an audit chooses it."""

    __repr__ = str.__repr__


def chosen_execution(key: str, value: str) -> Execution:
    require_choice(key, value, tuple(mode for mode in Execution if mode != Execution.UNFUSED))
    return Execution(value)


def require_choice(key: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise MpexpError(f"{key}={value!r} is not valid. Choose from: {', '.join(choices)}.")


def require_integer(key: str, value: object, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        rule = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise MpexpError(f"{key}={value!r} is not valid. Give a whole number, {rule}.")


def require_seconds(key: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0):
        raise MpexpError(f"{key}={value!r} is not valid. Give a number of seconds, at least 0.")


@dataclass(frozen=True)
class Policy:
    name: str = "mixed_float16"
    loss_scale: str | float = "auto"
    """`auto` (what `compile` chose), `dynamic`, `none` or a fixed scale."""
    keep_float32: tuple[str, ...] = ()
    """Layer paths, globs or class names, `input` and `loss`. A pin covers a layer and its sublayers."""
    keep_bfloat16: tuple[str, ...] = ()
    """Under a policy that quantizes over bfloat16, the layers that it leaves out, named in the same way."""
    recipe: Recipe | None = None
    """What is emulated. A built-in recipe is found by its name."""

    @staticmethod
    def of(
        source: PolicySource,
        loss_scale: str | float = "auto",
        keep_float32: Sequence[str] = (),
        keep_bfloat16: Sequence[str] = (),
    ) -> "Policy":
        """Makes one from the arguments of the Python API."""
        name, recipe = recipe_files.read_recipe(source) if recipe_files.names_a_recipe(source) else (source, None)
        return Policy(name, loss_scale, keep_float32, keep_bfloat16, recipe)  # type: ignore[arg-type]

    @staticmethod
    def from_dict(content: Mapping[str, Any]) -> "Policy":
        recipe = content.get("recipe")
        return Policy(**{**content, "recipe": Recipe.from_dict(recipe) if recipe else None})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"recipe": self.recipe and self.recipe.to_dict()}

    def __post_init__(self) -> None:
        if self.recipe:
            _require_name_of_a_recipe(self.name)
        elif self.name not in tuple(PRECISIONS):
            require_choice("policy", self.name, policy_names())
            object.__setattr__(self, "recipe", recipe_files.read_recipe(self.name)[1])
        scale = self.loss_scale
        fixed = isinstance(scale, Real) and not isinstance(scale, bool) and 0 < float(scale) < math.inf
        if not fixed and scale not in ("auto", "dynamic", "none"):
            raise MpexpError(f"loss_scale={scale!r} is not valid. Give auto, dynamic, none or a positive number.")
        for key in ("keep_float32", "keep_bfloat16"):
            given = getattr(self, key)
            pins = (given,) if isinstance(given, str) else tuple(given)
            if not all(isinstance(pin, str) for pin in pins):
                raise MpexpError(f"{key}={list(pins)!r} is not valid. Give layer paths or globs, as text.")
            object.__setattr__(self, key, pins)
        if self.keep_bfloat16 and (not self.precision.quantization or self.precision.is_for_serving):
            raise MpexpError(
                f"keep_bfloat16 belongs to the policy float8 and to the emulated ones, and {self.name} would ignore "
                "it. Use keep_float32."
            )

    def require_trainable(self) -> None:
        if self.precision.is_for_serving:
            raise MpexpError(
                f"{self.name} is for serving: Keras quantizes weights that are trained already, and cannot train them "
                "further. Scan the trained model instead, with task=scan or mpexp.scan."
            )

    @property
    def precision(self) -> Precision:
        return emulated(self.name, self.recipe) if self.recipe else PRECISIONS[self.name]

    @property
    def source(self) -> str | dict[str, Any]:
        """Gives the `policy` argument of the Python API that stands for it, apart from its pins and loss scale."""
        is_built_in = self.name in policy_names() and Policy(self.name).recipe == self.recipe
        return self.name if is_built_in or not self.recipe else {"name": self.name, **self.recipe.to_dict()}

    @property
    def keras_name(self) -> str:
        """Gives the global policy, over which single layers may be quantized."""
        return self.precision.keras_name

    @property
    def compute_dtype(self) -> str:
        """Gives the dtype of what passes between layers."""
        return self.precision.compute

    @property
    def lowest_dtype(self) -> str:
        return self.precision.lowest

    @property
    def variable_dtype(self) -> str:
        return self.precision.weights


def policy_names() -> tuple[str, ...]:
    """Lists the built-in policies. Those that Keras runs come before the emulated ones."""
    return *PRECISIONS, *recipe_files.built_in_names()


def _require_name_of_a_recipe(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or name in (*PRECISIONS, *FLOATS):
        raise MpexpError(
            f"A recipe cannot have the name {name!r}. Give it one of its own, of letters, digits, _, . and -."
        )


FLOAT32 = Policy("float32")


@dataclass(frozen=True)
class Training:
    seed: int = 0
    epochs: int = 8
    batch_size: int = 32
    """Applies to arrays. A `PyDataset` or `tf.data.Dataset` comes batched."""
    execution: Execution = Execution.AUTO
    steps_per_epoch: int | None = None
    """Takes the place of the dataset's own."""

    def __post_init__(self) -> None:
        require_integer("seed", self.seed, 0, 2**32 - 1)
        require_integer("epochs", self.epochs, 1)
        require_integer("batch_size", self.batch_size, 1)
        object.__setattr__(self, "execution", chosen_execution("execution", self.execution))
