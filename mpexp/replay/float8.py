"""Measures what a float8 layer loses by scaling each tensor as a whole, apart from what its 3 bits lose."""

from typing import Any

import numpy as np
from keras import ops

from mpexp.evidence import Float8Loss, Mechanism
from mpexp.keras_support.float8 import is_float8, quantized_layers
from mpexp.keras_support.tensors import to_array
from mpexp.numerics.closeness import difference, norm, relative_error
from mpexp.numerics.formats import E4M3, format_of
from mpexp.replay.capture import LOSS
from mpexp.replay.pair import StagePair
from mpexp.replay.rows import row_sizes
from mpexp.replay.stage import Result

FLUSHED, SATURATED = "flushed to zero", "saturation"
SCALED = "Float8 scales it as a whole"
NOT_TOLD = "because the layer is not told that it trains (give the model's call a training argument, and set it)"


def float8_loss(pair: StagePair, result: Result, finite: bool) -> tuple[Float8Loss, Mechanism] | None:
    """None for a stage without float8, or one that is not finite for another reason.

    A block that is replayed whole, with float8 layers inside it, gets only the last figure.
    """
    layer = pair.candidate_stage.layer
    if is_float8(layer) and not _number(layer.inputs_scale):  # It got zeros for the "gradient" that it lacks.
        return Float8Loss(1.0, 1.0, 1.0), Mechanism(FLUSHED, f"Its scale is 0, {NOT_TOLD}.")
    if (
        not finite
        or pair.path == LOSS
        or pair.call.passed is not None
        or not (is_float8(layer) or quantized_layers(layer))
    ):
        return None
    exact, own = (_rows(side.outputs[0]) if side.outputs else np.zeros((0, 1)) for side in (pair.reference, result))
    variation = norm(exact - exact.mean(axis=0)) if len(exact) > 1 else 0.0
    # What is off by the same amount in every row is no loss of variation: a bias can learn it.
    delta = difference(exact, own)
    varied = norm(delta - delta.mean(axis=0)) / variation if variation else 0.0
    digits = Mechanism("lost resolution", "It needs more than the 3 bits that e4m3 keeps of each input and weight.")
    if not is_float8(layer):
        return Float8Loss(0.0, 0.0, varied), digits
    kernel = pair.reference_stage.layer.weights[0]

    def run(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        tensors = [ops.convert_to_tensor(array.astype(np.float32)) for array in (inputs, weights)]
        return _rows(pair.reference_stage.run(tensors[:1], weights={id(kernel): tensors[1]}).outputs[0])

    operands = {"input": to_array(pair.inputs[0]), "kernel": to_array(kernel)}
    scales = {"input": _number(layer.inputs_scale), "kernel": _number(layer.kernel_scale)}
    kept = {name: within_range(values, scales[name]) for name, values in operands.items()}
    # The bias is exact, and must not make a lost product look small.
    sizes = row_sizes(difference(run(np.zeros_like(operands["input"]), operands["kernel"]), exact))
    lost = difference(exact, run(*kept.values()))
    gradient = pair.incoming if pair.probe.reference.runner.has_loss and lost.any() else []
    # A row that the loss ignores may be padding. Where it ignores all, the gradient is stopped, and says nothing.
    used = _rows(gradient[0]).any(axis=1) if gradient and gradient[0].any() else np.ones(len(lost), bool)
    sizes, errors = sizes[used & (sizes > 0)], row_sizes(lost)[used & (sizes > 0)]
    if not errors.any():
        return Float8Loss(0.0, 0.0, varied), digits
    usual = float(np.median(sizes))
    shares = errors / np.maximum(sizes, usual)
    typical, worst = float(np.median(errors / sizes)), float(shares.max())
    if gradient and gradient[0].any() and pair.probe.row is None:
        moved = float(np.abs(lost * _rows(gradient[0])).sum())
        worst *= moved > pair.probe.format.roundoff * abs(pair.probe.reference.loss)
    loss = Float8Loss(typical, worst, varied)
    if max(typical, worst) <= format_of(E4M3).roundoff:
        return loss, digits
    alone = {"input": run(kept["input"], operands["kernel"]), "kernel": run(operands["input"], kept["kernel"])}
    name = max(alone, key=lambda name: relative_error(exact[used], alone[name][used]))
    return loss, _mechanism(name, operands[name], scales[name], _origin(pair))


def within_range(values: np.ndarray, scale: float) -> np.ndarray:
    """As e4m3 holds them at this scale, but with every digit wherever its range is no limit."""
    format_ = format_of(E4M3)
    scaled, step = np.clip(values / scale, -format_.largest, format_.largest), format_.smallest_subnormal
    inside = (np.abs(scaled) >= format_.smallest_normal) & (np.abs(values / scale) <= format_.largest)
    return np.where(inside, values, scale * np.round(scaled / step) * step)


def _mechanism(name: str, values: np.ndarray, scale: float, origin: str) -> Mechanism:
    format_, sizes = format_of(E4M3), np.abs(values[values != 0])
    top, bottom = scale * format_.largest, scale * format_.smallest_subnormal / 2
    if sizes.max() > top * (1 + 2 * format_.roundoff):
        detail = f"Its {name} reaches {sizes.max():.3g}. {SCALED}, {origin}, so e4m3 clips it at {top:.3g}."
        return Mechanism(SATURATED, detail)
    return Mechanism(
        FLUSHED,
        f"Its {name} is mostly near {np.median(sizes):.2g}. {SCALED}, {origin}, so e4m3 reaches from {bottom:.2g} to "
        f"{top:.3g}, and {np.mean(sizes <= bottom):.0%} of its values become zero.",
    )


def _origin(pair: StagePair) -> str:
    """Why the scale is what it is."""
    layer = pair.candidate_stage.layer
    if not layer.inputs_scale.trainable:
        return "and a frozen layer's scale never leaves its start"
    if not to_array(layer.inputs_amax_history).any():
        return f"by a scale that never moved, {NOT_TOLD}"
    if (pair.path, 1) in pair.probe.reference.calls:
        return "and Keras adds up the scales of a shared layer's calls, so that they grow at each step"
    return "by the largest value of earlier steps"


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def _number(variable: Any) -> float:
    return float(to_array(variable))
