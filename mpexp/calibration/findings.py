"""What the errors of some trials mean: a tolerance or the reason why none is given, and the findings that say so."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mpexp.calibration.operators.operator import Arrays
from mpexp.calibration.result import OUTPUT, Condition, Given, Judgement, Quantity, Validation
from mpexp.calibration.tolerance import ACCEPTED_FLAKE_RATE, TRIALS_NEEDED, Tolerance, round_up
from mpexp.errors import DataError
from mpexp.formats.floats import Format, format_of
from mpexp.report import Finding, Status

MARGINS = (2, 4)
"""A tolerance is the largest error seen times a margin between these two.

Without a margin, a fresh trial would fail once in as many trials as set the tolerance.
"""
UNEXPLAINED = 256
"""How many times its sensitivity an error may be: a third of float32's digits, or a plain sum of 65,536 terms."""
SUSPECT = 32
"""An error of this many times the sensitivity, as from a plain sum of 1,024 terms, gets a tolerance and a warning."""
EXPLAINED = 8
"""An error within this many times a large sensitivity is the inputs' doing."""
LOOSER_BY = 0.01
"""The share of trials by which a given tolerance may catch a bug less often than the measured one."""


def scales_of(reference: Arrays) -> dict[str, float]:
    """Gives each quantity's root mean square in a typical trial."""
    scales = {}
    for name, values in reference.items():
        sizes = np.ma.compressed(np.ma.sqrt(np.ma.mean(values.reshape(len(values), -1) ** 2, axis=1)))
        if not sizes.size:
            raise DataError(f"These inputs leave the {name} undefined, as ties and kinks do. Change operator.inputs.")
        scales[name] = float(np.median(sizes) or sizes.max())
    largest = max((scale for name, scale in scales.items() if name != OUTPUT), default=0.0)
    # A gradient that cancels to zero, like that of a bias before a normalisation, keeps the rounding of its terms.
    return {name: (largest if name != OUTPUT and own < 1e-8 * largest else own) or 1.0 for name, own in scales.items()}


def within(roundoffs: float, scale: float, format_: Format) -> Tolerance:
    """Gives the tolerance of that many roundoffs: relative for large elements, and absolute below the typical size."""
    share = roundoffs * format_.roundoff
    # Below the smallest normal number the spacing of a format no longer shrinks.
    return Tolerance(share, share * max(scale, format_.smallest_normal))


def half_the_digits(format_: Format) -> float:
    """Gives the roundoffs that cost half the digits: 16 for bfloat16, 45 for float16 and 4,096 for float32."""
    return format_.roundoff**-0.5


def recommend(
    seeds: Sequence[int], errors: np.ndarray, sensitivities: np.ndarray, scale: float, format_: Format
) -> Quantity:
    """Judges one quantity, and finds the tolerance that covers it.

    `errors` and `sensitivities` have one value a trial, in roundoffs.
    """
    error, sensitivity = float(errors.max()), float(sensitivities.max())
    median, half = float(np.median(errors)), half_the_digits(format_)
    # A typical trial must keep half the digits. The worst of a thousand lies about twice as far, so it gets a bit more.
    limit = min(half if median > half else 2 * half, UNEXPLAINED * max(sensitivity, 1))
    condition: Condition = "calibrated"
    if not math.isfinite(error):
        condition = "not finite"
    elif error > limit:
        # One sensitive trial must not excuse an error that shows in all of them.
        typical = median <= max(limit, EXPLAINED * float(np.median(sensitivities)))
        explained = typical and sensitivity > min(limit / 2, SUSPECT) and error <= EXPLAINED * sensitivity
        condition = "ill-conditioned" if explained else "inaccurate"
    covering = None
    if math.isfinite(error):
        # A long tail goes on: allow as much beyond the largest error as that lies beyond the median.
        margin = float(np.clip(error / max(median, 1e-9), *MARGINS))
        exact = within(max(margin * error, 1), scale, format_)
        covering = Tolerance(round_up(exact.rtol), round_up(exact.atol))
    return Quantity(condition, format_.name, scale, error, sensitivity, limit, seeds[int(errors.argmax())], covering)


def _count(roundoffs: float) -> str:
    return f"{roundoffs:,.0f}" if 100 <= roundoffs < 1e9 else f"{roundoffs:.3g}"


def percent(share: float) -> str:
    """Writes a share as a percentage, which is never rounded to all or to none."""
    return f"{min(100 * share, 99.9 if share < 1 else 100):.3g}%"


def accuracy(name: str, quantity: Quantity, dtype: str, rounded_inputs: bool) -> Iterator[Finding]:
    error = f"up to {_count(quantity.error)} {quantity.dtype} roundoffs from the reference"
    moves = f"rounding the inputs alone moves it by {_count(quantity.sensitivity)}"
    even = "Even in float32 it" if quantity.dtype != dtype else "It"
    message = {
        "calibrated": f"It is {error}.",
        "ill-conditioned": (
            f"The operator is ill-conditioned on these inputs: it is {error}, and {moves}. No tolerance is given, "
            "because one that large would hide bugs. Narrow operator.inputs, or use a wider format."
        ),
        "inaccurate": (
            f"{even} is {error}, while {moves}. The layer's formula differs from the reference's, or it loses "
            "digits inside, as a long sum in its own precision does. No tolerance is given."
        ),
        "not finite": f"{even} is NaN or infinite where the reference is finite. No tolerance can pass that.",
    }[quantity.condition]
    check = "conditioning" if quantity.condition == "ill-conditioned" else "accuracy"
    yield Finding(check, "pass" if quantity.tolerance else "fail", message, quantity.error, quantity.limit, name)
    limit = half_the_digits(format_of(quantity.dtype))
    usual = min(limit, SUSPECT * max(quantity.sensitivity, 1))
    if quantity.tolerance and quantity.error > usual:
        message = (
            f"It is {error}, while {moves}. The tolerance covers that. Look for a long sum, a cancellation, or a "
            "constant such as epsilon that differs from the reference's."
        )
        yield Finding("large_error", "warn", message, quantity.error, usual, name)
    if quantity.tolerance and rounded_inputs and quantity.sensitivity > limit:
        message = (
            f"The operator is ill-conditioned on these inputs: {moves} roundoffs. The tolerance holds only if the "
            "reference is given the same rounded values as the layer."
        )
        yield Finding("conditioning", "warn", message, quantity.sensitivity, limit, name)


def _flakes(validation: Validation) -> str:
    return (
        f"{len(validation.failed_seeds):,} of {len(validation.seeds):,} fresh trials failed, so with 95% confidence "
        f"the flake rate is at most {percent(validation.flake_rate_bound)}."
    )


def flake_rate(validation: Validation) -> Finding:
    bound, message = validation.flake_rate_bound, _flakes(validation)
    status: Status = "pass"
    if validation.flaky:
        status = "fail"
        message += " Rare inputs give far larger errors than the rest. Narrow operator.inputs, or run more trials."
    elif bound > ACCEPTED_FLAKE_RATE:
        status = "warn"
        message += f" Showing {percent(ACCEPTED_FLAKE_RATE)} takes {TRIALS_NEEDED:,} trials."
    return Finding("flake_rate", status, message, bound, ACCEPTED_FLAKE_RATE)


def _shares(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} ({percent(share)})" for name, share in shares.items())


def mutants(validation: Validation) -> Finding:
    shares = validation.mutants
    missed = {name: share for name, share in shares.items() if share < 1}
    if not missed:
        return Finding(
            "mutants", "pass", f"Each of the {len(shares)} planted bugs was caught in every trial.", 1.0, 1.0
        )
    message = (
        f"Not caught in every trial: {_shares(missed)}. On these inputs such a bug can be as small as the rounding, "
        "so look for it in float32 or with other inputs."
    )
    return Finding("mutants", "warn" if any(shares.values()) else "fail", message, min(shares.values()), 1.0)


def judge(tolerance: Tolerance, validation: Validation, measured: Validation) -> Given:
    """Judges a given tolerance.

    It is flaky if it fails the correct layer, and too loose if it misses bugs that the `measured` tolerance catches.
    """
    missed = tuple(name for name, share in validation.mutants.items() if share < measured.mutants[name] - LOOSER_BY)
    if not any(validation.mutants.values()):
        missed = tuple(validation.mutants)
    judgement: Judgement = "flaky" if validation.flaky else "too loose" if missed else "sound"
    return Given(tolerance, judgement, validation, missed)


def given_tolerance(given: Given) -> Finding:
    validation = given.validation
    message = f"{given.tolerance} is {given.judgement}. {_flakes(validation)}"
    if given.missed:
        shares = {name: validation.mutants[name] for name in given.missed}
        message += f" It lets planted bugs through, and catches only this share of trials: {_shares(shares)}."
    status: Status = "pass" if given.judgement == "sound" else "fail"
    return Finding("given_tolerance", status, message, validation.flake_rate_bound, ACCEPTED_FLAKE_RATE)
