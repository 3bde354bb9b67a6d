"""An operator under one policy, run on seeded trials beside its reference."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mpexp.calibration.compiled import CompiledLayer
from mpexp.calibration.mismatch import find_mismatch
from mpexp.calibration.operators.operator import Arrays, Operator
from mpexp.calibration.recommendation import recommend, scales_of, within
from mpexp.calibration.result import OUTPUT, Failure, Quantity, Validation
from mpexp.calibration.tolerance import Tolerance
from mpexp.calibration.trials import Trials, chunks, comparable
from mpexp.errors import MpexpError
from mpexp.formats import FORMATS
from mpexp.progress import Observer
from mpexp.settings import Policy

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


class Bench:
    def __init__(self, operator: Operator, policy: Policy, execution: str, observer: Observer) -> None:
        self._operator, self._observer = operator, observer
        self.format = FORMATS[policy.compute_dtype]
        with running_layer():
            self.compiled = CompiledLayer(operator, policy.name, execution, operator.draw(np.random.default_rng(0)))

    def _run(self, seeds: Sequence[int]) -> tuple[Trials, Arrays]:
        trials = Trials(self._operator, self.format, seeds)
        expected = trials.reference
        with running_layer():
            results = self.compiled(trials.arrays, trials.incoming)
        # Broadcasting must never hide a wrong shape, nor a missing gradient go uncompared.
        shapes = [{name: values.shape[1:] for name, values in side.items()} for side in (results, expected)]
        if shapes[0] != shapes[1]:
            raise LayerCrashError(f"It returns the shapes {shapes[0]}, and the reference {shapes[1]}.")
        return trials, results

    def _stage(self, name: str, seeds: Sequence[int]) -> Iterator[tuple[Trials, Arrays]]:
        self._observer.begin(name, len(seeds))
        for chunk in chunks(self._operator, range(len(seeds))):
            yield self._run([seeds[index] for index in chunk])
            for index in chunk:
                self._observer.step(index, {})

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
        parts = [Trials(self._operator, self.format, chunk).reference for chunk in chunks(self._operator, seeds)]
        return scales_of({name: np.ma.concatenate([part[name] for part in parts]) for name in parts[0]})

    def validate(self, seeds: Sequence[int], candidates: Sequence[Tolerances]) -> list[Validation]:
        """How each set of tolerances fares on the same trials. A bug is judged where it is planted."""
        in_output, in_gradient = self._operator.mutant_names()
        if all(list(tolerances) == [OUTPUT] for tolerances in candidates):
            in_gradient = ()
        own: list[dict[str, list]] = [defaultdict(list) for _ in candidates]
        planted: list[dict[str, list]] = [defaultdict(list) for _ in candidates]
        for trials, results in self._stage("validating", seeds):
            for tolerances, record in zip(candidates, own, strict=True):
                for name, excess in _excess(tolerances, trials.reference, results).items():
                    record[name].append(excess)
            for mutant in (*in_output, *in_gradient):
                wrong = trials.mutated(mutant, mutant in in_gradient)
                for tolerances, record in zip(candidates, planted, strict=True):
                    if found := _excess(tolerances, trials.reference, wrong):
                        record[mutant].append(np.max(list(found.values()), axis=0))
        return [
            Validation(np.array(seeds, np.uint64), *({key: np.hstack(one[key]) for key in one} for one in records))
            for records in zip(own, planted, strict=True)
        ]

    def failure(self, seed: int, name: str, tolerance: Tolerance) -> Failure | None:
        """Runs one trial again, for the details. None if it now passes, as it may where sums have no fixed order."""
        trials, results = self._run([seed])
        reference, candidate = comparable(trials.reference[name], results[name])
        axis = self._operator.channel_axis() if name == OUTPUT else None
        mismatch = find_mismatch(reference[0], candidate[0], tolerance, axis)
        if mismatch is None:
            return None
        cause = None
        if mismatch.cluster and name == OUTPUT:
            arrays = {key: values[0] for key, values in trials.arrays.items()}
            cause = self._operator.explain(arrays, mismatch.cluster.channel)
        return Failure(seed, name, self.format.name, mismatch, cause)

    def arrays(self, seed: int) -> Arrays:
        """Everything about one trial. NaN marks the gradients that the reference did not measure."""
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
