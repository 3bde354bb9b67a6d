"""Measures what a quantized layer loses by scaling each tensor as a whole, apart from what its few bits lose."""

import math

import numpy as np

from mpexp.engine.bench import Scene
from mpexp.engine.rows import row_sizes
from mpexp.engine.stages import PairedPass, QuantizedProduct, Result, StagePair
from mpexp.evidence import Evidence
from mpexp.formats.closeness import difference, norm, relative_error
from mpexp.formats.floats import Format, format_of
from mpexp.observations import Mechanism, Quantity

FLUSHED, SATURATED = "flushed to zero", "saturation"


def quantized_errors(
    evidence: Evidence,
    pair: StagePair,
    paired: PairedPass,
    result: Result,
    plain_errors: dict[Quantity, float],
    scene: Scene,
) -> tuple[dict[Quantity, float], Mechanism] | None:
    """Gives None for a stage that is not quantized, or that is not finite for another reason.

    A block that is replayed whole, with quantized layers inside it, has no figures of range.
    """
    if not pair.holds_quantized or evidence.quantization is None or evidence.is_coarse:
        return None
    format_, product = format_of(evidence.quantization.operands), pair.product()
    if product and not product.scales["input"]:
        return {Quantity.RANGE: 1.0}, Mechanism(FLUSHED, f"Its scale is 0, {product.scale_origin}.")
    if math.inf in plain_errors.values():
        return None
    exact, found = (vectors(side.outputs[0]) if side.outputs else np.zeros((0, 1)) for side in (pair.reference, result))
    errors = {Quantity.RANGE: 0.0, Quantity.RANGE_IN_A_ROW: 0.0, Quantity.VARIATION: lost_variation(exact, found)}
    if Quantity.GRADIENT in plain_errors:
        errors[Quantity.QUANTIZED_GRADIENT] = plain_errors[Quantity.GRADIENT]
    detail = f"It needs more than the {format_.bits} bits that {format_.short_name} keeps of each input and weight."
    mechanism = Mechanism("lost resolution", detail)
    if product is None:
        return errors, mechanism

    kept = {name: within_range(values, product.scales[name], format_) for name, values in product.operands.items()}
    lost = difference(exact, vectors(product.in_float32(kept["input"], kept["kernel"])))
    gradient = vectors(pair.incoming[0]) if lost.any() and pair.incoming else np.zeros_like(lost)
    # A row that the loss ignores may be padding. Where it ignores all, the gradient is stopped, and says nothing.
    used = np.asarray(gradient.any(axis=1)) if gradient.any() else np.ones(len(lost), bool)
    typical, worst = _lost_to_range(product, exact, lost, used)
    is_felt = np.abs(lost * gradient).sum() > evidence.format.roundoff * abs(paired.reference_loss)
    if gradient.any() and scene.snapshot.row is None and not is_felt:
        worst = 0.0
    if max(typical, worst) > format_.roundoff:
        name = _operand_at_fault(product, kept, exact, used)
        mechanism = _mechanism(name, product, format_, evidence.quantization.name)
    return errors | {Quantity.RANGE: typical, Quantity.RANGE_IN_A_ROW: worst}, mechanism


def within_range(values: np.ndarray, scale: float, format_: Format) -> np.ndarray:
    """Gives the values as the format holds them at this scale, but with every digit wherever its range is no limit."""
    scaled, step = np.clip(values / scale, -format_.largest, format_.largest), format_.smallest_subnormal
    inside = (np.abs(scaled) >= format_.smallest_normal) & (np.abs(values / scale) <= format_.largest)
    return np.where(inside, values, scale * np.round(scaled / step) * step)


def lost_variation(exact: np.ndarray, found: np.ndarray) -> float:
    """What is off by the same amount in every row is no loss of variation, since a bias can learn it."""
    variation = norm(exact - exact.mean(axis=0)) if len(exact) > 1 else 0.0
    delta = difference(exact, found)
    return norm(delta - delta.mean(axis=0)) / variation if variation else 0.0


def _lost_to_range(
    product: QuantizedProduct, exact: np.ndarray, lost: np.ndarray, used: np.ndarray
) -> tuple[float, float]:
    """Gives the share of the median row and of the worst row."""
    # The bias is exact, and must not make a lost product look small.
    bias = vectors(product.in_float32(np.zeros_like(product.operands["input"]), product.operands["kernel"]))
    sizes = row_sizes(difference(bias, exact))
    counted = used & (sizes > 0)
    sizes, errors = sizes[counted], row_sizes(lost)[counted]
    if not errors.any():
        return 0.0, 0.0
    return float(np.median(errors / sizes)), float((errors / np.maximum(sizes, np.median(sizes))).max())


def _operand_at_fault(
    product: QuantizedProduct, kept: dict[str, np.ndarray], exact: np.ndarray, used: np.ndarray
) -> str:
    def error_alone(name: str) -> float:
        operands = product.operands | {name: kept[name]}
        return relative_error(exact[used], vectors(product.in_float32(operands["input"], operands["kernel"]))[used])

    return max(kept, key=error_alone)


def _mechanism(name: str, product: QuantizedProduct, format_: Format, quantization: str) -> Mechanism:
    values, scale = product.operands[name], product.scales[name]
    sizes = np.abs(values[values != 0])
    top, bottom = scale * format_.largest, scale * format_.smallest_subnormal / 2
    scaled = f"{quantization.capitalize()} scales it as a whole, {product.scale_origin}, so {format_.short_name}"
    if sizes.max() > top * (1 + 2 * format_.roundoff):
        return Mechanism(SATURATED, f"Its {name} reaches {sizes.max():.3g}. {scaled} clips it at {top:.3g}.")
    return Mechanism(
        FLUSHED,
        f"Its {name} is mostly near {np.median(sizes):.2g}. {scaled} reaches from {bottom:.2g} to {top:.3g}, and "
        f"{np.mean(sizes <= bottom):.0%} of its values become zero.",
    )


def vectors(array: np.ndarray) -> np.ndarray:
    """A row is a vector along the last axis."""
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)
