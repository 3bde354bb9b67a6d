"""What a checkpoint keeps of a model, and how that goes into the same model under another precision."""

import random
from typing import Any

import keras
import numpy as np

from mpexp.backend.gradients import optimizers_of, slots_of
from mpexp.errors import CannotResumeError
from mpexp.evidence import State
from mpexp.keras_support import internals
from mpexp.keras_support.paths import recurrent_paths, variable_paths
from mpexp.keras_support.quantization import without_scales

OPTIMIZER, METRIC, UNSEEDED = "/optimizer/", "/metric/", "/unseeded/0"
Assignments = list[tuple[keras.Variable, np.ndarray]]


def variables_of(model: keras.Model, unseeded: keras.random.SeedGenerator) -> dict[str, keras.Variable]:
    """Gives the model's own variables by path, and those of its optimizers and metrics by number."""
    of_optimizers = [variable for optimizer in optimizers_of(model) for variable in optimizer.variables]
    return (
        variable_paths(model)
        | recurrent_paths(model)
        | {f"{OPTIMIZER}{index}": variable for index, variable in enumerate(of_optimizers)}
        | {f"{METRIC}{index}": variable for index, variable in enumerate(model.metrics_variables)}
        | {UNSEEDED: unseeded.state}
    )


def match_variables(
    model: keras.Model, unseeded: keras.random.SeedGenerator, saved: State, same_precision: bool
) -> Assignments:
    """Pairs each variable with its saved value. Under another precision, a loss scaler starts anew."""
    variables = variables_of(model, unseeded)
    if not same_precision:
        variables, saved = _without_scaler(model, variables, saved)
    # A metric's variables appear at its first use, and a quantized layer's scales with the policy.
    needed = {name for side in (variables, saved) for name in without_scales(side) if not name.startswith(METRIC)}
    shared = variables.keys() & saved.keys()
    reshaped = {name for name in shared if tuple(variables[name].shape) != np.shape(saved[name])}
    unfit = sorted((needed - shared) | reshaped, key=lambda name: (name.startswith("/"), name))
    if unfit:
        raise CannotResumeError(
            f"The model differs from the checkpoint's, first at {unfit[0]}.",
            "Restore the builder, or leave out resume=true to start again.",
        )
    return [(variables[name], saved[name]) for name in shared]


def _without_scaler(
    model: keras.Model, variables: dict[str, keras.Variable], saved: State
) -> tuple[dict[str, keras.Variable], State]:
    """A policy may add or take away the scaler of `model.optimizer`, whose variables precede those that it wraps."""
    optimizer, optimizers = getattr(model, "optimizer", None), optimizers_of(model)
    if optimizer is None or optimizer not in optimizers:
        return variables, saved
    start = sum(len(other.variables) for other in optimizers[: optimizers.index(optimizer)])
    wrapped = (
        sum(name.startswith(OPTIMIZER) for name in variables) - len(optimizer.variables) + len(slots_of(optimizer))
    )

    def renumbered(by_name: dict[str, Any]) -> dict[str, Any]:
        numbered = [value for name, value in by_name.items() if name.startswith(OPTIMIZER)]
        scaler = slice(start, start + max(len(numbered) - wrapped, 0))
        if not any(len(value.shape) for value in numbered[scaler]):
            del numbered[scaler]
        others = {name: value for name, value in by_name.items() if not name.startswith(OPTIMIZER)}
        return others | {f"{OPTIMIZER}{index}": value for index, value in enumerate(numbered)}

    return renumbered(variables), renumbered(saved)


def rates_of(model: keras.Model) -> list[float | None]:
    """Gives the learning rate of each optimizer.

    Gives None for one that follows a schedule, or that has no one rate.
    """
    variables = map(internals.rate_variable, optimizers_of(model))
    return [None if variable is None else float(keras.ops.convert_to_numpy(variable)) for variable in variables]


def set_rates(model: keras.Model, rates: dict[int, float]) -> None:
    """Sets learning rates. `rates` are by the optimizer's number."""
    for number, rate in rates.items():
        internals.rate_variable(optimizers_of(model)[number]).assign(rate)


def generator_states() -> dict[str, Any]:
    version, words, pending = random.getstate()
    _, keys, *rest = np.random.get_state()
    return {"python": [version, np.array(words), pending], "numpy": [keys, *rest]}


def restore_generators(states: dict[str, Any]) -> None:
    version, words, pending = states["python"]
    random.setstate((version, tuple(words.tolist()), pending))
    state: Any = ("MT19937", *states["numpy"])
    np.random.set_state(state)
