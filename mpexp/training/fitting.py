"""One training under a policy: the model's own `fit`, watched and checkpointed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.backend.gradients import optimizers_of
from mpexp.data.dataset import Dataset
from mpexp.errors import DataError, MpexpError, raise_if_out_of_memory
from mpexp.keras_support import internals
from mpexp.keras_support.building import Builder, Construction, check_pins, execution_of, preserved_random_state
from mpexp.keras_support.float8 import require_quantized
from mpexp.keras_support.logs import logged_loss, loss_names
from mpexp.keras_support.paths import layer_paths
from mpexp.monitor import PrecisionMonitor
from mpexp.report import Finding
from mpexp.settings import MONITORED, Execution, Policy, Training
from mpexp.training.batches import is_stream
from mpexp.training.epochs import Logs, as_validation, learning_rate, numbers, require_monitored
from mpexp.training.first_call import call_once, require_compiled
from mpexp.training.progress import Observer
from mpexp.training.resuming import Checkpointer, Keeping
from mpexp.training.runner import state_of
from mpexp.training.streams import Stream, open_streams

AUDIT_IT = "The same command with task=audit tells whether the precision is the cause, and which layer."


@dataclass(frozen=True)
class Fitted:
    metrics: Logs
    """The last epoch's logs. Those of validation are of the weights as they end."""
    epochs: list[Logs]
    """Each with its `epoch`, from 1, and its last `step`, from 0."""
    findings: tuple[Finding, ...]
    execution: Execution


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
            if policy.name == "float8":
                require_quantized(model)
        return model

    def fit(
        self,
        model: keras.Model,
        monitor: PrecisionMonitor,
        callbacks: list[keras.callbacks.Callback],
        keeping: Keeping,
        observer: Observer,
    ) -> Fitted:
        watcher, training, held_out = Watcher(callbacks, observer), self._training, self.validation
        others = [monitor, *callbacks, watcher]
        options = {
            "steps_per_epoch": self.train.steps,
            "class_weight": self._dataset.class_weight,
            "validation_data": held_out and held_out.data,
            "validation_steps": held_out and held_out.steps,
        }
        train = self._reshuffled(model)
        if held_out and not is_stream(held_out.data) and is_stream(train.data):
            options["validation_batch_size"] = training.batch_size
        checkpointer = Checkpointer(keeping, others, self._unseeded, lambda: not watcher.failure)
        self._call(
            model.fit,
            train,
            **{key: value for key, value in options.items() if value is not None},
            epochs=training.epochs,
            initial_epoch=keeping.first_epoch(training.epochs),
            shuffle=self._shuffle and train.can_shuffle,
            callbacks=[*others, checkpointer],
        )
        metrics = {
            name: value for name, value in watcher.epochs[-1].items() if name not in ("epoch", "step", "learning_rate")
        }
        if not watcher.failure:
            # A callback may have gone back to the best weights, and an optimizer to their moving average.
            averages = any(getattr(one, "inner_optimizer", one).use_ema for one in optimizers_of(model))
            if held_out and (callbacks or averages):
                metrics |= as_validation(self._call(model.evaluate, held_out, steps=held_out.steps, return_dict=True))
            if held_out and self._dataset.score:
                metrics |= self._dataset.score(model)
        failure = watcher.failure or _final_failure(model, metrics, watcher.steps)
        passed = Finding("finite_loss", "pass", "Every loss and every weight is finite.")
        return Fitted(metrics, watcher.epochs, (failure or passed,), execution_of(model))

    def _reshuffled(self, model: keras.Model) -> Stream:
        """A model with a `fit` of its own gets its arrays as they were given."""
        train, training = self.train, self._training
        if not self._shuffle or is_stream(train.data) or internals.overrides(model, "fit"):
            return train
        arrays = train.known[0] if train.bare else train.known
        batches = backend.active().reshuffling(arrays, training.batch_size, training.seed)
        return train if batches is None else replace(train, data=batches)

    def _call(self, method: Callable[..., Any], stream: Stream, **options: Any) -> Any:
        arguments = stream.arguments(self._training.batch_size)
        return method(arguments.pop("x"), **arguments, **options, verbose=0)


class Watcher(keras.callbacks.Callback):
    """Tells the observer of steps and epochs, and stops a training that is lost. A checkpoint keeps its counts."""

    def __init__(self, callbacks: list[keras.callbacks.Callback], observer: Observer) -> None:
        super().__init__()
        self._callbacks, self._observer = tuple(callbacks), observer
        self.epochs: list[Logs] = []
        self.steps = self._steps_before = 0
        self.failure: Finding | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._rate = learning_rate(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps, loss = self._steps_before + batch + 1, logged_loss(logs)
        watched = {name: value for name, value in logs.items() if name.partition("/")[0] in MONITORED}
        self._observer.step(self.steps - 1, {"loss": loss, **watched})
        if not math.isfinite(loss):
            self._fail("finite_loss", f"The loss is not finite at step {self.steps - 1:,}.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.steps == self._steps_before:
            raise DataError(f"The data ran out before epoch {epoch + 1}. Repeat it, or lower train.epochs.")
        require_monitored(self._callbacks, logs)
        held_out = {name.removeprefix("val_"): value for name, value in logs.items() if name.startswith("val_")}
        own = {name: value for name, value in logs.items() if not name.startswith("val_")}
        logs = numbers(logs) | {"loss": logged_loss(own)} | (as_validation(held_out) if loss_names(held_out) else {})
        skipped = logs["skipped_steps"] - (self.epochs[-1]["skipped_steps"] if self.epochs else 0)
        if skipped >= self.steps - self._steps_before and logs["loss_scale"] < 1:
            self._fail("skipped_steps", f"No gradient of epoch {epoch + 1} was finite, at any loss scale.")
        self.epochs.append({"epoch": epoch + 1, "step": self.steps - 1, **self._rate, **logs})
        self._steps_before = self.steps
        self._observer.epoch(self.steps - 1, self.epochs[-1])

    def _fail(self, check: str, message: str) -> None:
        self.failure = self.failure or Finding(check, "fail", f"{message} {AUDIT_IT}")
        self.model.stop_training = True


def _final_failure(model: keras.Model, metrics: Logs, steps: int) -> Finding | None:
    if metrics["skipped_steps"] >= steps:
        return Finding(
            "skipped_steps", "fail", f"The loss scaler skipped every step, so nothing was learnt. {AUDIT_IT}"
        )
    if not math.isfinite(metrics.get("val_loss", 0)):
        return Finding("finite_loss", "fail", f"The validation loss is not finite. {AUDIT_IT}")
    for where, layer in {model.name: model, **layer_paths(model)}.items():
        weights = {one.name: one for one in internals.own_variables(layer) if keras.backend.is_float_dtype(one.dtype)}
        for name, value in state_of(weights).items():
            # A constant may be infinite on purpose, as in a mask.
            if np.isnan(value).any() or (weights[name].trainable and np.isinf(value).any()):
                return Finding("finite_weights", "fail", f"The weight {name} is not finite. {AUDIT_IT}", where=where)
    return None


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
