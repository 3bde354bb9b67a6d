"""A calibration from start to end: set the tolerances on some trials, validate them on others, explain what failed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import keras
import numpy as np

from mpexp import backend
from mpexp.calibration import findings
from mpexp.calibration.compiled import CompiledLayer
from mpexp.calibration.findings import recommend, scales_of, within
from mpexp.calibration.operators.operator import Arrays, Operator
from mpexp.calibration.result import OUTPUT, Calibration, Failure, Quantity, Validation
from mpexp.calibration.tolerance import Tolerance, find_mismatch
from mpexp.calibration.trials import Plan, TrialBatch, chunks, comparable
from mpexp.engine.progress import Progress
from mpexp.errors import ModelError, MpexpError
from mpexp.formats.floats import format_of
from mpexp.report import Finding
from mpexp.settings import FLOAT32, Execution, Policy

WRONG = ("inaccurate", "not finite")


PILOT_TRIALS = 16

Tolerances = dict[str, Tolerance]


class LayerCrashError(Exception):
    """The layer could not be built or run. Its own exception is the cause."""


@contextmanager
def running_layer() -> Iterator[None]:
    try:
        yield
    except MpexpError:
        raise
    except Exception as error:
        raise LayerCrashError(f"{type(error).__name__}: {error}") from error


class LayerTrials:
    """Sets tolerances on some trials, validates them on others, and runs a failed one again."""

    def __init__(self, operator: Operator, policy: Policy, execution: Execution, progress: Progress) -> None:
        self.operator, self._progress = operator, progress
        self.format = format_of(policy.compute_dtype)
        with running_layer():
            self.compiled = CompiledLayer(operator, policy.name, execution, operator.draw(np.random.default_rng(0)))

    def _run(self, seeds: Sequence[int]) -> tuple[TrialBatch, Arrays]:
        trials = TrialBatch(self.operator, self.format, seeds)
        expected = trials.reference
        with running_layer():
            results = self.compiled(trials.arrays, trials.incoming)
        # Broadcasting must never hide a wrong shape, nor a missing gradient go uncompared.
        shapes = [{name: values.shape[1:] for name, values in side.items()} for side in (results, expected)]
        if shapes[0] != shapes[1]:
            raise LayerCrashError(f"It returns the shapes {shapes[0]}, and the reference {shapes[1]}.")
        return trials, results

    def _stage(self, name: str, seeds: Sequence[int]) -> Iterator[tuple[TrialBatch, Arrays]]:
        self._progress.begin(name, len(seeds))
        for chunk in chunks(self.operator, range(len(seeds))):
            yield self._run([seeds[index] for index in chunk])
            for index in chunk:
                self._progress.step(index, {})

    def measure(self, stage: str, seeds: Sequence[int]) -> dict[str, Quantity]:
        scales = self._scales(seeds[:PILOT_TRIALS])
        errors, sensitivities = defaultdict(list), defaultdict(list)
        for trials, results in self._stage(stage, seeds):
            disturbed = trials.disturbed()
            for name, values in results.items():
                unit = within(1, scales[name], self.format)
                errors[name].append(unit.excess(*comparable(trials.reference[name], values)))
                sensitivities[name].append(unit.excess(*comparable(trials.reference[name], disturbed[name])))
        return {
            name: recommend(seeds, np.hstack(errors[name]), np.hstack(sensitivities[name]), scales[name], self.format)
            for name in errors
        }

    def _scales(self, seeds: Sequence[int]) -> dict[str, float]:
        parts = [TrialBatch(self.operator, self.format, chunk).reference for chunk in chunks(self.operator, seeds)]
        return scales_of({name: np.ma.concatenate([part[name] for part in parts]) for name in parts[0]})

    def validate(self, seeds: Sequence[int], candidates: Sequence[Tolerances]) -> list[Validation]:
        """Measures how each set of tolerances fares on the same trials. A bug is judged where it is planted."""
        in_output, in_gradient = self.operator.mutant_names()
        if all(list(tolerances) == [OUTPUT] for tolerances in candidates):
            in_gradient = ()
        correct: list[dict[str, list]] = [defaultdict(list) for _ in candidates]
        planted: list[dict[str, list]] = [defaultdict(list) for _ in candidates]
        for trials, results in self._stage("validating", seeds):
            for tolerances, record in zip(candidates, correct, strict=True):
                for name, excess in _excess(tolerances, trials.reference, results).items():
                    record[name].append(excess)
            for mutant in (*in_output, *in_gradient):
                wrong = trials.mutated(mutant, mutant in in_gradient)
                for tolerances, record in zip(candidates, planted, strict=True):
                    found = _excess(tolerances, trials.reference, wrong)
                    if found:
                        record[mutant].append(np.max(list(found.values()), axis=0))
        return [
            Validation(np.array(seeds, np.uint64), *({key: np.hstack(one[key]) for key in one} for one in records))
            for records in zip(correct, planted, strict=True)
        ]

    def failure(self, seed: int, name: str, tolerance: Tolerance) -> Failure | None:
        """Runs one trial again, for the details. None if it now passes, as it may where sums have no fixed order."""
        trials, results = self._run([seed])
        reference, candidate = comparable(trials.reference[name], results[name])
        axis = self.operator.channel_axis() if name == OUTPUT else None
        mismatch = find_mismatch(reference[0], candidate[0], tolerance, axis)
        if mismatch is None:
            return None
        cause = None
        if mismatch.cluster and name == OUTPUT:
            arrays = {key: values[0] for key, values in trials.arrays.items()}
            cause = self.operator.explain(arrays, mismatch.cluster.channel)
        return Failure(seed, name, self.format.name, mismatch, cause)

    def arrays(self, seed: int) -> Arrays:
        """Gives the inputs of one trial and the results of both sides.

        NaN marks the gradients that the reference did not measure.
        """
        trials, results = self._run([seed])
        sides = {"input": {**trials.arrays, "incoming": trials.incoming}, "reference": trials.reference}
        return {
            f"{side}/{name}": np.ma.filled(values, np.nan)[0]
            for side, arrays in {**sides, "candidate": results}.items()
            for name, values in arrays.items()
        }


def _excess(tolerances: Tolerances, reference: Arrays, results: Arrays) -> Arrays:
    return {
        name: one.excess(*comparable(reference[name], results[name]))
        for name, one in tolerances.items()
        if name in results
    }


def calibrate(
    name: str, operator: Operator, policy: Policy, plan: Plan, device: backend.Device, progress: Progress
) -> Calibration:
    """Raises `MpexpError` if the layer does not run even in float32. Float32 is true float32."""
    result = _in_true_float32(name, operator, policy, plan, device, progress)
    if policy.name != "float32" or not device.tensor_float32 or not result.validation:
        return result
    with backend.active().running_on(device.kind), device.arithmetic(True)():
        layer = LayerTrials(operator, FLOAT32, plan.execution, progress)
        (found,) = layer.validate(plan.setting_seeds(), [result.tolerances])
    if not found.flaky:
        return result
    message = (
        f"The tolerance is for true float32. With TensorFloat-32, as this GPU has it, {len(found.failed_seeds):,} of "
        f"{len(found.seeds):,} trials miss it, by up to {found.worst_excess.max():,.0f} times. Start your test with: "
        f"{backend.active().tensor_float32_off}"
    )
    return replace(result, findings=(*result.findings, Finding("device", "warn", message)))


def _in_true_float32(
    name: str, operator: Operator, policy: Policy, plan: Plan, device: backend.Device, progress: Progress
) -> Calibration:
    modes = backend.active().executions
    if plan.execution not in (Execution.AUTO, *modes):
        raise MpexpError(
            f"{keras.backend.backend()} has no {plan.execution} mode. Choose from: auto, {', '.join(modes)}."
        )
    trials, seeds = len(plan.validating_seeds()), plan.setting_seeds()
    result = Calibration(name, policy.name, plan.seed, trials, device.name, keras.backend.backend())
    with backend.active().running_on(device.kind), device.arithmetic(False)():
        try:
            with running_layer():
                cautions = tuple(Finding("reference", "warn", text) for text in operator.vet(policy.compute_dtype))
            float32 = LayerTrials(operator, FLOAT32, plan.execution, progress)
            if policy.name == "float32":
                return _calibrate(replace(result, findings=cautions), plan, float32, float32, {})
            # A wrong formula can hide in the rounding of half precision, but not in that of float32.
            in_float32 = float32.measure("checking in float32", seeds[:PILOT_TRIALS])
        except LayerCrashError as crash:
            raise ModelError(f"The layer does not run even in float32. {crash}") from crash.__cause__
        wrong = {key: quantity for key, quantity in in_float32.items() if quantity.condition in WRONG}
        try:
            candidate = LayerTrials(operator, policy, plan.execution, progress)
            return _calibrate(replace(result, findings=cautions), plan, candidate, float32, wrong)
        except LayerCrashError as crash:
            message = f"The layer runs in float32 and crashes under {policy.name}. {crash}"
            return replace(result, findings=(Finding("execution", "fail", message),))


def _calibrate(
    result: Calibration, plan: Plan, candidate: LayerTrials, float32: LayerTrials, wrong: dict[str, Quantity]
) -> Calibration:
    seeds, dtype = plan.setting_seeds(), candidate.format.name
    quantities = {**candidate.measure("setting the tolerance", seeds), **wrong}
    result = replace(result, execution=candidate.compiled.execution, setting_trials=len(seeds), quantities=quantities)
    rounded = candidate.operator.round_inputs
    found = [one for pair in quantities.items() for one in findings.accuracy(*pair, dtype, rounded)]
    compute_dtype = candidate.compiled.layer.compute_dtype
    if compute_dtype != dtype:
        found.append(
            Finding("dtypes", "warn", f"The layer sets its own dtype, so it computes in {compute_dtype}, not {dtype}.")
        )
    failures: list[Failure | None] = []
    output, given = quantities[OUTPUT], plan.given()
    if output.covering and output.condition not in WRONG and (output.tolerance or given):
        # Where no tolerance is recommended, the covering one still shows which bugs any tolerance could catch.
        measured = result.tolerances if output.tolerance else {OUTPUT: output.covering}
        validation, *others = candidate.validate(
            plan.validating_seeds(), [measured, *([{OUTPUT: given}] if given else [])]
        )
        if given:
            judged = findings.judge(given, others[0], validation)
            result = replace(result, given=judged)
            found.append(findings.given_tolerance(judged))
            failures.append(_worst_failure(candidate, judged.validation, {OUTPUT: given}))
        if output.tolerance:
            result = replace(result, validation=validation)
            found += [findings.flake_rate(validation), findings.mutants(validation)]
            failures.append(_worst_failure(candidate, validation, measured))
    elif given:
        found.append(Finding("given_tolerance", "skip", "A tolerance cannot be judged on a layer that is itself off."))
    refused = next((key for key, one in quantities.items() if not one.tolerance), None)
    if refused and not any(failure and failure.quantity == refused for failure in failures):
        where, one = float32 if refused in wrong else candidate, quantities[refused]
        failures.append(where.failure(one.worst_seed, refused, within(one.limit, one.scale, where.format)))
    replayed = {} if plan.replay is None else candidate.arrays(plan.replay)
    return replace(
        result, findings=(*result.findings, *found), failures=tuple(filter(None, failures)), replayed=replayed
    )


def _worst_failure(candidate: LayerTrials, validation: Validation, tolerances: Tolerances) -> Failure | None:
    if not validation.failed_seeds:
        return None
    trial = validation.worst_excess.argmax()
    name = max(validation.excess, key=lambda name: validation.excess[name][trial])
    return candidate.failure(int(validation.seeds[trial]), name, tolerances[name])
