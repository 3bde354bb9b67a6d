"""Learns how a model with steps of its own uses its data, so that nothing is assumed of `call` or `test_step`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.errors import MpexpError, raise_if_out_of_memory, summarise
from mpexp.evidence import State
from mpexp.formats.closeness import SAME, relative_error
from mpexp.keras_support import internals
from mpexp.keras_support.logs import loss_names
from mpexp.keras_support.paths import layer_paths
from mpexp.keras_support.tensors import as_tensors, flat, floats_in, to_array
from mpexp.subject.capture import LOSS, MODEL, Capture
from mpexp.subject.eager import dry_train_step
from mpexp.subject.runner import Habits, Runner
from mpexp.training.feed import Feed
from mpexp.training.first_call import call_once
from mpexp.training.methods import call_method
from mpexp.training.step_loss import noting_objectives


def warm_up(model: keras.Model, feed: Feed, known: Habits | None) -> Habits:
    """Creates what the first step of `fit` would. Without `known` habits, it finds whether `call` takes the batch."""
    if feed.step_method:
        call_method(model, feed.step_method, feed.schedule[0][0])
        return Habits(has_call=False, has_loss=False, step_is_call=False)
    batch, labelled = feed.schedule[0], [*feed.schedule.batches, *feed.validation] if feed.trains else None
    own_step = internals.overrides(model, "train_step" if feed.trains else "predict_step")
    if own_step and feed.trains and not backend.active().is_stateless and not _is_built(model):
        _build_in_step(model, feed)
    has_call = internals.has_call(model)
    has_loss = internals.has_loss(model) if feed.trains else has_call
    if not own_step:
        outputs = call_once(model, batch, labelled)
        if feed.trains and has_call and len(batch) > 1 and not internals.overrides(model, "compute_metrics"):
            # TensorFlow traces a step twice if the first trace creates variables.
            internals.build_metrics(model, as_tensors(batch[1]), outputs)
        return known or Habits(has_call, has_loss, step_is_call=has_loss)
    if known:
        if known.has_call:
            call_once(model, batch, labelled if known.has_loss else None)
        return known
    has_call = has_call and not failure_of(lambda: call_once(model, batch, None))
    has_loss = has_call and has_loss and not failure_of(lambda: call_once(model, batch, labelled))
    return Habits(has_call, has_loss, step_is_call=has_loss)


def learn_steps(reference: Runner, start: State) -> Habits:
    """Runs the model's own steps once, in float32."""
    habits, model, feed = reference.habits, reference.model, reference.feed
    batch = feed.schedule[0]
    if feed.trains and internals.overrides(model, "train_step"):
        reference.load(start)
        found: list[Habits] = []
        # A step that runs only when it is compiled can still be replayed through `call`.
        if not failure_of(lambda: found.append(_of_train_step(reference, start))):
            habits = found[0]
    if feed.trains and internals.has_own_step(model):
        reference.load(start)
        failure = failure_of(lambda: reference.eager_test(as_tensors(batch))) if internals.can_evaluate(model) else ""
        habits = replace(habits, cannot_evaluate_training=failure)
    reference.load(start)
    return habits


def failure_of(work: Callable[[], Any]) -> str | None:
    """Gives the text of the error that float32 raises, for the caller to state or to go round."""
    try:
        work()
    except MpexpError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        return summarise(error)
    return None


def _is_built(model: keras.Model) -> bool:
    return all(layer.built for layer in layer_paths(model).values())


def _build_in_step(model: keras.Model, feed: Feed) -> None:
    before = [(variable, keras.ops.copy(variable.value)) for variable in internals.changing_state(model)]
    # A step that cannot build the model leaves that to `call`, and one that is broken fails again in training.
    failure_of(lambda: dry_train_step(model, as_tensors(feed.schedule[0]), feed.bare))
    for variable, value in before:
        variable.assign(value)


def _of_train_step(reference: Runner, start: State) -> Habits:
    habits, batch = reference.habits, reference.feed.schedule[0]
    with noting_objectives(reference.model) as objectives:
        logs = dry_train_step(reference.model, as_tensors(batch), reference.feed.bare).logs
    reference.load(start)
    habits = replace(habits, loss_names=_lowered(logs or {}, objectives))
    if not habits.has_loss:
        return habits
    in_step, in_call = (Capture(reference, batch, True, through_step) for through_step in (True, False))
    return replace(habits, step_is_call=_same_calls(in_step, in_call))


def _lowered(logs: dict[str, Any], objectives: list[Any]) -> tuple[str, ...]:
    """Names the logs that the step differentiates, unless Keras's name or the usual rule already gives the same."""
    usual = loss_names(logs)
    if usual in (["loss"], ["total_loss"]):
        return ()
    values = {name: to_array(value) for name, value in logs.items()}
    scalars = {name: float(values[name]) for name in (*usual, *values) if values[name].size == 1}
    matches = [
        next((name for name, value in scalars.items() if math.isclose(value, float(to_array(one)), rel_tol=SAME)), "")
        for one in objectives
    ]
    return tuple(dict.fromkeys(matches)) if all(matches) and set(matches) != set(usual) else ()


def _same_calls(in_step: Capture, in_call: Capture) -> bool:
    """Tells whether the step gives each layer just what one call of the model on the batch does."""
    keys = [[key for key in side.calls if key[0] not in (MODEL, LOSS)] for side in (in_step, in_call)]
    if keys[0] != keys[1]:
        return False
    for key in keys[0]:
        found, expected = (flat(floats_in(side.calls[key].outputs), np.float32) for side in (in_step, in_call))
        if found.shape != expected.shape or relative_error(expected, found) > SAME:
            return False
    return True
