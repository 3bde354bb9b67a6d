"""What an audit is asked to do. Importing this loads no framework, so mistakes are answered at once."""

import math
from dataclasses import dataclass
from enum import StrEnum
from numbers import Integral, Real

from mpexp.errors import MpexpError
from mpexp.formats.precisions import PRECISIONS, QUANTIZATIONS, Precision

POLICIES = tuple(PRECISIONS)
TASKS = ("audit", "scan", "train", "diagnose", "calibrate", "compare")
DEVICES = ("auto", "gpu", "cpu")
BACKENDS = ("tensorflow", "jax", "torch")
MONITORED = ("grad_norm", "loss_scale", "skipped_steps", "headroom", "underflow")
"""What a `PrecisionMonitor` logs, alone or before a slash."""
LOSS_MARGIN = 0.25
"""How far above float32's a loss may end, as a share of it. conf/checks/loss_curve.yaml gives the reason."""
CALIBRATION_OF_QUANTIZED = (
    "A quantized layer's error depends on scales that it learns, so no tolerance holds. Audit it instead."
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
    """Under a policy that quantizes, the layers that it leaves out, named in the same way."""

    def __post_init__(self) -> None:
        require_choice("policy", self.name, POLICIES)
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
        if self.keep_bfloat16 and not self.precision.quantization:
            owners = ", ".join(QUANTIZATIONS)
            raise MpexpError(f"keep_bfloat16 belongs to the policy {owners}, and {self.name} would ignore it.")

    @property
    def precision(self) -> Precision:
        return PRECISIONS[self.name]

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
