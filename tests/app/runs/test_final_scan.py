"""A training ends with a scan of its weights, which finds the overflows that its steps did not show."""

import keras
import pytest

from tests.app.runs.folders import NET, RESUMED, TRAIN, training
from tests.app.runs.net import data

pytestmark = pytest.mark.slow

RECURRENT = ["+model.args.fronts=[cell]", "+dataset.args.scale=300", "+dataset.args.validation_scale=300"]


def scan_of(result):
    (finding,) = [one for one in result["findings"] if one["check"] == "final_scan"]
    return finding


@pytest.mark.parametrize("rows", ["data", "stream"])
def test_an_overflow_in_the_validation_rows_fails_and_is_repaired_without_training_again(command, project, rows):
    held_out = [f"dataset.source={NET}:{rows}", "+dataset.args.validation_scale=300"]
    overflowing = [*TRAIN, "+model.args.fronts=[norm]", *held_out, *RESUMED]
    failed, before = command(*overflowing), training(project)
    assert (failed.status, [one["where"] for one in before["culprits"]]) == (3, ["norm"]), failed
    assert ("Only validation rows" in scan_of(before)["message"], "confirmed by a scan" in failed.out) == (True, True)
    repaired, after = command(*overflowing, "policy.keep_float32=[norm]"), training(project)
    assert (repaired.status, "Epoch" in repaired.out, scan_of(after)["status"]) == (0, False, "pass"), repaired
    loss, _ = keras.saving.load_model("run/model.keras").evaluate(*data(validation_scale=300)["validation"], verbose=0)
    assert after["metrics"]["val_loss"] == pytest.approx(loss, rel=1e-3) != before["metrics"]["val_loss"]


def test_an_overflow_in_the_training_rows_is_not_mended_by_a_pin_at_the_end(command, project):
    unwatched = [*TRAIN, *RECURRENT, "monitor.headroom=false", *RESUMED]
    assert (command(*unwatched).status, training(project)["good_steps"]) == (3, 0)
    repaired = command(*unwatched, "policy.keep_float32=[rnn]")
    assert (repaired.status, "Epoch 1/3" in repaired.out) == (0, True), repaired


def test_the_sample_is_bounded_and_holds_the_largest_rows(command, project):
    project.add(
        "def large():\n"
        f"    from {NET} import rows\n"
        "    held_x, held_y = rows(5000)\n"
        "    held_x[1234] *= 1000\n"
        "    return {'train': rows(5000), 'validation': (held_x, held_y)}\n"
    )
    large = [*TRAIN, "dataset.source=net.py:large", "train.epochs=1", "hydra.run.dir=run"]
    assert command(*large).status == 0
    assert "1,024 rows" in scan_of(training(project))["message"]
    assert command(*large, "+model.args.fronts=[norm]").status == 3


@pytest.mark.exhaustive
def test_an_overflow_inside_a_recurrent_cell_fails_on_jax(project):
    pytest.importorskip("jax")
    result = project.run("-m", *TRAIN, *RECURRENT, "backend=jax", "policy=float32,mixed_float16")
    verdicts = [(one["verdict"], len(one["culprits"])) for one in project.read("training.json")]
    assert (result.status, verdicts) == (3, [("pass", 0), ("fail", 1)]), result
