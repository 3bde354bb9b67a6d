"""Gathers the evidence on `predict` and on the metrics."""

from dataclasses import replace

import keras

from mpexp.errors import raise_if_out_of_memory, tolerated
from mpexp.evidence import Evidence, Run, State
from mpexp.keras_support import internals
from mpexp.replay.crashes import line_of, summarise
from mpexp.replay.metrics import compare_metrics
from mpexp.replay.predictions import Predictions
from mpexp.replay.snapshots import trained_state
from mpexp.settings import Execution
from mpexp.training.paired import PairedTrainer
from mpexp.training.runner import Runner


def plainest(mode: Execution) -> Execution:
    """The mode that rounds after every operation, so that no fusion can hide an error."""
    return mode if mode == Execution.EAGER else Execution.UNFUSED


def with_predictions(evidence: Evidence, trainer: PairedTrainer, candidate: Runner, state: State) -> Evidence:
    """Raises what the candidate's `predict` raises where float32's runs."""
    model, baseline = trainer.reference.model, evidence.baseline
    if not (internals.has_call(model) or internals.overrides(model, "predict_step")):
        return evidence.without("predict_step", "The model has neither a call nor a predict_step.")
    failure = None
    # A device may lack a kernel outside XLA, which is no fault of the model.
    for mode in dict.fromkeys((plainest(baseline.execution), baseline.execution)):
        try:
            found = Predictions(trainer, candidate, baseline, state, mode, evidence.coarsest).compare()
            break
        except Exception as error:
            raise_if_out_of_memory(error)
            failure = error
    else:
        assert failure is not None
        return _unless_the_policy_crashes(evidence, trainer, candidate, failure)
    if not found:
        return evidence.without("predict_step", "It returns no array of numbers.")
    if any(prediction.sampled for prediction in found):
        evidence = evidence.without("predict_step/samples", "They are compared in distribution, not row by row.")
    return replace(evidence, predictions=found)


def _unless_the_policy_crashes(
    evidence: Evidence, trainer: PairedTrainer, candidate: Runner, failure: Exception
) -> Evidence:
    run = evidence.baseline
    trainer.reference.load(run.initial_state)
    try:
        for batch in trainer.batches:
            trainer.reference.predict(batch, run.execution)
    except Exception as error:
        raise_if_out_of_memory(error)
        return evidence.without("predict_step", f"It does not run on this data even in float32. {summarise(error)}")
    # An eager traceback holds the layer and the line.
    for mode in (Execution.EAGER, run.execution):
        candidate.load(run.initial_state)
        for batch in trainer.batches[:1] if mode == Execution.EAGER else trainer.batches:
            candidate.predict(batch, mode)
    return evidence.without("predict_step", f"Its outputs could not be compared. {summarise(failure)}")


def with_metrics(evidence: Evidence, trainer: PairedTrainer, candidate: Runner, run: Run) -> Evidence:
    model = candidate.model
    metrics, own_step = internals.metrics_of(model), internals.overrides(model, "test_step")
    if not internals.can_evaluate(model) or not (metrics or own_step):
        return evidence
    # Keras's own metrics compute in float32, so no fusion can flatter them.
    stock = not own_step and not any(map(_is_users, metrics))
    state = trained_state(evidence.baseline, run)
    for mode in dict.fromkeys((run.execution if stock else plainest(run.execution), run.execution)):
        with tolerated():
            found = compare_metrics(trainer, candidate, evidence.baseline, state, mode, evidence.coarsest)
            return replace(evidence, metrics=found)
    return evidence


def _is_users(metric: keras.Metric) -> bool:
    return line_of(internals.metric_function(metric)) is not None
