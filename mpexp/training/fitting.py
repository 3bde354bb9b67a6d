"""One training under a policy: the model's own `fit`, watched and checkpointed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras

from mpexp import backend
from mpexp.backend.gradients import optimizers_of
from mpexp.data.dataset import Dataset
from mpexp.data.splits import is_stream
from mpexp.errors import MpexpError, raise_if_out_of_memory
from mpexp.formats.finiteness import breaks_loss, spoilt_weights, with_infinities
from mpexp.keras_support import internals
from mpexp.keras_support.building import Builder, Construction, check_pins, execution_of, preserved_random_state
from mpexp.keras_support.paths import variable_paths
from mpexp.keras_support.quantization import require_quantized
from mpexp.monitor import PrecisionMonitor
from mpexp.report import Finding
from mpexp.settings import Execution, Policy, Training
from mpexp.training.checkpointing import Checkpointer, CheckpointOptions
from mpexp.training.epochs import Logs, as_validation
from mpexp.training.first_call import call_once, require_compiled
from mpexp.training.indexed import IndexedBatches
from mpexp.training.resuming import Resumer, Resumption
from mpexp.training.states import state_of
from mpexp.training.step_loss import logging_a_loss
from mpexp.training.streams import Stream, open_streams
from mpexp.training.training_state import ResumableObserver, TrainingState


@dataclass(frozen=True)
class Fitted:
    metrics: Logs
    """The last epoch's logs. Those of validation are of the weights as they end."""
    epochs: list[Logs]
    """The logs of the epochs, each with its `epoch`, from 1, and its last `step`, from 0."""
    failure: Finding | None
    good_steps: int
    """How many steps were taken before the one that stopped the training, or else in all."""
    execution: Execution
    has_sound_weights: bool = False
    """Whether every step ran, and left finite weights."""


class Fitting:
    """Reads a first batch. Use it inside `isolated`."""

    def __init__(self, dataset: Dataset, training: Training, shuffle: bool) -> None:
        self._dataset, self._training, self._shuffle = dataset, training, shuffle
        self.train, self.validation = open_streams(dataset, training, shuffle)
        self.steps = self.train.length and self.train.length * training.epochs

    @contextmanager
    def on_every_device(self, device: backend.Device) -> Iterator[int]:
        """Build and fit inside it. Gives the number of devices."""
        with backend.active().on_every_device(device.kind) as count:
            for stream in filter(None, (self.train, self.validation) if count > 1 else ()):
                stream.require_divisible(self._training.batch_size, count if backend.active().splits_evenly else 1)
            yield count

    def build(self, build: Builder, policy: Policy) -> keras.Model:
        keras.utils.set_random_seed(self._training.seed)
        model = Construction(policy).run(build)
        require_compiled(model)
        if self._training.execution != Execution.AUTO:
            mode = backend.require_execution(self._training.execution, model)
            model.run_eagerly, model.jit_compile = mode == Execution.EAGER, mode == Execution.XLA
        self._unseeded = keras.random.SeedGenerator(self._training.seed % 2**31)
        internals.use_for_unseeded_draws(self._unseeded)
        try:
            call_once(model, self.train.first, [one.known for one in (self.train, self.validation) if one])
        except MpexpError:
            raise
        except Exception:
            # It may need its own `fit` to prepare the data, or XLA for a kernel. If it cannot run, `fit` says why.
            pass
        if model.built:
            check_pins(policy, model)
            if policy.precision.quantization:
                require_quantized(model, policy.precision.quantization)
        self._infinite_on_purpose = with_infinities(state_of(variable_paths(model)))
        return model

    def state(
        self,
        model: keras.Model,
        monitor: PrecisionMonitor,
        callbacks: list[keras.callbacks.Callback],
        observer: ResumableObserver,
    ) -> TrainingState:
        return TrainingState(model, self._unseeded, monitor, callbacks, observer)

    def fit(
        self, model: keras.Model, state: TrainingState, options: CheckpointOptions, resumption: Resumption | None = None
    ) -> Fitted:
        self._run_fit(model, state, options, resumption)
        watcher, held_out = state.watcher, self.validation
        metrics = {
            name: value for name, value in watcher.epochs[-1].items() if name not in ("epoch", "step", "learning_rate")
        }
        if not watcher.failure and held_out:
            # A callback may have gone back to the best weights, and an optimizer to their moving average.
            averages = any(getattr(one, "inner_optimizer", one).use_ema for one in optimizers_of(model))
            if state.callbacks or averages or (resumption and resumption.changed):
                arguments = held_out.arguments(self._training.batch_size)
                logs = model.evaluate(
                    arguments.pop("x"), **arguments, steps=held_out.steps, return_dict=True, verbose=0
                )
                metrics |= as_validation(logs)
            if self._dataset.score:
                metrics |= self._dataset.score(model)
        if watcher.failure:
            return Fitted(metrics, watcher.epochs, watcher.failure, watcher.steps - 1, execution_of(model))
        if metrics["skipped_steps"] >= watcher.steps:
            failure = Finding("skipped_steps", "fail", "The loss scaler skipped every step, so nothing was learnt.")
            return Fitted(metrics, watcher.epochs, failure, 0, execution_of(model))
        spoilt = spoilt_weights(state_of(variable_paths(model)), self._infinite_on_purpose)
        if spoilt:
            where, _, name = spoilt[0].rpartition("/")
            failure = Finding("finite_weights", "fail", f"The weight {name} is not finite.", where=where)
            return Fitted(metrics, watcher.epochs, failure, watcher.steps - 1, execution_of(model))
        is_finite = not breaks_loss(metrics.get("val_loss", 0))
        not_finite = None if is_finite else Finding("finite_loss", "fail", "The validation loss is not finite.")
        return Fitted(metrics, watcher.epochs, not_finite, watcher.steps, execution_of(model), has_sound_weights=True)

    def _run_fit(
        self, model: keras.Model, state: TrainingState, options: CheckpointOptions, resumption: Resumption | None
    ) -> None:
        train, held_out, epochs = self.train, self.validation, self._training.epochs
        has_own_fit = internals.overrides(model, "fit")
        if has_own_fit and train.as_given:
            train = replace(train, data=train.as_given)
        checkpointer = Checkpointer(options, state)
        callbacks = [_Positions(train, state), state.monitor, *state.callbacks, state.watcher, checkpointer]
        arguments = train.arguments(self._training.batch_size) | {
            "steps_per_epoch": train.steps,
            "class_weight": self._dataset.class_weight,
            "validation_data": held_out and held_out.data,
            "validation_steps": held_out and held_out.steps,
            "shuffle": self._shuffle and train.can_shuffle,
        }
        if held_out and not is_stream(held_out.data) and is_stream(train.data):
            arguments["validation_batch_size"] = self._training.batch_size
        if isinstance(train.data, IndexedBatches) and not has_own_fit:
            direct = not internals.has_strategy(model)
            arguments["x"] = internals.PackedBatches(train.data, arguments.pop("class_weight"), direct)
        with ExitStack() as ending:
            if internals.overrides(model, "train_step"):
                ending.enter_context(internals.replaced(model, "train_step", partial(logging_a_loss, model, ())))
            if resumption:
                resumer = Resumer(resumption, state, checkpointer, options, (train, held_out))
                ending.callback(resumer.close)
                callbacks.append(resumer)
                arguments["initial_epoch"] = resumer.first_epoch(epochs)
            given = {name: value for name, value in arguments.items() if value is not None}
            model.fit(given.pop("x"), **given, epochs=epochs, callbacks=callbacks, verbose=0)


class _Positions(keras.callbacks.Callback):
    """Goes first: it moves the data to each epoch, and sees each step's logs as the step returned them."""

    def __init__(self, train: Stream, state: TrainingState) -> None:
        super().__init__()
        self._data, self._state = train.data, state

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if isinstance(self._data, IndexedBatches):
            self._data.begin(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._state.step_logs = dict(logs)


@contextmanager
def isolated(device: backend.Device) -> Iterator[None]:
    """Puts back the random streams afterwards. A GPU computes as it does in a plain `fit`, with TensorFloat-32."""
    placed = backend.active().running_on(device.kind)
    with preserved_random_state(), backend.preserved_seeds(), internals.audit_scope(), placed:
        try:
            yield
        except Exception as error:
            raise_if_out_of_memory(error, "The training ran out of memory.")
            raise
