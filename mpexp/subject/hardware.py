"""What depends on the device: TensorFloat-32, cuDNN and memory."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from mpexp import backend
from mpexp.engine.judge import FLOOR_FACTOR
from mpexp.engine.subject import Batch
from mpexp.errors import raise_if_out_of_memory, summarise
from mpexp.evidence import Crash, Evidence, State
from mpexp.formats.closeness import relative_error
from mpexp.formats.floats import HALF
from mpexp.keras_support import internals
from mpexp.keras_support.building import pinned_layers
from mpexp.subject.capture import Capture
from mpexp.subject.crashes import definition_of
from mpexp.subject.paired import PairedTrainer
from mpexp.subject.runner import Runner
from mpexp.subject.scales import with_scales

CUDNN = "On a GPU, JAX gives an LSTM to cuDNN, and only in float32. Build it with use_cudnn=False."


def feels_tensor_float32(
    trainer: PairedTrainer, candidate: Runner, state: State, evidence: Evidence, pins: Sequence[str]
) -> bool:
    """A pinned product is there because float32 is needed. Any other must show that it matters, on one batch."""
    if evidence.tensor_float32 or not backend.active().uses_tensor_float32():
        return False
    try:
        return _pins_hold_products(trainer, candidate, evidence, pins) or _moves_with_ten_bits(
            trainer, candidate, state, evidence
        )
    except Exception as error:
        raise_if_out_of_memory(error)
        return True  # Outputs need not line up, as with a detector's boxes. A whole audit then decides.


def _pins_hold_products(trainer: PairedTrainer, candidate: Runner, evidence: Evidence, pins: Sequence[str]) -> bool:
    """A pinned part that the pass does not show, such as the loss or a layer that only `predict` calls, may."""
    if not pins or "loss" in pins:
        return bool(pins)
    capture = Capture(candidate, trainer.schedule[0], not evidence.is_scan)
    calls = {id(candidate.layers[path]): call for (path, _), call in capture.calls.items() if path in candidate.layers}
    for layer in pinned_layers(pins, candidate.model):
        if id(layer) not in calls or backend.active().multiply_adds(partial(capture.again, layer, calls[id(layer)])):
            return True
    return False


def _moves_with_ten_bits(trainer: PairedTrainer, candidate: Runner, state: State, evidence: Evidence) -> bool:
    batch = trainer.schedule[0]
    state = with_scales(state, trainer.reference, candidate, [batch], False)

    def results(runner: Runner) -> np.ndarray:
        runner.load(state)
        return Capture(runner, batch, not evidence.is_scan).results()

    def imitating(layer: keras.Layer, call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        # JAX compiles each operation again under it, so it is spared a library's half-precision layers.
        plain = layer.compute_dtype in HALF and definition_of(layer) is None
        with nullcontext() if plain else trainer.device.arithmetic(True)():
            return call(*args, **kwargs)

    exact, usual = results(trainer.reference), results(candidate)
    with internals.intercepting_calls(imitating):
        imitated = results(candidate)
    # The loss and the outputs are judged apart. A single number may be close by luck, so it gets a floor.
    errors = [
        [relative_error(exact[part], side[part]) for side in (usual, imitated)] for part in (np.s_[:1], np.s_[1:])
    ]
    errors[0][0] = max(errors[0][0], evidence.coarsest.roundoff)
    return any(after > FLOOR_FACTOR * before for before, after in errors)


def compiled_memory(side: Runner, batch: Batch, asked: bool) -> int | None:
    """No verdict depends on it, so a failure only warns, and only someone who `asked` for it."""
    if not asked and not backend.active().analyses_freely:
        return None
    try:
        return side.compiled_memory(batch)
    except Exception as error:
        raise_if_out_of_memory(error)
        if asked:
            warnings.warn(f"XLA could not analyse the step's memory. {summarise(error)}", stacklevel=2)
        return None


def with_cudnn(crash: Crash, reference: Runner, device: backend.Device) -> Crash:
    """Names the layer behind a crash as JAX compiles the step, by when no layer is on the stack."""
    is_unplaced = (crash.where, crash.phase) == (reference.model.name, "in the training step")
    if not is_unplaced or device.kind != "gpu" or keras.backend.backend() != "jax":
        return crash
    for path, layer in reference.layers.items():
        if isinstance(layer, keras.layers.LSTM) and layer.use_cudnn and not layer.recurrent_dropout:
            return replace(crash, where=path, error=f"{CUDNN} {crash.error}")
    return crash
