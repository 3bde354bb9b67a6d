"""A script as a subject. Each build is one run of it, which makes its own data too."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import keras

from mpexp.backend import Device
from mpexp.data.dataset import Dataset
from mpexp.engine.subject import Batch, PipelineLayer
from mpexp.evidence import State
from mpexp.keras_support import internals
from mpexp.keras_support.building import Builder, Construction
from mpexp.keras_support.paths import layer_paths, note_data_layers, pinnable_paths
from mpexp.script.calls import Call, call_of
from mpexp.script.programs import ScriptProgram
from mpexp.settings import Execution, Policy, Training
from mpexp.subject.keras_subject import KerasSubject
from mpexp.subject.runner import Runner
from mpexp.training.feed import Feed


class ScriptSubject(KerasSubject):
    """The script's first run is the reference, so a pass takes two runs."""

    def __init__(
        self,
        program: ScriptProgram,
        build: Builder,
        data_of: Callable[[Call], Dataset],
        training: Training,
        device: Device,
        **options: Any,
    ) -> None:
        self._data_of, self._called = data_of, program.called
        with internals.noting_calls(self._called):
            super().__init__(
                build, data_of(program.call), training, device, program=program, rehearsal=program.first, **options
            )
        note_data_layers(program.first.model, self._data_layers)
        self.origin = program.place
        self.is_before_training = program.script.call == 1 and program.call.method == "fit"

    @cached_property
    def _data_layers(self) -> list[keras.Layer]:
        return layers_in_the_pipeline(self.rehearsal.model, self._called)

    def pipeline(self) -> "Pipeline | None":
        return Pipeline(self, self._data_layers) if self._data_layers else None

    def feed_of(self, model: keras.Model, policy: Policy) -> Feed:
        """Reads the data of the run that built the model."""
        with internals.global_policy(policy.keras_name):
            feed = Feed(self._data_of(call_of(model)), self.training, self.trains, self.feed.method)
        feed.prepare(self.reference.model)
        feed.schedule = feed.schedule.first(len(self.schedule))
        return feed

    def feed_with(self, policy: Policy, wide: Sequence[keras.Layer]) -> Feed:
        """Runs the script again, with these layers of the first run in float32."""
        keras.utils.set_random_seed(int(self.training.seed))
        return self.feed_of(Construction(policy, self.rehearsal, wide).run(self._build), policy)

    def trained_on(self, feed: Feed, start: State, mode: Execution) -> dict[str, float]:
        own, self.feed = self.feed, feed
        self.reference.feed = feed
        try:
            return self.train(self.reference, start, mode).metrics
        finally:
            self.feed = self.reference.feed = own


def layers_in_the_pipeline(model: keras.Model, called: Sequence[keras.Layer]) -> list[keras.Layer]:
    """Gives those of the layers that were called on data which neither are nor hold a part of the model."""
    parts = {id(model), *map(id, pinnable_paths(model).values())}
    return [layer for layer in called if parts.isdisjoint(map(id, (layer, *layer_paths(layer).values())))]


class Pipeline:
    """`mpexp.engine.subject` describes each method."""

    def __init__(self, subject: ScriptSubject, layers: list[keras.Layer]) -> None:
        self._subject, self._layers = subject, layers
        origins = (subject.rehearsal.origins.get(id(layer)) for layer in layers)
        self.layers = [
            PipelineLayer(type(layer).__name__, origin and origin.line)
            for layer, origin in zip(layers, origins, strict=True)
        ]

    def data_of(self, candidate: Runner, policy: Policy) -> Feed:
        return self._subject.feed_of(candidate.model, policy)

    def data_with(self, policy: Policy, narrow: int | None) -> Feed:
        return self._subject.feed_with(policy, [layer for index, layer in enumerate(self._layers) if index != narrow])

    def batches(self, data: Feed) -> list[Batch]:
        return [*data.schedule.batches, *data.validation]

    def train_reference(self, data: Feed, start: State, mode: Execution) -> dict[str, float]:
        return self._subject.trained_on(data, start, mode)
