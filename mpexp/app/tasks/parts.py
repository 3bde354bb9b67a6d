"""A job's model, with the configured optimizer, schedule and metrics, and its callbacks."""

import operator
from collections.abc import Iterable
from typing import Any

import keras

from mpexp.app.config.effects import is_under, warn_unused_keys
from mpexp.app.config.fingerprint import digest
from mpexp.app.config.flattening import flatten
from mpexp.app.config.request import CONSTANT, changed_keys, key_of, run_params
from mpexp.app.config.targets import bind, made
from mpexp.app.tasks.job import Job
from mpexp.app.tasks.metrics import adding_metrics, configured_metrics
from mpexp.backend.gradients import optimizers_of
from mpexp.data.dataset import Dataset
from mpexp.data.splits import is_stream
from mpexp.errors import MpexpError, tolerated
from mpexp.keras_support import internals
from mpexp.keras_support.objectives import loss_description, metric_directions
from mpexp.monitor import PrecisionMonitor
from mpexp.parts.sources import is_preset
from mpexp.reports import messages
from mpexp.script import arguments
from mpexp.script.calls import Call, call_of
from mpexp.sweeps.ranking import require_direction
from mpexp.training.epochs import monitored

CUSTOM = "mpexp.models.custom.custom"
COMPILED = "the model comes compiled with its own optimizer. Change that in the builder, or leave compile out of it"


class Parts:
    def __init__(self, job: Job, dataset: Dataset) -> None:
        self._job, self._request, self._dataset = job, job.request, dataset
        self._settled = False
        self._call: Call | None = None
        """A script's call of `fit` on the first model, whose callbacks may hold that model."""
        self.steps: int | None = None
        """The number of steps in the whole run, which a learning-rate schedule needs."""

    def model(self) -> keras.Model:
        """Builds the model. The first build also shows which keys have no effect."""
        optimizer, script = self._optimizer(), self._job.script
        # With class weights, a weighted metric would no longer be what its name says.
        with adding_metrics(self._request, weighted=not (script or self._dataset.class_weight)):
            model = script.build() if script else self._request.call("model", self._dataset, optimizer)
        if isinstance(model, keras.Model):
            self.settle(model, optimizer)
        return model

    def settle(self, model: keras.Model, configured: keras.Optimizer | None = None) -> None:
        """Takes note of the first model."""
        if not self._settled:
            self._settled, self._call = True, call_of(model) if self._job.script else None
            self._settle(model, configured)

    def callbacks(self) -> list[keras.callbacks.Callback]:
        configured = self._request.composed.get("callbacks") or {}
        callbacks = [self._callback(f"callbacks.{name}", node) for name, node in configured.items() if node is not None]
        of_the_script = arguments.callbacks_of if self._request.config.task == "train" else arguments.steering_callbacks
        return [*of_the_script(self._call), *callbacks] if self._call else callbacks

    def monitor_and_callbacks(self) -> tuple[PrecisionMonitor, list[keras.callbacks.Callback]]:
        """Gives a training's monitor and its other callbacks.

        A monitor among the callbacks keeps its own options, and gains those of `monitor`.
        """
        callbacks, options = self.callbacks(), self._request.config.monitor
        monitor = next((one for one in callbacks if isinstance(one, PrecisionMonitor)), PrecisionMonitor())
        monitor.per_layer |= options.per_layer
        monitor.headroom |= options.headroom or options.per_layer
        monitor.keeps_unsaved = True
        if options.incidents and monitor.incident_dir is None:
            monitor.incident_dir = self._job.folder / "incidents"
        return monitor, [one for one in callbacks if not isinstance(one, PrecisionMonitor)]

    def warn_of_unlogged_metrics(self, logs: Iterable[str]) -> None:
        """A step of the model's own decides which of the compiled metrics it computes."""
        logged = " ".join(logs).replace("_", "").lower()
        for name in (getattr(metric, "name", metric) for metric in configured_metrics(self._request)):
            if name.replace("_", "").lower() not in logged:
                messages.warn_once(f"train.metrics has no effect: the model's own step does not log {name}.")

    def _callback(self, key: str, node: Any) -> keras.callbacks.Callback:
        callback = made(key, bind(key, node))
        if not isinstance(callback, keras.callbacks.Callback):
            raise MpexpError(f"{key} is a {type(callback).__name__}. Its _target_ must give a Keras callback.")
        name = monitored(callback) or ""
        if name.startswith("val_") and self._dataset.validation is None:
            raise MpexpError(
                f"{key} monitors {name}, and the data has no validation part. Add one, or set {key}.monitor=loss."
            )
        return callback

    def _optimizer(self) -> keras.Optimizer:
        request, changes = self._request, {}
        if request.params.get("schedule._target_", CONSTANT) != CONSTANT:
            peak = request.resolved["optimizer"].get("learning_rate")
            if not isinstance(peak, int | float):
                raise MpexpError("A schedule peaks at optimizer.learning_rate, so give that a number.")
            changes["learning_rate"] = made("schedule", bind("schedule", request.composed.schedule), peak, self.steps)
        return made("optimizer", bind("optimizer", request.composed.optimizer), **changes)

    def _settle(self, model: keras.Model, configured: keras.Optimizer | None) -> None:
        job, request = self._job, self._request
        unused = {f"dataset.{name}": reason for name, reason in self._dataset.unused.items()}
        parts = [part for part in (self._dataset.train, self._dataset.validation) if part is not None]
        if all(map(is_stream, parts)) and "${train.batch_size}" not in "".join(request.written.values()):
            unused["train.batch_size"] = "the data comes in batches already"
        if is_stream(parts[0]) and not isinstance(parts[0], keras.utils.PyDataset):
            unused["train.shuffle"] = "such a stream comes in its own order"
        options = request.resolved["model"]
        if options["_target_"] == CUSTOM and not options["source"].lower().endswith(".keras"):
            unused["model.module"] = "only a .keras file needs it"
        if options["_target_"] == CUSTOM and not is_preset(options["source"]):
            unused["model.task"] = "only a preset needs it"
        optimizers = [getattr(one, "inner_optimizer", one) for one in optimizers_of(model)]
        compiled_params = {}
        if (
            request.config.task != "scan"
            and model.compiled
            and not any(self._is(one, configured) for one in optimizers)
        ):
            unused |= dict.fromkeys(("optimizer", "schedule", "model.loss"), COMPILED)
            compiled_params = _described(optimizers)
        job.params = {key: value for key, value in job.params.items() if not is_under(key, unused)} | compiled_params
        job.run.set_params(run_params(job.params))
        job.directions, job.loss = metric_directions(model), digest(loss_description(model))[:12]
        if job.launch.sweep_id and request.config.task != "scan":
            require_direction(request.config.rank.metric, request.config.rank.mode, [job.directions])
        given = [*map(key_of, job.overrides), *changed_keys(request)]
        warn_unused_keys(unused, given, job.launch.swept, request.written)
        for callback in self.callbacks() if request.config.task != "scan" else ():
            sets_rate = isinstance(callback, keras.callbacks.ReduceLROnPlateau | keras.callbacks.LearningRateScheduler)
            if sets_rate and any(map(internals.has_schedule, optimizers)):
                raise MpexpError(
                    f"{type(callback).__name__} cannot change a learning rate that follows a schedule. Leave one out."
                )

    def _is(self, optimizer: keras.Optimizer, configured: keras.Optimizer | None) -> bool:
        """Tells whether `optimizer` counts as the configured one.

        A `_target_` is handed the optimizer, and may make its own after it.
        """
        if self._job.script or configured is None:
            return False
        handed = self._request.resolved["model"]["_target_"] != CUSTOM
        rates = (_config_of(one).get("learning_rate") for one in (optimizer, configured))
        return optimizer is configured or (handed and operator.eq(*rates))


def _config_of(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Gives the optimizer's config, which is empty if it cannot give one, as when a schedule has no `get_config`."""
    with tolerated():
        return optimizer.get_config()
    return {}


def _described(optimizers: list[keras.Optimizer]) -> dict[str, str]:
    """Describes the optimizers as MLflow params. If there are several, each goes under its number."""
    params = {"optimizer": ",".join(type(one).__name__.lower() for one in optimizers)}
    for index, optimizer in enumerate(optimizers):
        # A rate is kept in float32, and comes back as 0.05000000074505806.
        config = {
            name: float(f"{value:.7g}") if isinstance(value, float) else value
            for name, value in _config_of(optimizer).items()
            if value is not None and name != "name"
        }
        params |= flatten(config, f"optimizer.{index}" if len(optimizers) > 1 else "optimizer")
    return params
