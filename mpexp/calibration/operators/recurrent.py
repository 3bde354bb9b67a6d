"""GRU and LSTM over `[batch, steps, features]`, from a drawn initial state, returning every step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from mpexp.calibration.operators.operator import (
    SMALL,
    STANDARD,
    Arrays,
    Operator,
    Pullback,
    Shapes,
    as_rows,
    hard_sigmoid,
    require_shape,
    sigmoid,
    transposed,
)
from mpexp.settings import require_integer

STATE = ("uniform", -1, 1)


@dataclass(kw_only=True)
class Recurrent(Operator):
    shape: list[int] = field(default_factory=lambda: [2, 5, 8])
    units: int = 8

    # Weights of one sign, or large ones, saturate the gates and hide a bug in them.
    distributions: ClassVar = {"x": STANDARD, "state": STATE, "kernel": SMALL, "recurrent_kernel": SMALL, "bias": SMALL}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_shape(self.shape, ("batch", "steps", "features"))
        require_integer("operator.units", self.units, 1)

    def arguments(self) -> tuple[str, ...]:
        return tuple(name for name in ("x", "state", "cell") if name in self.distributions)

    def call(self, layer: Callable[..., Any], arguments: list[Any]) -> Any:
        return layer(arguments[0], initial_state=arguments[1:])

    def ignoring(self, state: str) -> tuple[str, ...]:
        """Names the bug that ignores this initial state, unless it is drawn as zeros."""
        return (f"initial_{state}_ignored",) if any(self.inputs[state][1:]) else ()

    def gated_shapes(self, gates: int, bias_rows: tuple[int, ...] = ()) -> Shapes:
        batch, _, features = self.shape
        width = gates * self.units
        weights = {"kernel": (features, width), "recurrent_kernel": (self.units, width), "bias": (*bias_rows, width)}
        return {**weights, "x": self.shape, **dict.fromkeys(self.arguments()[1:], (batch, self.units))}


def _project(x: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Gives the input's share of every gate: `(steps, trials, batch, gates * units)`."""
    return np.moveaxis((as_rows(x) @ kernel + bias[:, None]).reshape(*x.shape[:3], -1), 2, 0)


def _projection_gradients(arrays: Arrays, steps: list[np.ndarray]) -> Arrays:
    x, to_gates = arrays["x"], as_rows(np.stack(steps, axis=2))
    to_x = (to_gates @ transposed(arrays["kernel"])).reshape(x.shape)
    return {"x": to_x, "kernel": transposed(as_rows(x)) @ to_gates, "bias": to_gates.sum(1)}


@dataclass(kw_only=True)
class Gru(Recurrent):
    """The gates are ordered update, reset, candidate. `reset_after` is ONNX's `linear_before_reset`."""

    reset_after: bool = True

    def layer(self) -> Any:
        import keras

        return keras.layers.GRU(self.units, reset_after=self.reset_after, return_sequences=True)

    def shapes(self) -> Shapes:
        return self.gated_shapes(3, (2,) if self.reset_after else ())

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        forward = ("reset_without_sigmoid", "other_reset_variant", "gates_swapped", "update_inverted", "hard_sigmoid")
        return (*forward, *self.ignoring("state")), ("gradient_cut_between_steps",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        bias, split = arrays["bias"], 2 * self.units
        input_bias, state_bias = (bias[:, 0], bias[:, 1:]) if self.reset_after else (bias, 0 * bias[:, None])
        gate_kernel, candidate_kernel = np.split(arrays["recurrent_kernel"], [split], axis=-1)
        after = self.reset_after != (mutant == "other_reset_variant")
        squash = hard_sigmoid if mutant == "hard_sigmoid" else sigmoid
        state = arrays["state"] * (mutant != "initial_state_ignored")
        outputs, tape = [], []
        for projected in _project(arrays["x"], arrays["kernel"], input_bias):
            gates = projected[..., :split] + state @ gate_kernel + state_bias[..., :split]
            update, reset = np.split(squash(gates), 2, axis=-1)[:: -1 if mutant == "gates_swapped" else 1]
            if mutant == "reset_without_sigmoid":
                reset = gates[..., self.units :]
            if mutant == "update_inverted":
                update = 1 - update
            recalled = (state if after else reset * state) @ candidate_kernel + state_bias[..., split:]
            candidate = np.tanh(projected[..., split:] + (reset * recalled if after else recalled))
            tape.append((state, update, reset, recalled, candidate))
            state = update * state + (1 - update) * candidate
            outputs.append(state)

        def pullback(incoming: np.ndarray) -> Arrays:
            carried, to_recurrent = np.zeros_like(arrays["state"]), np.zeros_like(arrays["recurrent_kernel"])
            to_state_bias, steps = np.zeros_like(input_bias), []
            for step, (before, update, reset, recalled, candidate) in reversed(list(enumerate(tape))):
                to_state = incoming[:, :, step] + carried * (mutant != "gradient_cut_between_steps")
                to_candidate = to_state * (1 - update) * (1 - candidate**2)
                to_recalled = to_candidate * reset if after else to_candidate
                through = to_recalled @ transposed(candidate_kernel)
                to_update = to_state * (before - candidate) * update * (1 - update)
                to_reset = (to_candidate * recalled if after else through * before) * reset * (1 - reset)
                to_gates = np.concatenate([to_update, to_reset], axis=-1)
                carried = to_state * update + to_gates @ transposed(gate_kernel) + through * (1 if after else reset)
                to_recurrent[..., :split] += transposed(before) @ to_gates
                to_recurrent[..., split:] += transposed(before if after else reset * before) @ to_recalled
                to_state_bias += np.concatenate([to_gates, to_recalled], axis=-1).sum(1)
                steps.append(np.concatenate([to_gates, to_candidate], axis=-1))
            gradients = _projection_gradients(arrays, steps[::-1])
            if self.reset_after:
                gradients["bias"] = np.stack([gradients["bias"], to_state_bias], axis=1)
            return {**gradients, "state": carried, "recurrent_kernel": to_recurrent}

        return np.stack(outputs, axis=2), pullback


class Lstm(Recurrent):
    """The gates are ordered input, forget, candidate, output."""

    distributions: ClassVar = {**Recurrent.distributions, "cell": STATE}

    def layer(self) -> Any:
        import keras

        return keras.layers.LSTM(self.units, return_sequences=True)

    def shapes(self) -> Shapes:
        return self.gated_shapes(4)

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        forward = ("onnx_gate_order", "forget_bias_added", "cell_without_tanh", "hard_sigmoid")
        return (*forward, *self.ignoring("cell")), ("cell_gradient_cut",)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        recurrent = arrays["recurrent_kernel"]
        squash = hard_sigmoid if mutant == "hard_sigmoid" else sigmoid
        state, cell = arrays["state"], arrays["cell"] * (mutant != "initial_cell_ignored")
        outputs, tape = [], []
        for projected in _project(arrays["x"], arrays["kernel"], arrays["bias"]):
            gates = np.split(projected + state @ recurrent, 4, axis=-1)
            if mutant == "onnx_gate_order":
                gates = [gates[index] for index in (0, 2, 3, 1)]
            write, keep = squash(gates[0]), squash(gates[1] + (mutant == "forget_bias_added"))
            candidate, show = np.tanh(gates[2]), squash(gates[3])
            new_cell = keep * cell + write * candidate
            shown = new_cell if mutant == "cell_without_tanh" else np.tanh(new_cell)
            tape.append((state, cell, write, keep, candidate, show, shown))
            state, cell = show * shown, new_cell
            outputs.append(state)

        def pullback(incoming: np.ndarray) -> Arrays:
            to_state, to_cell = np.zeros_like(state), np.zeros_like(state)
            to_recurrent, steps = np.zeros_like(recurrent), []
            for step, (before, old_cell, write, keep, candidate, show, shown) in reversed(list(enumerate(tape))):
                to_state = to_state + incoming[:, :, step]
                to_cell = to_cell * (mutant != "cell_gradient_cut") + to_state * show * (1 - shown**2)
                to_gates = [
                    to_cell * candidate * write * (1 - write),
                    to_cell * old_cell * keep * (1 - keep),
                    to_cell * write * (1 - candidate**2),
                    to_state * shown * show * (1 - show),
                ]
                steps.append(np.concatenate(to_gates, axis=-1))
                to_recurrent += transposed(before) @ steps[-1]
                to_state, to_cell = steps[-1] @ transposed(recurrent), to_cell * keep
            gradients = _projection_gradients(arrays, steps[::-1])
            return {**gradients, "state": to_state, "cell": to_cell, "recurrent_kernel": to_recurrent}

        return np.stack(outputs, axis=2), pullback
