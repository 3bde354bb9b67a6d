"""What the figures of a calibration mean, in words."""

from collections.abc import Iterator

from mpexp.calibration.recommendation import SUSPECT, half_the_digits
from mpexp.calibration.result import Given, Judgement, Quantity, Validation
from mpexp.calibration.tolerance import ACCEPTED_FLAKE_RATE, TRIALS_NEEDED, Tolerance
from mpexp.formats import FORMATS
from mpexp.report import Finding, Status

LOOSER_BY = 0.01
"""The share of trials by which a given tolerance may catch a bug less often than the measured one."""


def _count(roundoffs: float) -> str:
    return f"{roundoffs:,.0f}" if 100 <= roundoffs < 1e9 else f"{roundoffs:.3g}"


def percent(share: float) -> str:
    """Never rounded to all or to none."""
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
    limit = half_the_digits(FORMATS[quantity.dtype])
    if quantity.tolerance and quantity.error > (usual := min(limit, SUSPECT * max(quantity.sensitivity, 1))):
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
    """Flaky if it fails the correct layer, and too loose if it misses bugs that the `measured` tolerance catches."""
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
