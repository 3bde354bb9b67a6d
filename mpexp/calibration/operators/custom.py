"""A user's layer, against their reference function or else itself in float64."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mpexp.calibration.differences import is_rough, sampled_gradients
from mpexp.calibration.operators.operator import STANDARD, Arrays, Operator, Pullback, Shapes, require_shape, sample
from mpexp.errors import ModelError, MpexpError
from mpexp.formats.closeness import relative_error, widen
from mpexp.parts.sources import load_function
from mpexp.settings import Execution

OUTPUT_MUTANTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "one_percent_high": lambda output: 1.01 * output,
    "last_channel_lost": lambda output: output * _all_but_last(output.shape[1:]),
    "shifted_by_one_element": lambda output: np.roll(output.reshape(len(output), -1), 1, 1).reshape(output.shape),
}
GRADIENT_MUTANT = "gradient_halved"


def _all_but_last(shape: tuple[int, ...]) -> np.ndarray | bool:
    return np.arange(shape[-1]) < shape[-1] - 1 if shape else False


def _function(source: Any) -> Callable[..., Any]:
    return load_function(source) if isinstance(source, str) else source


@dataclass(kw_only=True)
class Custom(Operator):
    source: Any
    """Takes nothing and returns a new layer. Like the next two, a function or `file.py:function`."""
    reference: Any = None
    """Takes the inputs and then the layer's weights, as float64 arrays, and returns the output."""
    mutants: list[Any] = field(default_factory=list)
    """Wrong versions of the reference."""
    shape: list[Any] = field(default_factory=lambda: [16, 32])
    """The shape of the input `x`, or a list of the shapes of `x`, `x2` and so on."""
    training: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for source in (self.source, *filter(None, [self.reference]), *self.mutants):
            # A layer is callable too, but cannot be built again under another policy.
            if not (isinstance(source, str) or (callable(source) and not hasattr(type(source), "dtype_policy"))):
                raise MpexpError(f"Expected a function or file.py:function, but got a {type(source).__name__}.")
        for shape in self._input_shapes().values():
            require_shape(shape)
        self._latest: tuple[Arrays, np.ndarray, Pullback] | None = None

    def require_inputs(self) -> None:
        """The names of the weights are only known once the layer is built, so `vet` checks them."""

    def _input_shapes(self) -> Shapes:
        several = isinstance(self.shape, list | tuple) and self.shape and isinstance(self.shape[0], list | tuple)
        shapes = self.shape if several else [self.shape]
        return {f"x{index + 1}" if index else "x": shape for index, shape in enumerate(shapes)}

    def arguments(self) -> tuple[str, ...]:
        return tuple(self._input_shapes())

    def layer(self) -> Any:
        import keras

        layer = _function(self.source)()
        if not isinstance(layer, keras.Layer):
            raise ModelError(f"operator.source returned {type(layer).__name__}, not a Keras layer. Return the layer.")
        return layer

    def call(self, layer: Callable[..., Any], arguments: list[Any]) -> Any:
        return super().call(lambda inputs: layer(inputs, **({"training": True} if self.training else {})), arguments)

    def channel_axis(self) -> int | None:
        return None

    def _draw_inputs(self, rng: np.random.Generator) -> Arrays:
        return {name: sample(self.inputs.get(name, STANDARD), size, rng) for name, size in self._input_shapes().items()}

    @cached_property
    def _built(self) -> tuple[Any, tuple[int, ...]]:
        from mpexp.calibration.compiled import build_layer

        return build_layer(self, "float32", list(self._draw_inputs(np.random.default_rng(0)).values()))

    @cached_property
    def _weights(self) -> dict[str, tuple[np.ndarray, bool]]:
        """Gives each weight's initial value and whether it is trained, by its path inside the layer."""
        from mpexp.keras_support.paths import variable_paths

        layer = self._built[0]
        names = {id(weight): path.removeprefix(f"{layer.name}/") for path, weight in variable_paths(layer).items()}
        weights = {}
        for weight in layer.weights:
            name = names[id(weight)]
            if name in self.arguments():
                name += "_weight"
            weights[name] = (weight.numpy(), weight.trainable)
        return weights

    def shapes(self) -> Shapes:
        return {**{name: initial.shape for name, (initial, _) in self._weights.items()}, **self._input_shapes()}

    def draw(self, rng: np.random.Generator) -> Arrays:
        def weight(name: str, initial: np.ndarray, trainable: bool) -> np.ndarray:
            if name in self.inputs:
                return sample(self.inputs[name], initial.shape, rng).astype(np.float64)
            # A zero bias or a unit gain would hide a bug in its use.
            return rng.normal(initial, initial.std() or 0.1, initial.shape) if trainable else np.array(initial)

        return {**{name: weight(name, *known) for name, known in self._weights.items()}, **self._draw_inputs(rng)}

    @cached_property
    def _own_mutants(self) -> dict[str, Callable[..., Any]]:
        functions = list(map(_function, self.mutants))
        names = [getattr(function, "__name__", "mutant") for function in functions]
        taken = [*names, *OUTPUT_MUTANTS, GRADIENT_MUTANT]
        unique = [f"{name}_{index + 1}" if taken.count(name) > 1 else name for index, name in enumerate(names)]
        return dict(zip(unique, functions, strict=True))

    def mutant_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return (*self._own_mutants, *OUTPUT_MUTANTS), (GRADIENT_MUTANT,)

    def evaluate(self, arrays: Arrays, mutant: str | None = None) -> tuple[np.ndarray, Pullback]:
        if not (self._latest and self._latest[0] is arrays):
            self._latest = arrays, *(self._by_function if self.reference else self._by_layer)(arrays)
        _, output, pullback = self._latest
        if mutant == GRADIENT_MUTANT:
            return output, lambda incoming: {name: value / 2 for name, value in pullback(incoming).items()}
        if mutant in self._own_mutants:
            return np.stack([self._apply(self._own_mutants[mutant], one) for one in _trials(arrays)]), pullback
        return OUTPUT_MUTANTS[mutant](output) if mutant else output, pullback

    def _apply(self, function: Callable[..., Any], trial: Arrays) -> np.ndarray:
        names, shape = (*self.arguments(), *self._weights), self._built[1]
        called = f"{getattr(function, '__name__', 'The reference')}({', '.join(names)})"
        try:
            output = widen(function(*(np.array(trial[name]) for name in names)))
        except Exception as error:
            raise MpexpError(f"{called} raised {type(error).__name__}: {error}") from error
        if output.shape != shape:
            raise MpexpError(f"{called} returned shape {output.shape}, but the layer returns {shape}.")
        return output

    def _differences(self, function: Callable[[Arrays], np.ndarray], trial: Arrays, incoming: np.ndarray) -> Arrays:
        inputs = [name for name in self.arguments() if trial[name].dtype.kind == "f"]
        names = [*inputs, *(name for name, (_, trainable) in self._weights.items() if trainable)]
        # The incoming gradient belongs to the trial, so the same trial always samples the same elements.
        return sampled_gradients(
            function, trial, names, incoming, np.random.default_rng(zlib.crc32(incoming.tobytes()))
        )

    @cached_property
    def _reference_function(self) -> Callable[[Arrays], np.ndarray]:
        """Gives the function that computes the reference's output for one trial."""
        if not self.reference:
            return lambda trial: self._by_layer({name: value[None] for name, value in trial.items()})[0][0]
        function = _function(self.reference)
        return lambda trial: self._apply(function, trial)

    def _by_function(self, arrays: Arrays) -> tuple[np.ndarray, Pullback]:
        trials = _trials(arrays)
        known: dict[bytes, Arrays] = {}

        def pullback(incoming: np.ndarray) -> Arrays:
            key = incoming.tobytes()
            if key not in known:
                each = [
                    self._differences(self._reference_function, *pair) for pair in zip(trials, incoming, strict=True)
                ]
                known[key] = {name: np.ma.stack([one[name] for one in each]) for name in each[0]}
            return known[key]

        return np.stack(list(map(self._reference_function, trials))), pullback

    @cached_property
    def _twin(self) -> Any:
        from mpexp.calibration.compiled import CompiledLayer

        return CompiledLayer(self, "float64", Execution.AUTO, self.draw(np.random.default_rng(0)))

    def _by_layer(self, arrays: Arrays) -> tuple[np.ndarray, Pullback]:
        from mpexp import backend

        def run(incoming: np.ndarray) -> tuple[np.ndarray, Arrays]:
            try:
                with backend.active().allow_float64():
                    (_, output), *gradients = self._twin(arrays, incoming).items()
            except Exception as error:
                raise ModelError(
                    f"The layer does not run in float64, so give operator.reference. {type(error).__name__}: {error}"
                ) from error
            return output, {name.partition("/")[2]: value for name, value in gradients}

        return run(np.zeros((len(arrays["x"]), *self._built[1])))[0], lambda incoming: run(incoming)[1]

    def vet(self, dtype: str) -> tuple[str, ...]:
        import keras

        from mpexp.keras_support.tensors import to_array

        for name in self.inputs.keys() - self.shapes().keys():
            known = ", ".join(self.shapes())
            raise MpexpError(f"operator.inputs.{name} is not an input of this layer. Choose from: {known}.")
        rng = np.random.default_rng(0)
        trial, (layer, shape) = self.draw(rng), self._built
        with keras.StatelessScope():
            twice = [
                to_array(self.call(layer, [keras.ops.array(trial[name]) for name in self.arguments()])) for _ in "ab"
            ]
        if np.isfinite(twice[0]).all() and relative_error(twice[0], twice[1]) > 1e-5:
            raise ModelError(
                "Two calls of the layer on the same input differ, so no reference can match it. "
                "Turn off its random draws and its state, or use operator.training=false."
            )
        incoming = rng.standard_normal(shape)
        slopes = self._differences(self._reference_function, trial, incoming)
        if any(map(is_rough, slopes.values())) and np.isfinite(twice).all():
            return self._vet_rough(dtype)
        if self.reference:
            return ()
        cautions = ["The reference is the layer itself in float64, which shows its rounding but not a wrong formula."]
        if self.gradients:
            computed = self._by_layer({name: value[None] for name, value in trial.items()})[1](incoming[None])
            largest = max((np.abs(slope).max() for slope in slopes.values()), default=0)
            wrong = [name for name in slopes if np.abs(computed[name][0] - slopes[name]).max() > 1e-6 * largest]
            if wrong:
                cautions.append(f"Even in float64, the gradient of {', '.join(wrong)} is not the slope of the output.")
        return tuple(cautions)

    def _vet_rough(self, dtype: str) -> tuple[str, ...]:
        if self.reference and self.gradients:
            raise MpexpError(
                "The reference is not smooth to float64's precision, so its gradient cannot be measured. "
                "Keep it in float64 throughout, or set operator.gradients=false."
            )
        if not self.reference and dtype == "float32":
            raise ModelError(
                "Built in float64, the layer still rounds to float32 somewhere, so it cannot judge itself in float32. "
                "Give operator.reference, a NumPy function."
            )
        return ("The reference rounds to float32 somewhere, and the tolerance includes that error.",)


def _trials(arrays: Arrays) -> list[Arrays]:
    return [{name: values[index] for name, values in arrays.items()} for index in range(len(arrays["x"]))]
