"""Sees that the reference computes in float32, operation by operation, and widens what the model narrows itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from mpexp import backend
from mpexp.errors import ModelError
from mpexp.evidence import State
from mpexp.formats.precisions import FLOAT8
from mpexp.keras_support import internals
from mpexp.keras_support.tensors import as_tensors
from mpexp.subject.habits import failure_of
from mpexp.subject.outline import metrics_in
from mpexp.subject.runner import Runner

NO_REFERENCE = "So there is no float32 reference to compare it with."


def require_unquantized(layers: dict[str, keras.Layer]) -> None:
    """A layer with integer weights has lost its float32 ones."""
    for path, layer in layers.items():
        if layer.quantization_mode and layer.quantization_mode != FLOAT8.name:
            raise ModelError(
                f"{path} comes in {layer.quantization_mode}, and has lost its float32 weights. {NO_REFERENCE} Give "
                "mpexp the model as it was before the call of quantize."
            )


def widen(reference: Runner, start: State) -> tuple[str | None, str | None]:
    """Gives what the model narrows itself, which the reference then keeps wide, and why a pass could not be watched."""
    narrow, failure = _first_narrow(reference, start)
    if narrow is None:
        return None, failure
    told = f"The model itself computes in {narrow[0]}" + (f", at {narrow[1]}." if narrow[1] else ".")
    reference.arithmetic = widened(reference.arithmetic)
    still_narrow, failure = _first_narrow(reference, start)
    if still_narrow or failure:
        raise ModelError(
            f"{told} mpexp could not widen that. {NO_REFERENCE} Let the code follow the policy, with "
            f"self.compute_dtype or the dtype of its input. {failure or ''}".strip()
        )
    return told, None


def widened(arithmetic: backend.Arithmetic) -> backend.Arithmetic:
    @contextmanager
    def scope() -> Iterator[None]:
        with arithmetic(), backend.active().widened():
            yield

    return scope


def _first_narrow(reference: Runner, start: State) -> tuple[tuple[str, str | None] | None, str | None]:
    """Only the first pass must run. The others need not suit the training data, and are accounted for elsewhere."""
    found: list[tuple[str, str | None]] = []
    failures = []
    for run in _passes(reference):
        reference.load(start)
        with reference.arithmetic():
            failures.append(failure_of(lambda run=run: found.extend(backend.active().narrow_operations(run))))  # type: ignore[misc]
    reference.load(start)
    return next(iter(found), None), next(iter(failures), None)


def _passes(reference: Runner) -> list[Callable[[], Any]]:
    model, habits, trains = reference.model, reference.habits, reference.feed.trains
    batch = as_tensors(reference.feed.schedule[0])
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    scores = trains and habits.has_loss
    # Only metrics that are built can be watched. A step of the model's own builds its own, and is watched whole.
    has_own_metrics = scores and not internals.has_own_step(model) and metrics_in(model)[1]

    def forward(training: bool) -> None:
        with keras.StatelessScope([(variable, variable.value) for variable in model.variables], collect_losses=True):
            outputs = model(x, training=training)
            if scores:
                internals.compute_loss(model, x, y, outputs, sample_weight, training)
            if has_own_metrics and not training:
                model.compute_metrics(x, y, outputs, sample_weight)

    passes: list[Callable[[], Any]] = []
    if trains:
        own_step = internals.overrides(model, "train_step")
        passes.append((lambda: reference.dry_step(batch)) if own_step else (lambda: forward(True)))
    if habits.has_call:
        passes.append(lambda: forward(False))
    if trains and internals.overrides(model, "test_step"):
        passes.append(lambda: reference.eager_test(batch))
    if internals.overrides(model, "predict_step"):
        passes.append(lambda: reference.eager_predict(batch))
    return passes
