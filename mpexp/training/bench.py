"""Builds the float32 reference and its candidates, and trains them from the same weights on the same batches."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import tree

from mpexp import backend, keras_internals
from mpexp.backend import Device
from mpexp.building import Builder, Construction, check_pins
from mpexp.data.dataset import Dataset
from mpexp.errors import ModelError
from mpexp.evidence import Run, State
from mpexp.paths import layer_paths
from mpexp.progress import Observer, Silent
from mpexp.settings import FLOAT32, Policy, Training
from mpexp.training.batches import Schedule, make_batches
from mpexp.training.refusals import require_known_labels, require_new
from mpexp.training.trainee import Trainee

_compiled: dict[str, dict[Policy, Trainee]] = {}
"""The latest configuration's models, so that the seeds of a sweep compile once."""


class Bench:
    def __init__(
        self, build: Builder, dataset: Dataset, training: Training, device: Device, reuse_key: str | None
    ) -> None:
        self._build, self._dataset, self._reuse_key = build, dataset, reuse_key
        self.training, self.device = training, device
        batches = make_batches(dataset.train, training.batch_size, training.seed)
        self.schedule = Schedule(batches, training.epochs * len(batches), training.seed, dataset.augment)
        held_out = dataset.validation
        self.validation = [] if held_out is None else make_batches(held_out, training.batch_size, training.seed)
        self._trainees: dict[Policy, Trainee] = {}

    @cached_property
    def _first_build(self) -> tuple[Trainee, State, dict[Any, str]]:
        construction = Construction(FLOAT32)
        model = self._construct(construction)
        paths = {construction.identities[id(layer)]: path for path, layer in layer_paths(model).items()}
        paths[construction.identities[id(model)]] = model.name
        fresh = Trainee(model)
        if self._reuse_key is not None:
            # The seed may enter only through variables and data, so everything else the model holds must be equal.
            key = self._reuse_key + json.dumps(keras.saving.serialize_keras_object(model), default=repr)
            self._trainees = _compiled.get(key, {})
            _compiled.clear()
            _compiled[key] = self._trainees
        return self._trainees.setdefault(FLOAT32, fresh), fresh.state(), paths

    @property
    def reference(self) -> Trainee:
        return self._first_build[0]

    def check_pins(self, policy: Policy) -> None:
        check_pins(policy, self.reference.model)

    def path_finder(self, construction: Construction) -> Callable[[keras.Layer], str | None]:
        """Names a candidate's layer after its float32 twin, which works even if the build never finished."""
        return lambda layer: self._first_build[2].get(construction.identities.get(id(layer)))

    def candidate(self, construction: Construction) -> Trainee:
        policy = construction.policy
        if policy in self._trainees:
            return self._trainees[policy]
        trainee = Trainee(self._construct(construction))
        if self._reuse_key is not None and not policy.keep_float32:
            self._trainees[policy] = trainee
        return trainee

    def train_baseline(self, observer: Observer) -> Run:
        reference, start, _ = self._first_build
        *hopes, last_resort = self._executions()
        for execution in hopes:
            counting = _Counting(observer)
            try:
                return self.train(reference, start, execution, counting)
            except Exception:
                if counting.steps:
                    raise
        return self.train(reference, start, last_resort, observer)

    def train(
        self,
        trainee: Trainee,
        start: State,
        execution: str,
        observer: Observer | None = None,
        loss_scale: float | None = None,
    ) -> Run:
        """Trains and scores. An observed run is one for the record, and also gets the dataset's own metrics."""
        on_gpu = self.device.kind == "gpu"
        if on_gpu:
            backend.active().take_peak_memory()
        run = trainee.train(self.schedule, start, execution, observer or Silent(), loss_scale)
        metrics = dict(run.metrics)
        if on_gpu and (peak := backend.active().take_peak_memory()):
            metrics["peak_memory_bytes"] = peak
        if not keras_internals.can_evaluate(trainee.model):
            return replace(run, metrics=metrics)
        own, batch_losses = self._evaluate(trainee, run, execution)
        rescored, reference_losses = own, batch_losses
        if trainee is not self.reference:
            plain = self.reference.execution if execution == "unfused" else execution
            rescored, reference_losses = self._evaluate(self.reference, run, plain)
        metrics |= own | {"rescored_loss": rescored["inference_loss"]}
        if self.validation:
            metrics["val_rescored_loss"] = rescored["val_loss"]
            if observer and self._dataset.score:
                metrics |= self._dataset.score(trainee.model)
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(batch_losses - reference_losses), nan=np.inf, posinf=np.inf)
        return replace(run, metrics=metrics, worst_batch=int(gaps.argmax()))

    def _evaluate(self, trainee: Trainee, run: Run, execution: str) -> tuple[dict[str, float], np.ndarray]:
        trainee.load(run.final_state, self.training.seed)
        seen = trainee.evaluate(self.schedule.batches, execution)
        if not self.validation:
            return {"inference_loss": seen.logs["loss"]}, seen.batch_losses
        held_out = trainee.evaluate(self.validation, execution)
        metrics = {f"val_{name}": value for name, value in held_out.logs.items()}
        if accuracies := [value for name, value in held_out.logs.items() if name.endswith(("accuracy", "acc"))]:
            metrics.setdefault("val_accuracy", accuracies[0])
        return {"inference_loss": seen.logs["loss"], **metrics}, np.r_[seen.batch_losses, held_out.batch_losses]

    def _executions(self) -> list[str]:
        available, asked = backend.active().EXECUTIONS, self.training.execution
        if asked == "xla" and not self.reference.supports_xla:
            raise ModelError("The model has a layer that Keras cannot compile with XLA. Use train.execution=graph.")
        if asked != "auto":
            return [asked if asked in available else "xla"]
        modes = [mode for mode in available if mode != "xla" or self.reference.supports_xla]
        return modes if self.reference.prefers_eager or len(modes) == 1 else [mode for mode in modes if mode != "eager"]

    def _construct(self, construction: Construction) -> keras.Model:
        keras.utils.set_random_seed(int(self.training.seed))
        model = construction.run(self._build)
        if not model.compiled:
            raise ModelError("The model is not compiled. Call model.compile in the builder, or pass loss= to audit.")
        require_new(model, construction)
        # The first call creates whatever is still missing.
        batch = tree.map_structure(lambda a: None if a is None else keras.ops.convert_to_tensor(a), self.schedule[0])
        if keras_internals.has_call(model):
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
            outputs = model(x, training=False)
            if keras_internals.has_loss(model):
                try:
                    keras_internals.compute_loss(model, x, y, outputs, sample_weight, False)
                finally:
                    require_known_labels(model, outputs, [*self.schedule.batches, *self.validation])
        return model


class _Counting:
    """Tells a failure to compile from a failure during training."""

    def __init__(self, observer: Observer) -> None:
        self.begin, self._observer, self.steps = observer.begin, observer, 0

    def step(self, index: int, metrics: dict[str, float]) -> None:
        self.steps += 1
        self._observer.step(index, metrics)
