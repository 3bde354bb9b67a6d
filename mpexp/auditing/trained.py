"""Scans the weights that a training ended with, on a bounded sample of its data."""

import math
import warnings
from dataclasses import replace

import keras

from mpexp.auditing.incidents import state_in_order
from mpexp.auditing.procedure import run_audit
from mpexp.backend import Device
from mpexp.checks import Predictions
from mpexp.checks.check import select
from mpexp.data.dataset import Dataset
from mpexp.engine.progress import Progress
from mpexp.errors import summarise
from mpexp.evidence import State
from mpexp.keras_support.building import Builder
from mpexp.keras_support.paths import layer_paths, recurrent_paths, variable_paths
from mpexp.report import Report
from mpexp.settings import Policy, Training
from mpexp.subject.keras_subject import KerasSubject
from mpexp.subject.runner import Runner
from mpexp.training.fitting import Fitting
from mpexp.training.sample import BATCHES
from mpexp.training.states import state_of

CHECKS = ("layer_error", "predictions", "finite_forward")
"""Those that find a wrong result. The others are about the worth of a policy, which the user has chosen."""
ONLY_FINITE = Predictions(limit=math.inf, gross=math.inf, disagreement=math.inf, divergence=math.inf)
"""So is the distance from float32 at which a coarse format predicts."""


class TrainedScan:
    def __init__(
        self, build: Builder, model: keras.Model, policy: Policy, fitting: Fitting, training: Training, device: Device
    ) -> None:
        self._build, self._policy, self._fitting, self._device = build, policy, fitting, device
        self._training = replace(training, epochs=1, steps_per_epoch=None)
        self._layers = list(layer_paths(model))
        self._state = state_of(variable_paths(model) | recurrent_paths(model))

    def run(self, progress: Progress) -> Report:
        """Scans both kinds of rows. A failure comes with its repair."""
        validation = self._fitting.validation
        return self._scan(validation and validation.sample(), True, progress)

    def passes_on_training_rows(self, progress: Progress) -> bool:
        """Call it after a failure. That failure stands whatever happens here."""
        if self._fitting.validation is None:
            return False
        try:
            return self._scan(None, False, progress).passed
        except Exception as error:
            warnings.warn(f"The training rows could not be scanned alone. {summarise(error)}", stacklevel=2)
            return False

    def _scan(self, validation: object, repair: bool, progress: Progress) -> Report:
        dataset = Dataset(self._fitting.train.sample(), validation, steps_per_epoch=BATCHES, validation_steps=BATCHES)
        trainer = _AtTrainedWeights(self._build, dataset, self._training, self._device, self._layers, self._state)
        checks = select([*CHECKS, ONLY_FINITE] if self._policy.precision.is_coarse else CHECKS)
        return run_audit(trainer, self._policy, checks, repair, progress)


class _AtTrainedWeights(KerasSubject):
    def __init__(
        self, build: Builder, dataset: Dataset, training: Training, device: Device, layers: list[str], state: State
    ) -> None:
        super().__init__(build, dataset, training, device, trains=False)
        self._layers, self._state = layers, state

    def _first_state(self, fresh: Runner) -> State:
        return state_in_order(fresh, self._layers, self._state)
