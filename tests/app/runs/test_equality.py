"""A training that is stopped anywhere and resumed is the unbroken one, in everything that a user can see."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from tests.app.project import curve
from tests.app.runs.folders import CSV, NET, STOP, TRAIN, spiked, training, weights
from tests.app.runs.net import STEPS_PER_EPOCH

EPOCHS, SPIKE = 3, 6
STEPS = EPOCHS * STEPS_PER_EPOCH
CALLBACKS = [
    *CSV,
    "callbacks=early_stopping",
    "callbacks.early_stopping.monitor=loss",
    "+callbacks.plateau={_target_:keras.callbacks.ReduceLROnPlateau,monitor:loss,patience:1,min_delta:9.0}",
]
FAULTS = {
    "none": ["+model.args.fronts=[dropout]"],
    "none, from a stream": ["+model.args.fronts=[dropout]", f"dataset.source={NET}:stream"],
    "NaN": spiked("share", SPIKE),
    "silent": spiked("norm", SPIKE),
}
OF_THE_ATTEMPT = ("command", "incident")
"""The tags that hold the command line or the folder."""


@dataclass(frozen=True)
class Case:
    validates: bool
    has_callbacks: bool
    fault: str

    @property
    def arguments(self):
        data = f"+dataset.args.validation_scale={int(self.validates)}"
        return [*TRAIN, *FAULTS[self.fault], data, *CALLBACKS * self.has_callbacks, *STOP, "resume=true"]

    @property
    def places(self):
        """Every one that it reaches. A NaN ends it."""
        steps = SPIKE + 1 if self.fault == "NaN" else STEPS
        validations = range(steps // STEPS_PER_EPOCH if self.validates else 0)
        return [*(f"step {step}" for step in range(steps)), *(f"validation {epoch}" for epoch in validations)]


CASES = [Case(validates, has, fault) for validates in (False, True) for has in (False, True) for fault in FAULTS]


def visible(project, name):
    """What the folder and its MLflow run hold, less what tells when and where it ran."""
    folder, result = project.folder / name, training(project, name)
    run = project.store().client.get_run(result.pop("run_id"))
    if result["repair"]:
        result["repair"]["metrics"].pop("step_seconds", None)
    files = {str(file.relative_to(folder)) for file in folder.rglob("*")}
    return {
        "result": result,
        # Which checkpoints were taken depends on where it was stopped.
        "files": {file for file in files if not file.startswith("checkpoint")},
        "weights": {file.name: weights(file) for file in folder.glob("*.keras")},
        "log": [file.read_text() for file in folder.glob("log.csv")],
        "incidents": [json.loads(file.read_text()) for file in folder.rglob("incident.json")],
        "status": run.info.status,
        "tags": {key: value for key, value in run.data.tags.items() if key not in OF_THE_ATTEMPT},
        "params": run.data.params,
        "curves": {metric: curve(project, run, metric) for metric in run.data.metrics},
        "artifacts": {file.path for file in project.store().client.list_artifacts(run.info.run_id)},
    }


@pytest.fixture
def assert_resumes_alike(command, project, monkeypatch):
    unbroken, broken = {}, []

    def check(case, place):
        if case not in unbroken:
            name = f"whole-{len(unbroken)}"
            unbroken[case] = command(*case.arguments, f"hydra.run.dir={name}").status, visible(project, name)
        broken.append(name := f"parts-{len(broken)}")
        (project.folder / "stopped").unlink(missing_ok=True)
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", place)
            stopped = command(*case.arguments, f"hydra.run.dir={name}")
        assert (stopped.status, (project.folder / name / "training.json").exists()) == (143, False), stopped
        resumed = command(*case.arguments, f"hydra.run.dir={name}")
        assert "resuming" in resumed.out, resumed
        assert resumed.status == unbroken[case][0] == (0 if case.fault.startswith("none") else 3), resumed
        found, expected = visible(project, name), unbroken[case][1]
        if (case.fault, place) == ("NaN", f"step {SPIKE}"):
            # The stopped attempt had saved its incident already. Nothing is deleted, so that one is set aside.
            assert found["incidents"] == expected["incidents"] * 2
            found["incidents"].pop()
            for kind in ("files", "artifacts"):
                found[kind] = {file for file in found[kind] if not file.startswith("previous-1")}
        np.testing.assert_equal(found, expected)

    return check


@pytest.mark.slow
@given(st.sampled_from(CASES).flatmap(lambda case: st.tuples(st.just(case), st.sampled_from(case.places))))
@example((Case(True, True, "none"), f"step {STEPS_PER_EPOCH - 1}"))
@example((Case(False, False, "silent"), f"step {STEPS - 1}"))
@settings(
    max_examples=4,
    derandomize=True,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
def test_a_training_that_is_stopped_and_resumed_is_the_unbroken_one(assert_resumes_alike, stop):
    assert_resumes_alike(*stop)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_is_so_at_every_step(assert_resumes_alike, case):
    for place in case.places:
        assert_resumes_alike(case, place)
