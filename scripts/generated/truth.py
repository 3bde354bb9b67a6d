"""A case is labelled by plain training: `fit` in float32 and under the policy, from the same weights and batches.

A trained model is scored by its loss on the training rows in inference mode. The policy's run is

- harmed if it crashes or goes non-finite, or if its score is over 1.5 times float32's and over 1.25 times the worst
  of that and four more float32 runs, from weights jittered by a roundoff;
- as good if its score is at most 1.1 times float32's, or no higher than the worst of those runs.

A case is `faulty` if it has a hazard and is harmed, and `healthy` if it has none and is as good. Any other is
`unclear`, as is one whose float32 run is not finite or ends with a higher training loss than it began with.
Training executes as Keras chooses, so a label holds for one backend and one kind of device.
"""

from dataclasses import dataclass
from typing import Literal

import keras
import numpy as np

from .cases import Case

CLEARLY_WORSE = 1.5
BEYOND_SPREAD = 1.25
AS_GOOD = 1.1
JITTERED_RUNS = 4
ROUNDOFF = {"mixed_float16": 2.0**-11, "mixed_bfloat16": 2.0**-8}

Outcome = Literal["crash", "non-finite", "worse", "slightly worse", "as good", "float32 diverged"]
HARMS = ("crash", "non-finite", "worse")


@dataclass(frozen=True)
class Truth:
    label: Literal["faulty", "healthy", "unclear"]
    outcome: Outcome
    detail: str = ""


@dataclass(frozen=True)
class Run:
    score: float
    """This is NaN if any loss was not finite."""
    learned: bool


def build_under(case: Case, policy: str) -> keras.Model:
    """Builds the model and its optimizer's state, and leaves the global policy as it was."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        keras.utils.set_random_seed(case.seed)
        model = case.build()
    finally:
        keras.config.set_dtype_policy(previous)
    model.optimizer.build(model.trainable_variables)
    return model


def train(model: keras.Model, case: Case) -> Run:
    history = model.fit(*case.data, batch_size=case.batch_size, epochs=case.epochs, shuffle=False, verbose=0)
    losses = history.history["loss"]
    if not np.isfinite(losses).all():
        return Run(np.nan, learned=False)
    score = model.evaluate(*case.data, batch_size=case.batch_size, verbose=0, return_dict=True)["loss"]
    return Run(score if np.isfinite(score) else np.nan, learned=losses[-1] < losses[0])


class Reference:
    """The float32 model can train again from near its start without being compiled again."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.model = build_under(case, "float32")
        self.first_weights = [np.array(weight) for weight in self.model.get_weights()]
        self.first_state = [np.array(variable.numpy()) for variable in self.model.optimizer.variables]

    def train_jittered(self, repeat: int) -> Run:
        random = np.random.default_rng([self.case.seed, repeat])
        self.model.set_weights(self.first_weights)
        for variable, value in zip(self.model.optimizer.variables, self.first_state, strict=True):
            variable.assign(value)
        for variable in self.model.trainable_variables:
            factors = 1 + ROUNDOFF[self.case.policy] * random.uniform(-1, 1, variable.shape)
            variable.assign((variable.numpy() * factors).astype("float32"))
        return train(self.model, self.case)


def compare(case: Case) -> tuple[Outcome, str]:
    """Trains both sides. An error in float32 is the generator's own, and is raised."""
    reference = Reference(case)
    first = train(reference.model, case)
    if np.isnan(first.score) or not first.learned:
        return "float32 diverged", ""
    try:
        model = build_under(case, case.policy)
        model.set_weights(reference.first_weights)
        score = train(model, case).score
    except MemoryError:
        raise
    except Exception as error:
        return "crash", type(error).__name__
    if np.isnan(score):
        return "non-finite", ""
    ratio = score / first.score
    detail = f"{ratio:.2f} times float32's loss"
    if ratio <= AS_GOOD:
        return "as good", detail
    if case.hazard and ratio <= CLEARLY_WORSE:
        return "slightly worse", detail
    repeats = [reference.train_jittered(repeat).score for repeat in range(JITTERED_RUNS)]
    if np.isnan(repeats).any():
        return "float32 diverged", "from jittered weights"
    worst = max(first.score, *repeats)
    detail += f", whose spread reaches {worst / first.score:.2f}"
    if score <= worst:
        return "as good", detail
    if ratio > CLEARLY_WORSE and score > BEYOND_SPREAD * worst:
        return "worse", detail
    return "slightly worse", detail


def find_truth(case: Case) -> Truth:
    outcome, detail = compare(case)
    if case.hazard and outcome in HARMS:
        return Truth("faulty", outcome, detail)
    if not case.hazard and outcome == "as good":
        return Truth("healthy", outcome, detail)
    return Truth("unclear", outcome, detail)
