"""Before a failure is put down to the precision: is it the builder's fault, or mpexp's own?"""

import contextlib
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpexp.errors import ModelError, MpexpError, raise_if_out_of_memory, summarise
from mpexp.evidence import Evidence
from mpexp.formats.closeness import SAME, relative_error
from mpexp.keras_support.paths import trained_paths
from mpexp.keras_support.quantization import require_quantized
from mpexp.settings import FLOAT32, Policy
from mpexp.subject.capture import Capture
from mpexp.subject.habits import failure_of
from mpexp.subject.paired import PairedTrainer
from mpexp.subject.runner import BUILD, Runner

PACKAGE = Path(__file__).parents[1]
RULE = "An audit calls it several times, and it must make the same model each time."


def require_something_quantized(trainer: PairedTrainer, policy: Policy) -> None:
    """A crash is left for the audit to explain."""
    quantization, unpinned = policy.precision.quantization, replace(policy, keep_float32=(), keep_bfloat16=())
    if quantization:
        failure_of(
            lambda: require_quantized(trainer.candidate(unpinned, trainer.device.tensor_float32).model, quantization)
        )


def require_policys_fault(trainer: PairedTrainer, error: Exception, phase: str) -> None:
    """A crash that float32 shares is not the policy's, and nor is one that only mpexp's own code took part in."""
    if isinstance(error, ModelError) or _is_mpexps_own(error):
        raise error
    if phase == "in the forward pass":
        failure = failure_of(lambda: Capture(trainer.reference, trainer.schedule[0], trainer.feed.trains))
        if failure:
            raise ModelError(
                "The model runs, but cannot be replayed even in float32. Its layers must run eagerly and keep their "
                f"state in Keras variables. {failure}"
            ) from error


def _is_mpexps_own(error: Exception) -> bool:
    files = {Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)} - {Path(contextlib.__file__)}
    return error.__cause__ is None and all(file.is_relative_to(PACKAGE) for file in files)


def require_repeatable(trainer: PairedTrainer, evidence: Evidence) -> None:
    try:
        twins = [trainer.reference, trainer.build_again(FLOAT32)]
    except Exception as error:
        raise_if_out_of_memory(error)
        raise ModelError(f"The builder raises when called again, even in float32. {RULE} {summarise(error)}") from error
    crash = evidence.crash
    if crash and crash.phase == "while building" and not failure_of(lambda: trainer.build_again(evidence.policy)):
        raise ModelError(f"The builder raised once, but not when it was called again. {RULE} {crash.error}")

    def results(runner: Runner) -> np.ndarray:
        runner.load(evidence.baseline.initial_state)
        return Capture(runner, trainer.schedule[0], not evidence.is_scan).results()

    shapes = [{name: tuple(variable.shape) for name, variable in twin.variables.items()} for twin in twins]
    if shapes[0] != shapes[1]:
        raise ModelError(f"Two calls of the builder give models with different weights. {RULE}")
    first, again, other = map(results, (twins[0], twins[0], twins[1]))
    # A model that draws unseeded numbers as it runs differs even from itself, and that is allowed.
    if relative_error(first, again) < SAME and relative_error(first, other) > 10 * SAME:
        raise ModelError(
            f"Two float32 models from the builder give different outputs with the same weights. {RULE} "
            "Seed its random constants, as in np.random.default_rng(0), or keep them in weights with add_weight."
        )


def whose_fault(trainer: PairedTrainer, failure: BaseException) -> MpexpError:
    """Explains a float32 model that did not run in mpexp's hands."""
    try:
        model = trainer.run_plainly()
    except Exception as error:
        raise_if_out_of_memory(error)
        return ModelError(f"The model does not run even in float32. {summarise(failure)}")
    late = [name for name in trained_paths(model) if name not in trainer.reference.weights] if trainer.is_built else []
    if late:
        return ModelError(f"The model creates {late[0]} only as it runs, so its two sides cannot share it. {BUILD}")
    return MpexpError(
        f"The model's own {'fit' if trainer.feed.trains else 'predict'} works in float32, but mpexp could not run it, "
        f"so the fault is mpexp's. Try execution=eager, and report this with its traceback. {summarise(failure)}"
    )
