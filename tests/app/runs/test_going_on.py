"""Going on after a failure, an edit or a change of the precision."""

import json
import shlex

import numpy as np
import pytest

from mpexp.watching.incident import Incident
from tests.app.project import curve, roles
from tests.app.runs.folders import (
    CSV,
    IN_THE_PROJECT,
    RESUMED,
    STOP,
    TRAIN,
    UNSCANNED,
    contents,
    copy_net,
    spiked,
    stored,
    training,
    weights,
)

pytestmark = pytest.mark.slow


def printed_way_on(result):
    return shlex.split(result.out.partition("rerun the command with: ")[2].splitlines()[0])


def test_the_same_command_fails_again_and_changes_nothing(command, project):
    overflowing = [*TRAIN, *spiked("norm", 6), *RESUMED]
    first = command(*overflowing)
    before = contents(project.folder / "run"), stored(project)
    second = command(*overflowing)
    assert (first.status, second.status, "Culprit norm" in second.out) == (3, 3, True), second
    assert (contents(project.folder / "run"), stored(project)) == before
    assert command(*overflowing, "train.epochs=4").status == 3


@pytest.mark.parametrize("front", ["share", "norm"])
def test_a_failed_training_goes_on_from_its_last_good_checkpoint_with_the_printed_repair(command, project, front):
    failing = [*TRAIN, *spiked(front, 9), "train.epochs=4", *CSV]
    failed = command(*failing, "hydra.run.dir=run")
    before = training(project)
    assert (failed.status, before["good_steps"], before["last_good"]) == (3, 9, "last_good.keras"), failed
    at_the_incident = Incident.load(project.folder / "run" / before["incident"]).variables
    np.testing.assert_equal(weights(project.folder / "run/last_good.keras"), list(at_the_incident.values()))

    repaired = command(*failing, *printed_way_on(failed))
    after, (old, new) = training(project), project.runs()
    assert (repaired.status, "resuming after epoch 2" in repaired.out) == (0, True), repaired
    assert after["changes"] == [{"step": 8, "key": "policy.keep_float32", "before": "[]", "after": f'["{front}"]'}]
    assert (after["epochs"][:2], after["incident"]) == (before["epochs"][:2], None)
    assert len((project.folder / "run/log.csv").read_text().splitlines()) == 1 + 4
    assert training(project, "run/previous-1") == before
    assert (project.folder / "run/previous-1" / before["incident"]).is_dir()
    assert [run.data.tags["verdict"] for run in (old, new)] == ["fail", "pass"]
    assert (new.data.tags["resumed_from"], "from step 8" in new.data.tags["changes"]) == (old.info.run_id, True)
    assert curve(project, new, "loss")[:8] == curve(project, old, "loss")[:8]
    assert np.isfinite(curve(project, new, "loss")).all()


def test_a_failure_that_no_checkpoint_precedes_starts_again(command, project):
    failing = [*UNSCANNED, *spiked("norm", 1), *RESUMED]
    assert command(*failing).status == 3
    result = command(*failing, "policy.keep_float32=[norm]")
    assert (result.status, "starts from the beginning" in result.out, training(project)["changes"]) == (0, True, [])


@pytest.mark.parametrize(
    ("before", "after"),
    [("mixed_float16", "float32"), ("float16", "mixed_float16"), ("float8", "mixed_bfloat16")],
)
def test_a_training_goes_on_under_a_wider_policy_but_not_back(command, project, before, after):
    adam = ["model.source=net.py:bare", "model.loss=mse", "dataset.source=net.py:split", "optimizer.epsilon=1e-3"]
    going_on = [*UNSCANNED, *adam, *RESUMED]
    assert command(*going_on, f"policy={before}").status == 0
    ended = command(*going_on, f"policy={after}")
    assert (ended.status, "no step would use the new precision" in ended.err) == (1, True), ended
    assert command(*going_on, f"policy={after}", "train.epochs=4").status == 0
    result = training(project)
    assert result["changes"] == [{"step": 18, "key": "policy", "before": before, "after": after}]
    assert result["epochs"][3]["loss"] < result["epochs"][1]["loss"]
    back = command(*going_on, f"policy={before}", "train.epochs=5")
    assert (back.status, f"with policy={after}" in back.err) == (1, True), back


def test_a_pin_that_was_left_out_is_refused(command):
    assert command(*UNSCANNED, *RESUMED, "policy.keep_float32=[hidden]").status == 0
    result = command(*UNSCANNED, *RESUMED, "train.epochs=4")
    assert (result.status, "policy.keep_float32" in result.err) == (1, True)


def test_a_sweep_goes_on_with_a_repair_and_keeps_the_jobs_that_passed(command, project):
    sweep = ["-m", *UNSCANNED, *spiked("share", "9,99"), "hydra.sweep.dir=sweep", "resume=true"]
    assert command(*sweep).status == 3
    passed = training(project, "sweep/1")
    result = command(*sweep, "policy.keep_float32=[share]")
    assert (result.status, "resuming after epoch 2" in result.out, "keep their results" in result.err) == (
        0,
        True,
        True,
    )
    assert (training(project, "sweep/0")["verdict"], training(project, "sweep/1")) == ("pass", passed)
    assert command(*sweep, "policy.keep_float32=[share]").status == 0
    assert len(roles(project.runs(), "train")) == 3


def test_a_checkpoint_gives_a_callback_no_text(command, project):
    keep = ["+callbacks.keep={_target_:keras.callbacks.ModelCheckpoint,filepath:run/best.keras}"]
    assert command(*UNSCANNED, *keep, *RESUMED).status == 0
    arrays = dict(np.load(project.folder / "run/checkpoint.npz"))
    manifest = json.loads(arrays["manifest"].item())
    manifest["callbacks"][1] |= {"filepath": "elsewhere/other.keras", "monitor": 3}
    np.savez(project.folder / "run/checkpoint.npz", **arrays | {"manifest": json.dumps(manifest)})
    assert command(*UNSCANNED, *keep, *RESUMED, "train.epochs=4").status == 0
    assert not (project.folder / "elsewhere").exists()
    np.testing.assert_equal(*(weights(project.folder / "run" / name) for name in ("best.keras", "model.keras")))


def test_an_edited_learning_rate_is_used_and_recorded(project):
    copy_net(project)
    assert project.run(*UNSCANNED, *IN_THE_PROJECT, *RESUMED, "train.epochs=1").status == 0
    copy_net(project, ("Adam(0.02)", "Adam(0.0001)"))
    assert project.run(*UNSCANNED, *IN_THE_PROJECT, *RESUMED, "train.epochs=2").status == 0
    result, (run,) = training(project), project.runs()
    assert [logs["learning_rate"] for logs in result["epochs"]] == pytest.approx([0.02, 0.0001])
    assert {"step": 4, "key": "optimizer.learning_rate", "before": 0.02, "after": 0.0001} in result["changes"]
    assert run.data.tags["changed.optimizer.learning_rate"] == "0.0001"


def test_a_fix_in_an_imported_module_is_noticed(project):
    copy_net(project)
    (project.folder / "outer.py").write_text("from net import build, stream\n")
    sources = ["model.source=outer.py:build", "dataset.source=outer.py:stream"]
    failing = [*UNSCANNED, *spiked("norm", 9), *sources, *RESUMED]
    assert project.run(*failing).status == 3
    copy_net(project, ('[Norm(name="norm")]', '[Norm(name="norm", dtype="float32")]'))
    result = project.run(*failing)
    assert (result.status, "resuming after epoch 2" in result.out) == (0, True), result


@pytest.mark.parametrize(
    ("edit", "words"),
    [(("import os", "import os  # A comment."), "have changed"), (("width=8", "width=9"), "from the beginning")],
)
def test_a_stopped_job_of_a_sweep_goes_on_after_an_edit_if_it_can(project, edit, words):
    copy_net(project)
    sweep = ["-m", *UNSCANNED, *IN_THE_PROJECT, *CSV, "+callbacks.stop._target_=net.Stop", "hydra.sweep.dir=sweep"]
    assert project.run(*sweep, env={"STOP_AT": "step 9"}).status == 143
    copy_net(project, edit)
    result = project.run(*sweep, "resume=true")
    assert (result.status, words in result.err) == (0, True), result
    assert ("resuming after batch 2 of epoch 3" in result.out) == (words == "have changed")
    epochs = [line.partition(",")[0] for line in (project.folder / "sweep/0/log.csv").read_text().splitlines()]
    assert epochs == ["epoch", "0", "1", "2"]


def test_a_damaged_checkpoint_is_refused_alone_and_set_aside_in_a_sweep(command, project, monkeypatch):
    sweep = ["-m", *UNSCANNED, *STOP, "hydra.sweep.dir=sweep", "resume=true"]
    monkeypatch.setenv("STOP_AT", "step 5")
    assert command(*sweep).status == 143
    (project.folder / "sweep/0/checkpoint.npz").write_bytes(b"half of a file")
    alone = command(*UNSCANNED, *STOP, "hydra.run.dir=sweep/0", "resume=true")
    assert (alone.status, "cannot be read" in alone.err) == (1, True)
    swept = command(*sweep)
    assert (swept.status, "starts from the beginning" in swept.err) == (0, True), swept
    assert (project.folder / "sweep/0/previous-1/checkpoint.npz").exists()
