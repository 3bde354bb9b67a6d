"""Gathers the evidence that depends on the device: TensorFloat-32, cuDNN and memory."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.errors import tolerated
from mpexp.evidence import FLOOR_FACTOR, Evidence
from mpexp.keras_support import internals
from mpexp.numerics.closeness import relative_error
from mpexp.numerics.formats import HALF
from mpexp.replay.capture import Capture
from mpexp.replay.crashes import definition_of
from mpexp.replay.scales import with_scales
from mpexp.replay.snapshots import trained_state
from mpexp.training.paired import PairedTrainer
from mpexp.training.runner import Runner

CUDNN = "On a GPU, JAX gives an LSTM to cuDNN, and only in float32. Build it with use_cudnn=False."


def with_tensor_float32(evidence: Evidence, trainer: PairedTrainer, candidate: Runner) -> Evidence:
    """A pin is there because float32 is needed. Any other float32 product must show that it matters, on one batch."""
    if evidence.tensor_float32 or not backend.active().uses_tensor_float32():
        return evidence
    if evidence.policy.keep_float32:
        return replace(evidence, feels_tensor_float32=True)
    with tolerated():  # Outputs need not line up, as with a detector's boxes.
        return replace(evidence, feels_tensor_float32=_moves_with_ten_bits(evidence, trainer, candidate))
    return evidence


def _moves_with_ten_bits(evidence: Evidence, trainer: PairedTrainer, candidate: Runner) -> bool:
    batch, state = trainer.schedule[0], trained_state(evidence.baseline, evidence.candidate)
    state = with_scales(state, trainer.reference, candidate, [batch], False)

    def results(runner: Runner) -> np.ndarray:
        runner.load(state)
        return Capture(runner, batch, not evidence.is_scan).results()

    def imitating(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        # JAX compiles each operation again under it, so it is spared a library's half-precision layers.
        plain = layer.compute_dtype in HALF and definition_of(layer) is None
        with nullcontext() if plain else trainer.device.arithmetic(True)():
            return call(*args, **kwargs)

    exact, own = results(trainer.reference), results(candidate)
    with internals.intercepting_calls(imitating):
        imitated = results(candidate)
    # The loss and the outputs are judged apart. A single number may be close by luck, so it gets a floor.
    errors = [[relative_error(exact[part], side[part]) for side in (own, imitated)] for part in (np.s_[:1], np.s_[1:])]
    errors[0][0] = max(errors[0][0], evidence.coarsest.roundoff)
    return any(after > FLOOR_FACTOR * before for before, after in errors)


def with_compiled_memory(evidence: Evidence, trainer: PairedTrainer, candidate: Runner) -> Evidence:
    baseline, run = evidence.baseline, evidence.candidate
    with tolerated():  # No verdict depends on it.
        exact, own = (side.compiled_memory(trainer.schedule[0]) for side in (trainer.reference, candidate))
        if exact and own and run:
            baseline = replace(baseline, metrics=baseline.metrics | {"compiled_memory_bytes": exact})
            run = replace(run, metrics=run.metrics | {"compiled_memory_bytes": own})
    return replace(evidence, baseline=baseline, candidate=run)


def cudnn_lstm(reference: Runner, device: backend.Device) -> str | None:
    """The layer behind a crash as JAX compiles the step, by when no layer is on the stack."""
    if device.kind != "gpu" or keras.backend.backend() != "jax":
        return None
    lstms = ((path, layer) for path, layer in reference.layers.items() if isinstance(layer, keras.layers.LSTM))
    return next((path for path, layer in lstms if layer.use_cudnn and not layer.recurrent_dropout), None)
