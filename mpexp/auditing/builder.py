"""Before a failure is put down to the precision: is it the builder's fault, or mpexp's own?"""

import numpy as np

from mpexp.errors import ModelError, MpexpError, raise_if_out_of_memory, tolerated
from mpexp.evidence import Evidence
from mpexp.keras_support.paths import trained_paths
from mpexp.numerics.closeness import relative_error
from mpexp.replay.capture import Capture
from mpexp.replay.crashes import summarise
from mpexp.replay.pair import SAME
from mpexp.settings import FLOAT32
from mpexp.training.paired import PairedTrainer
from mpexp.training.runner import BUILD, Runner

RULE = "An audit calls it several times, and it must make the same model each time."


def require_repeatable(trainer: PairedTrainer, evidence: Evidence) -> None:
    try:
        twins = [trainer.reference, trainer.build_again(FLOAT32)]
    except Exception as error:
        raise_if_out_of_memory(error)
        raise ModelError(f"The builder raises when called again, even in float32. {RULE} {summarise(error)}") from error
    if evidence.crash and evidence.crash.phase == "while building":
        built = None
        with tolerated():
            built = trainer.build_again(evidence.policy)
        if built:
            raise ModelError(
                f"The builder raised once, but not when it was called again. {RULE} {evidence.crash.error}"
            )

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
    """For a float32 model that did not run in mpexp's hands."""
    try:
        model = trainer.run_plainly()
    except Exception as error:
        raise_if_out_of_memory(error)
        return ModelError(f"The model does not run even in float32. {summarise(failure)}")
    with tolerated():
        if late := [name for name in trained_paths(model) if name not in trainer.reference.weights]:
            return ModelError(f"The model creates {late[0]} only as it runs, so its two sides cannot share it. {BUILD}")
    return MpexpError(
        f"The model's own {'fit' if trainer.feed.trains else 'predict'} works in float32, but mpexp could not run it, "
        f"so the fault is mpexp's. Try execution=eager, and report this with its traceback. {summarise(failure)}"
    )
