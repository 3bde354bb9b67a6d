"""The user's data as a model's step receives it, after whatever the model's own `fit` does to it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import accumulate, pairwise
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.data.dataset import Dataset
from mpexp.data.splits import is_stream
from mpexp.errors import ModelError
from mpexp.keras_support import internals
from mpexp.keras_support.building import preserved_random_state
from mpexp.settings import Training
from mpexp.training.batches import (
    PARTS,
    Batch,
    Epoch,
    parts_of,
    read_epoch,
    rows_of,
    take_rows,
    to_arrays,
    weigh_classes,
)
from mpexp.training.indexed import Schedule
from mpexp.training.methods import call_method, writes_text

Arguments = dict[str, Any]
"""The keyword arguments of `fit`."""


class _Reached(BaseException):
    """Stops a model's own method once it has called Keras's. Its own handlers do not catch this."""


class Feed:
    """Reads the data once. A model with a `fit` of its own, such as a keras-hub task, may then `prepare` it."""

    def __init__(self, dataset: Dataset, training: Training, trains: bool = True, method: str | None = None) -> None:
        """`method` is what a scan examines, if that is not `predict`."""
        self.method = None if method == "predict" else method
        self._writes_text: bool | None = None
        self._dataset, self._training, self.trains = dataset, training, trains
        self._method = "fit" if trains else "predict"
        self._steps = training.steps_per_epoch or dataset.steps_per_epoch
        self._key = "steps_per_epoch" if trains else "steps"
        self._given = self._read(dataset.train, self._steps, self._key)
        held_out = dataset.validation
        self._given_validation = None if held_out is None else self._read(held_out, *self._validation_steps)
        self.validation = self._given_validation.batches if self._given_validation else []
        self.bare_validation = bool(self._given_validation and self._given_validation.bare)
        self.prepared = False
        """Whether the model's own method changed the data, which must then not pass through it again."""
        self._hold(self._given, dataset.class_weight)

    def prepare(self, model: keras.Model) -> None:
        """Runs the model's own `fit`, or in a scan `predict`, up to Keras's. The first model's data serves all."""
        if self.method and self._writes_text is None:
            self._writes_text = writes_text(call_method(model, self.method, self.given[0][0]))
        if self.step_method or not internals.overrides(model, self._method):
            return
        held_out = None
        if self._given_validation and not self.prepared:
            held_out = self._reaching(model, self._arguments(self._dataset.validation, self._given_validation))
        given = self.arguments()
        reached = self._reaching(model, given)
        if not self.prepared and reached and any(reached.get(part) is not given.get(part) for part in PARTS):
            self.prepared = True
            epoch = self._read(_data_of(reached), self._steps, self._key)
            self._hold(self._labelled(epoch, self._dataset.train), reached.get("class_weight"))
            if self._given_validation and held_out:
                epoch = self._read(_data_of(held_out), *self._validation_steps)
                self.validation = self._labelled(epoch, self._dataset.validation).batches

    @property
    def given(self) -> list[Batch]:
        """The batches of the first part of the data, before the model prepared them."""
        return self._given.batches

    @property
    def step_method(self) -> str | None:
        """The method that takes the place of `predict`, since it gives numbers."""
        return None if self._writes_text else self.method

    @property
    def text_method(self) -> str | None:
        return self.method if self._writes_text else None

    @property
    def makes_floats(self) -> bool:
        """Tells whether the model's own method computed floating-point inputs, which a policy could change."""
        given, made = (keras.tree.flatten(epoch[0][0]) for epoch in (self._given.batches, self.schedule.batches))
        floats = [array for array in made if array is not None and array.dtype.kind == "f"]
        return any(not any(np.array_equal(array, other) for other in given) for array in floats)

    def arguments(self) -> Arguments:
        """Gives what the user would give the model's own method."""
        arguments = self._arguments(self._dataset.train, self._given)
        extras = {"steps_per_epoch": self._steps, "class_weight": self._dataset.class_weight}
        if not self.trains:
            extras = {"steps": self._steps}
        return arguments | {key: value for key, value in extras.items() if value is not None}

    def fit(self, model: keras.Model, data: Any, **options: Any) -> None:
        """Runs keras's `fit` on `data`, from inside the model's own if it has one, whose callbacks then act too."""
        if not internals.overrides(model, "fit"):
            model.fit(data, **options)
            return

        def on_data(fit: Callable[..., Any], reached: Arguments) -> Any:
            return fit(model, data, **options | {"callbacks": reached.get("callbacks") or options["callbacks"]})

        if not self._through_own(model, self.arguments() | options, on_data):
            raise ModelError("The model's fit never calls Keras's. Put what it does to a batch in its train_step.")

    @property
    def _validation_steps(self) -> tuple[int | None, str]:
        return self._dataset.validation_steps, "validation_steps"

    def _read(self, data: Any, steps: int | None, key: str) -> Epoch:
        framework = backend.active()
        with preserved_random_state(), ExitStack() as undo:
            undo.callback(framework.restore_stream, framework.stream_state())
            framework.reseed(self._training.seed)  # A DataLoader draws its order from that stream.
            return read_epoch(data, self._training.batch_size, self._training.seed, steps, key)

    def _labelled(self, prepared: Epoch, data: Any) -> Epoch:
        """Gives back the labels that `predict` does not take. They tell a scan whether the model has learnt."""
        if self.trains or is_stream(data) or len(prepared.batches[0]) > 1:
            return prepared
        labels, ends = to_arrays(parts_of(data))[1:], list(accumulate(map(rows_of, prepared.batches), initial=0))
        rows = (slice(start, end) for start, end in pairwise(ends))
        batches = [(*batch, *take_rows(labels, at)) for batch, at in zip(prepared.batches, rows, strict=True)]
        return Epoch(batches) if labels else prepared

    def _hold(self, epoch: Epoch, class_weight: Any) -> None:
        training, batches = self._training, weigh_classes(epoch.batches, class_weight)
        self.schedule = Schedule(batches, training.epochs * len(batches), training.seed, self._dataset.augment)
        self.bare = epoch.bare

    def _arguments(self, data: Any, read: Epoch) -> Arguments:
        if not is_stream(data):
            parts = dict(zip(PARTS if self.trains else PARTS[:1], parts_of(data), strict=False))
            return {**parts, "batch_size": self._training.batch_size}
        return {"x": _again(read) if isinstance(data, Iterator) else data}

    def _reaching(self, model: keras.Model, given: Arguments) -> Arguments | None:
        def stop(method: Callable[..., Any], reached: Arguments) -> None:
            raise _Reached(reached)

        try:
            self._through_own(model, given | {"verbose": 0}, stop)
        except _Reached as stopped:
            return stopped.args[0]
        return None

    def _through_own(self, model: keras.Model, given: Arguments, instead: Callable[[Any, Arguments], Any]) -> bool:
        """Calls the model's own method, with `instead` in the place of Keras's. Returns whether it got that far."""
        calls = []

        def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
            def intercepted(owner: keras.Model, *args: Any, **kwargs: Any) -> Any:
                if owner is not model:
                    return method(owner, *args, **kwargs)
                calls.append(inspect.signature(method).bind(owner, *args, **kwargs).arguments)
                return instead(method, calls[-1])

            return intercepted

        options = {key: value for key, value in given.items() if key != "x"}
        with internals.replaced(keras.Model, self._method, wrap):
            getattr(model, self._method)(given["x"], **options)
        return bool(calls)


def _again(epoch: Epoch) -> Iterator[Any]:
    """Yields the epoch's batches again, in the place of a generator that reading has used up."""
    for batch in epoch.batches:
        yield batch[0] if epoch.bare else batch


def _data_of(reached: Arguments) -> Any:
    parts = tuple(reached.get(part) for part in PARTS)
    return parts[0] if parts[1] is None and not isinstance(parts[0], tuple | list) else parts
