"""A verdict and its culprit do not depend on how the same model is written, or on the seed.

CI runs a sample. MPEXP_GENERATED_MODELS=20 runs every form of so many generated models, with and without a hazard.
"""

import os

import keras
import pytest

import mpexp
from scripts.generated import generate
from scripts.generated.variants import VARIANTS

pytestmark = pytest.mark.slow

FORMS = [*VARIANTS, "another_seed"]
FIRST_SEED, COUNT = 700, int(os.environ.get("MPEXP_GENERATED_MODELS", "0"))
SAMPLE = [(FIRST_SEED + index, form, True) for index, form in enumerate(FORMS)] + [(FIRST_SEED, "with_own_step", False)]
EVERY = [(FIRST_SEED + index, form, hazard) for index in range(COUNT) for hazard in (False, True) for form in FORMS]
OUTCOMES = {}


def outcome(case, seed):
    report = mpexp.audit(case.build, case.data, case.policy, seed=seed, epochs=case.epochs, batch_size=case.batch_size)
    keras.backend.clear_session()
    is_planted = bool(report.culprits and case.hazard and case.hazard.is_at(report.culprits[0].where))
    return report.verdict, is_planted


@pytest.mark.parametrize(("seed", "form", "hazard"), EVERY or SAMPLE)
def test_the_form_of_a_model_changes_neither_its_verdict_nor_its_culprit(seed, form, hazard):
    case = generate(seed, hazard)
    if (seed, hazard) not in OUTCOMES:
        OUTCOMES[seed, hazard] = outcome(case, seed)
    changed = outcome(case, seed + 1) if form == "another_seed" else outcome(VARIANTS[form](case), seed)
    assert changed == OUTCOMES[seed, hazard]
    assert hazard or changed == ("pass", False)
