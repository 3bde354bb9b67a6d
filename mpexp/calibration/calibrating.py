"""A calibration from start to end: set the tolerances on some trials, validate them on others, explain what failed."""

from dataclasses import replace

import keras

from mpexp import backend
from mpexp.calibration import findings
from mpexp.calibration.bench import PILOT_TRIALS, Bench, LayerCrashError, Tolerances, running_layer
from mpexp.calibration.operators.operator import Operator
from mpexp.calibration.plan import Plan
from mpexp.calibration.recommendation import within
from mpexp.calibration.result import OUTPUT, Calibration, Failure, Quantity, Validation
from mpexp.errors import ModelError, MpexpError
from mpexp.progress import Observer
from mpexp.report import Finding
from mpexp.settings import FLOAT32, Policy

WRONG = ("inaccurate", "not finite")


def calibrate(
    name: str, operator: Operator, policy: Policy, plan: Plan, device: backend.Device, observer: Observer
) -> Calibration:
    """Raises `MpexpError` if the layer does not run even in float32."""
    if plan.execution not in ("auto", *(modes := backend.active().EXECUTIONS)):
        raise MpexpError(
            f"{keras.backend.backend()} has no {plan.execution} mode. Choose from: auto, {', '.join(modes)}."
        )
    trials, seeds = len(plan.validating_seeds()), plan.setting_seeds()
    result = Calibration(name, policy.name, plan.seed, trials, device.name, keras.backend.backend())
    with backend.running_on(device):
        try:
            with running_layer():
                cautions = tuple(Finding("reference", "warn", text) for text in operator.vet(policy.compute_dtype))
            control = Bench(operator, FLOAT32, plan.execution, observer)
            if policy.name == "float32":
                return _calibrate(replace(result, findings=cautions), operator, plan, control, control, {})
            # A wrong formula can hide in the rounding of half precision, but not in that of float32.
            in_float32 = control.measure("checking in float32", seeds[:PILOT_TRIALS])
        except LayerCrashError as crash:
            raise ModelError(f"The layer does not run even in float32. {crash}") from crash.__cause__
        wrong = {key: quantity for key, quantity in in_float32.items() if quantity.condition in WRONG}
        try:
            bench = Bench(operator, policy, plan.execution, observer)
            return _calibrate(replace(result, findings=cautions), operator, plan, bench, control, wrong)
        except LayerCrashError as crash:
            message = f"The layer runs in float32 and crashes under {policy.name}. {crash}"
            return replace(result, findings=(Finding("execution", "fail", message),))


def _calibrate(
    result: Calibration, operator: Operator, plan: Plan, bench: Bench, control: Bench, wrong: dict[str, Quantity]
) -> Calibration:
    seeds, dtype = plan.setting_seeds(), bench.format.name
    quantities = {**bench.measure("setting the tolerance", seeds), **wrong}
    result = replace(result, execution=bench.compiled.execution, setting_trials=len(seeds), quantities=quantities)
    found = [one for pair in quantities.items() for one in findings.accuracy(*pair, dtype, operator.round_inputs)]
    if (own := bench.compiled.layer.compute_dtype) != dtype:
        found.append(Finding("dtypes", "warn", f"The layer sets its own dtype, so it computes in {own}, not {dtype}."))
    failures: list[Failure | None] = []
    output, given = quantities[OUTPUT], plan.given()
    if output.covering and output.condition not in WRONG and (output.tolerance or given):
        # Where no tolerance is recommended, the covering one still shows which bugs any tolerance could catch.
        measured = result.tolerances if output.tolerance else {OUTPUT: output.covering}
        validation, *others = bench.validate(plan.validating_seeds(), [measured, *([{OUTPUT: given}] if given else [])])
        if given:
            judged = findings.judge(given, others[0], validation)
            result = replace(result, given=judged)
            found.append(findings.given_tolerance(judged))
            failures.append(_worst_failure(bench, judged.validation, {OUTPUT: given}))
        if output.tolerance:
            result = replace(result, validation=validation)
            found += [findings.flake_rate(validation), findings.mutants(validation)]
            failures.append(_worst_failure(bench, validation, measured))
    elif given:
        found.append(Finding("given_tolerance", "skip", "A tolerance cannot be judged on a layer that is itself off."))
    refused = next((key for key, one in quantities.items() if not one.tolerance), None)
    if refused and not any(failure and failure.quantity == refused for failure in failures):
        where, one = control if refused in wrong else bench, quantities[refused]
        failures.append(where.failure(one.worst_seed, refused, within(one.limit, one.scale, where.format)))
    replayed = {} if plan.replay is None else bench.arrays(plan.replay)
    return replace(
        result, findings=(*result.findings, *found), failures=tuple(filter(None, failures)), replayed=replayed
    )


def _worst_failure(bench: Bench, validation: Validation, tolerances: Tolerances) -> Failure | None:
    if not validation.failed_seeds:
        return None
    trial = validation.worst_excess.argmax()
    name = max(validation.excess, key=lambda name: validation.excess[name][trial])
    return bench.failure(int(validation.seeds[trial]), name, tolerances[name])
