"""One built model that can be trained again and again from any weights, without compiling again."""

import math
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from mpexp import backend
from mpexp.backend.gradients import is_dynamic, optimizers_of
from mpexp.backend.protocol import Function
from mpexp.engine.progress import Progress, Silent
from mpexp.errors import ModelError
from mpexp.evidence import Run, State
from mpexp.formats.closeness import widen
from mpexp.keras_support import internals
from mpexp.keras_support.integers import has_integers
from mpexp.keras_support.logs import logged_loss, loss_names
from mpexp.keras_support.paths import layer_paths, recurrent_paths, trained_paths, variable_paths
from mpexp.keras_support.quantization import scale_paths
from mpexp.keras_support.tensors import as_output, as_tensors
from mpexp.settings import Execution
from mpexp.subject.eager import DryStep, dry_train_step
from mpexp.subject.recorders import AfterSteps, BeforeSteps, EvaluationRecorder, TrainingRecorder
from mpexp.training.batches import Batch, rows_of
from mpexp.training.epochs import Epochs, as_validation
from mpexp.training.feed import Feed
from mpexp.training.indexed import Schedule
from mpexp.training.methods import added_words, call_method
from mpexp.training.states import state_of, value_of
from mpexp.training.step_loss import logging_a_loss

BUILD = "Build its layers in the builder: call each once, or start a Sequential with keras.Input."
UNSEEDED = "/unseeded"
"""In a state, that of Keras's global random stream."""


@dataclass(frozen=True)
class Habits:
    """How a model uses its training batches, as the float32 one was seen to."""

    has_call: bool = True
    """Whether `call` takes a batch's `x`."""
    has_loss: bool = True
    """Whether a loss then takes the outputs. A scan makes one up."""
    step_is_call: bool = True
    """Whether the training step does no more with the layers than that one call."""
    loss_names: tuple[str, ...] = ()
    """The logs that the step lowers, if their names do not tell."""
    cannot_evaluate_training: str | None = None
    """The error that `test_step` raises on a training batch."""


class Runner:
    """Trains and evaluates one model, and keeps its compiled steps for each execution mode."""

    def __init__(self, model: keras.Model, feed: Feed, arithmetic: backend.Arithmetic, habits: Habits) -> None:
        self.model, self.feed, self.arithmetic, self.habits = model, feed, arithmetic, habits
        self.averaged: State | None = None
        """What an optimizer's moving average made of the weights at the end of the last training."""
        self.layers = layer_paths(model)
        self.variables = variable_paths(model) | recurrent_paths(model)
        self.weights = trained_paths(model)
        self.first_scales = state_of(scale_paths(model))
        """The scales of its quantized layers, which stand in for those that a state lacks."""
        self._fixed = {id(one) for layer in self.layers.values() if has_integers(layer) for one in layer.weights}
        """The weights of its layers with integers, which cannot take float32's values."""
        self._optimizers = optimizers_of(model) if feed.trains else []
        if feed.trains and not self.weights:
            advice = "Unfreeze a layer." if all(layer.built for layer in self.layers.values()) else BUILD
            raise ModelError(f"The model has no trainable weights, so there is no training to audit. {advice}")
        for optimizer in self._optimizers:
            if not optimizer.built:
                optimizer.build(model.trainable_variables)
        self._note_start()
        self._unseeded = keras.random.SeedGenerator(0)
        if feed.trains:
            self._tap = backend.active().tap_gradients(model)
        self._functions: dict[Execution, tuple[Any, Any, Any]] = {}
        self._train_steps: dict[Execution, Function] = {}
        self._predict_steps: dict[Execution, Function] = {}
        self._optimizers_are_used = False
        self._last_skip: tuple[list[float], int, State] | None = None
        self.prefers_eager, self.prefers_compiled = bool(model.run_eagerly), bool(model.jit_compile)
        self.execution = Execution.EAGER
        """The mode last used."""
        self.steps_taken = 0
        """How many the last training took, whether or not it raised."""
        model.steps_per_execution = 1

    @property
    def dynamic_scale(self) -> bool:
        return any(map(is_dynamic, self._optimizers))

    @property
    def supports_xla(self) -> bool:
        return internals.model_supports_jit(self.model)

    @property
    def variable_bytes(self) -> int:
        """The bytes of the model and its optimizers."""
        variables = [*self.variables.values(), *(variable for variable, _ in self._optimizer_start)]
        return sum(math.prod(one.shape) * np.dtype(one.dtype).itemsize for one in variables)

    @property
    def evaluates_training(self) -> bool:
        """Whether `evaluate` takes the training batches."""
        return internals.can_evaluate(self.model) and self.habits.cannot_evaluate_training is None

    def start_from(self, slots: list[tuple[keras.Variable, np.ndarray | None]], loss_scale: float) -> None:
        """Every training then begins with these values in its optimizers."""
        for variable, value in slots:
            if value is not None:
                variable.assign(ops.cast(value, variable.dtype))
        self.set_loss_scale(loss_scale)
        self._note_start()

    def state(self, earlier: State | None = None) -> State:
        """What has not changed since `earlier`, such as a frozen weight, shares its array."""
        return state_of(self.variables, earlier)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Puts back afterwards whatever an eager step changes."""
        state = self.state() | {UNSEEDED: value_of(self._unseeded.state)}
        try:
            yield
        finally:
            self.load(state)

    def dry_step(self, batch: Batch) -> DryStep:
        """Takes one eager training step, which may change the weights that are not trained."""
        self._optimizers_are_used = True
        with self.arithmetic():
            return dry_train_step(self.model, batch, self.feed.bare)

    def eager_test(self, batch: Batch) -> dict[str, Any]:
        with self.arithmetic():
            return backend.active().eager_test_step(self.model, batch[0] if self.feed.bare else batch)

    def eager_predict(self, batch: Batch) -> Any:
        with self.arithmetic():
            if self.feed.step_method:
                return getattr(self.model, self.feed.step_method)(batch[0])
            return backend.active().eager_predict_step(self.model, keras.utils.pack_x_y_sample_weight(batch[0]))

    @property
    def seeds(self) -> set[str]:
        """The names of the variables that hold the state of a random stream."""
        weights = set(map(id, self.model.weights))
        return {name for name, variable in variable_paths(self.model).items() if id(variable) not in weights}

    def carried(self) -> State:
        return state_of(recurrent_paths(self.model))

    def carry(self, carried: State) -> None:
        for name, value in carried.items():
            self.variables[name].assign(ops.cast(value, self.variables[name].dtype))

    def load(self, state: State, seed: int = 0) -> None:
        """On a CPU, the variables use the state's own memory until a step changes them."""
        state = self.first_scales | state
        for name, variable in self.variables.items():
            if name in state and id(variable) not in self._fixed:
                variable.assign(ops.cast(backend.active().shared(np.asarray(state[name])), variable.dtype))
        self._unseeded.state.assign(state.get(UNSEEDED, np.array([seed % 2**31, 0])))
        internals.use_for_unseeded_draws(self._unseeded)
        backend.active().reseed(seed)

    def train(
        self,
        schedule: Schedule,
        start: State,
        execution: Execution,
        progress: Progress,
        scale: float | None = None,
        between: Callable[[int], None] | None = None,
        epochs: Epochs | None = None,
    ) -> Run:
        """`scale` replaces the first value of a dynamic loss scale. `between` gets the count of steps taken so far."""
        self.steps_taken = 0
        self._use(execution)
        self.load(start, schedule.seed)
        self.reset_optimizers(scale)
        names = tuple(self.weights)
        averages = any(getattr(one, "inner_optimizer", one).use_ema for one in self._optimizers)
        before_last: State = {}
        unaveraged: State = {}

        def keep_skip(step: int) -> None:
            # Only Keras's own step is known to alter no trainable weight when it is skipped.
            if not internals.overrides(self.model, "train_step"):
                self._last_skip = recorder.losses, step, self.state(start)

        self._last_skip = None
        recorder = TrainingRecorder(self._tap, names, progress, keep_skip)
        callbacks = [recorder, epochs]
        callbacks.insert(
            0, BeforeSteps(lambda _: before_last.update(state_of(self.weights)), self._last_updates(schedule, epochs))
        )
        callbacks.insert(0, between and BeforeSteps(between))
        if averages:
            callbacks.append(AfterSteps(lambda: unaveraged.update(state_of(self.weights))))
        try:
            data = backend.active().feed(self.model, schedule)
            with self.arithmetic():
                self.feed.fit(
                    self.model, data, epochs=1, shuffle=False, verbose=0, callbacks=list(filter(None, callbacks))
                )
        finally:
            self.steps_taken = len(recorder.losses)
        # `fit` ends by putting the moving average in the place of the weights. No step has seen that.
        self.averaged = self.state(start) if averages else None
        for name, value in unaveraged.items():
            self.weights[name].assign(ops.cast(value, self.weights[name].dtype))
        if between:
            between(len(schedule))
        final = self.state(start)
        last_update = {name: final[name] - before_last.pop(name) for name in names}
        if epochs and epochs.finish():
            final = self.state(final)
        if not internals.has_own_step(self.model):
            self._empty_slots()
        losses, epoch = np.array(recorder.losses), len(schedule.batches)
        rows = [rows_of(batch) for batch in schedule.batches][: len(losses)]
        with np.errstate(invalid="ignore"):
            final_loss = float(np.average(losses[-epoch:], weights=rows))
        return Run(
            execution=execution,
            steps_per_epoch=epoch,
            losses=losses,
            weight_names=names,
            gradient_norms=np.array([step.norms for step in recorder.gradients], np.float64),
            loss_scales=np.array([step.loss_scale for step in recorder.gradients]),
            skipped=np.array([step.skipped > 0 for step in recorder.gradients]),
            # The median leaves out the steps that compiled.
            metrics={"final_loss": final_loss, "step_seconds": float(np.median(recorder.seconds[1:] or np.nan))},
            dynamic_scale=self.dynamic_scale,
            updates=sorted(map(list, self._tap.updates)),
            initial_state=start,
            final_state=final,
            last_update=last_update,
            epochs=epochs.logs if epochs else [],
        )

    def state_at(self, run: Run, step: int, schedule: Schedule, epochs: Epochs | None) -> tuple[int, State]:
        """Gives `step` of a training, or an earlier one that breaks this time, and the weights that it saw."""
        (losses, skip, state), self._last_skip = self._last_skip or ([], None, {}), None
        kept = skip == step and np.array_equal(losses, run.losses)
        # A NaN in the skipped step may have spoilt the weights that are not trained.
        if kept and all(np.isfinite(value).all() for value in state.values()):
            return step, state
        scale = float(run.loss_scales[0])
        again = self.train(schedule.first(step), run.initial_state, run.execution, Silent(), scale, None, epochs)
        # A GPU's sums have no fixed order. Weights that an earlier fault has spoilt would put it down to the optimizer.
        earlier = again.first_broken
        if earlier and earlier < (run.first_broken or math.inf):
            return self.state_at(again, earlier, schedule, None)
        return step, again.final_state

    def compiled_memory(self, batch: Batch) -> int | None:
        """Gives the bytes of a training step, by XLA's own analysis. Call it only after a training with XLA."""
        self._use(Execution.XLA)
        with self.arithmetic():
            return backend.active().compiled_memory(self.model, self._train_steps[Execution.XLA], batch)

    def validate(self, execution: Execution) -> dict[str, float]:
        """Validates in the middle of a training, whose random streams and recurrent states it leaves as they were."""
        state = internals.changing_state(self.model)
        before = [(variable, ops.copy(variable.value)) for variable in (self._unseeded.state, *state)]
        logs = self.logs(self.feed.validation, execution)
        for variable, value in before:
            variable.assign(value)
        return as_validation(logs)

    def evaluate(self, batches: list[Batch], execution: Execution) -> tuple[dict[str, Any], np.ndarray]:
        """Gives the logs and each batch's loss, for the weights as they are, in inference mode."""
        recorder = EvaluationRecorder(self.loss_in)
        return self.logs(batches, execution, [recorder]), recorder.batch_losses(list(map(rows_of, batches)))

    def loss_in(self, logs: dict[str, Any]) -> float | None:
        """Gives None for a `test_step` that logs no loss."""
        names = self.habits.loss_names
        if names and all(name in logs for name in names):
            return sum(logged_loss({"loss": logs[name]}) for name in names)
        return logged_loss(logs) if loss_names(logs) else None

    def loss(self, batches: list[Batch], execution: Execution) -> float:
        loss = self.loss_in(self.logs(batches, execution))
        return math.nan if loss is None else loss

    def metrics(self, batches: list[Batch], execution: Execution) -> dict[str, np.ndarray]:
        return self.metrics_in(self.logs(batches, execution))

    def scores(self, batches: list[Batch], execution: Execution) -> dict[str, np.ndarray]:
        logs = self.logs(batches, execution)
        loss = self.loss_in(logs)
        return self.metrics_in(logs) | ({} if loss is None else {"loss": widen(loss)})

    def metrics_in(self, logs: dict[str, Any]) -> dict[str, np.ndarray]:
        losses = {*loss_names(logs), *self.habits.loss_names}
        return {name: widen(value) for name, value in logs.items() if name not in losses}

    def logs(self, batches: list[Batch], execution: Execution, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
        """Gives the logs of the model's own `evaluate`. A metric's value may be an array."""
        self._use(execution)
        data, options = Schedule(batches, len(batches)), {"verbose": 0, "return_dict": True, "callbacks": [*callbacks]}
        with self.arithmetic():
            if self.runs_own("evaluate"):
                return self.model.evaluate(data, **options)
            return keras.Model.evaluate(self.model, backend.active().feed(self.model, data), **options)

    def runs_own(self, method: str) -> bool:
        """The model's own method does not run on data that it has prepared already."""
        return internals.overrides(self.model, method) and not self.feed.prepared

    def predict(self, batch: Batch, execution: Execution) -> dict[str, np.ndarray]:
        """Gives the numeric outputs of the model's own `predict`, by their place in what it returns."""
        model = self.model
        self._use(execution)
        if self.feed.step_method:
            outputs = keras.tree.map_structure(as_output, self.eager_predict(as_tensors(batch[:1])))
        elif self.runs_own("predict"):
            with self.arithmetic():
                outputs = model.predict(batch[0], batch_size=rows_of(batch), verbose=0)
        else:
            with self.arithmetic(), internals.replaced(model, "predict_step", lambda _: self._predict_steps[execution]):
                outputs = keras.Model.predict(model, backend.active().feed(model, Schedule([batch[:1]], 1)), verbose=0)
        arrays = {"/".join(map(str, path)): leaf for path, leaf in keras.tree.flatten_with_path(outputs)}
        return {name: a for name, a in arrays.items() if isinstance(a, np.ndarray) and a.dtype.kind not in "OSU"}

    def texts(self, execution: Execution) -> list[list[str]]:
        self._use(execution)
        method = str(self.feed.text_method)
        with self.arithmetic():
            return [words for x, *_ in self.feed.given for words in added_words(x, call_method(self.model, method, x))]

    def set_loss_scale(self, scale: float, ratio: float = 1.0) -> None:
        """Each further scaler gets `ratio` times the scale of the one before."""
        for index, optimizer in enumerate(filter(is_dynamic, self._optimizers)):
            optimizer.dynamic_scale.assign(scale * ratio**index)
            self._optimizers_are_used = True

    def reset_optimizers(self, loss_scale: float | None = None) -> None:
        if self._optimizers_are_used:
            for variable, value in self._optimizer_start:
                variable.assign(np.zeros(variable.shape, variable.dtype) if value is None else value)
        self._optimizers_are_used = True
        if loss_scale is not None:
            self.set_loss_scale(loss_scale)

    def undoing(self, steps: Container[int]) -> Callable[[int], None]:
        """Gives a `between` that takes back the updates of these steps, as a loss scaler that skips them would."""
        variables = [*self.weights.values(), *(variable for variable, _ in self._optimizer_start)]
        saved: list[np.ndarray] = []

        def between(taken: int) -> None:
            if taken - 1 in steps:
                for variable, value in zip(variables, saved, strict=True):
                    variable.assign(value)
            elif taken in steps:
                saved[:] = [np.array(variable.numpy()) for variable in variables]

        return between

    def _last_updates(self, schedule: Schedule, epochs: Epochs | None) -> set[int]:
        """Gives the steps at which an update that may be the last one begins, with any gradients that it adds up."""
        inner = (getattr(optimizer, "inner_optimizer", optimizer) for optimizer in self._optimizers)
        period = max((optimizer.gradient_accumulation_steps or 1 for optimizer in inner), default=1)
        return {max(step + 1 - period, 0) for step in (len(schedule) - 1, *(epochs.may_stop_after if epochs else ()))}

    def _note_start(self) -> None:
        # Most of an optimizer's state starts at zero, and needs no copy.
        starts = ((variable, value_of(variable)) for optimizer in self._optimizers for variable in optimizer.variables)
        self._optimizer_start = [(variable, value if value.any() else None) for variable, value in starts]

    def _empty_slots(self) -> None:
        """Nothing reads an optimizer's moments after a training. On a CPU they can share one array of zeros."""
        slots = [variable for variable, value in self._optimizer_start if value is None and variable.ndim]
        sizes = [math.prod(slot.shape) for slot in slots]
        zeros = backend.active().as_array(ops.zeros(max(sizes, default=0), "float32"))
        for slot, size in zip(slots, sizes, strict=True):
            slot.assign(ops.cast(backend.active().shared(zeros[:size].reshape(slot.shape)), slot.dtype))

    def _use(self, execution: Execution) -> None:
        model, framework, self.execution = self.model, backend.active(), execution
        with warnings.catch_warnings(action="ignore"):
            model.run_eagerly, model.jit_compile = execution == Execution.EAGER, execution == Execution.XLA
        if execution not in self._functions:
            with ExitStack() as hooks:
                if internals.overrides(model, "train_step"):
                    with_loss = partial(logging_a_loss, model, self.habits.loss_names)
                    hooks.enter_context(internals.replaced(model, "train_step", with_loss))
                hooks.enter_context(internals.replaced(model, "train_step", lambda s: framework.fresh_logs(model, s)))
                for step in ("train_step", "test_step"):
                    if self.feed.bare or self.feed.bare_validation:
                        hooks.enter_context(internals.replaced(model, step, _unwrapping))
                    if execution == Execution.UNFUSED:
                        hooks.enter_context(internals.replaced(model, step, framework.unfused))
                self._train_steps[execution] = model.train_step
                if execution == Execution.XLA:
                    quickened = partial(framework.quick_to_compile, model)
                    hooks.enter_context(internals.replaced(model, "train_step", quickened))
                model.make_train_function(force=True)
                model.make_test_function(force=True)
            predict = framework.unfused(model.predict_step) if execution == Execution.UNFUSED else model.predict_step
            self._predict_steps[execution] = _given_x_alone(predict)
            # PyTorch takes the step as the function is made, and the others as it is traced.
            stepping = model.predict_step if self.runs_own("predict") else self._predict_steps[execution]
            with internals.replaced(model, "predict_step", lambda _: stepping):
                model.make_predict_function(force=True)
            if self.feed.trains:
                self._tap.attach()
            self._functions[execution] = model.train_function, model.test_function, model.predict_function
        model.train_function, model.test_function, model.predict_function = self._functions[execution]


def _given_x_alone(predict_step: Function) -> Function:
    """From a dataset the step gets `(x,)`, but from the arrays that users give `predict` it gets `x`."""
    return lambda *args: predict_step(*args[:-1], keras.utils.pack_x_y_sample_weight(args[-1][0]))


def _unwrapping(step: Function) -> Function:
    """Hands the step a lone `x` as `fit` does: itself, and not `(x,)`."""
    return lambda *args: step(*args[:-1], args[-1][0] if len(args[-1]) == 1 else args[-1])
