"""Version 1 of a training's files and of a sweep's roster must always open. Never regenerate them.

`training/` holds them from `mpexp -m TRAIN train.epochs=2`.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from mpexp.sweeps.matching import differing_keys
from mpexp.sweeps.roster import Roster
from tests.small import tensorflow_only

STORED = Path(__file__).with_name("training")
TRAIN = ["task=train", "model=mlp", "model.hidden=[4]", "dataset.rows=128", "callbacks=early_stopping"]

pytestmark = tensorflow_only


def test_a_stored_checkpoint_is_trained_on(command, project):
    shutil.copytree(STORED, project.folder / "outputs")
    result = command(*TRAIN, "train.epochs=3", "hydra.run.dir=outputs", "resume=true")
    assert (result.status, "resuming after epoch 2" in result.out, "Warning" in result.err) == (0, True, False), result
    stored, now = json.loads((STORED / "training.json").read_text()), project.read("training.json")[-1]
    assert stored.keys() <= now.keys()
    assert now["epochs"][:2] == stored["epochs"]
    assert now["metrics"]["loss"] < stored["metrics"]["loss"]


def test_a_stored_roster_names_the_same_jobs(command, project):
    shutil.copytree(STORED, project.folder / "multirun")
    assert command("-m", *TRAIN, "train.epochs=2", "hydra.sweep.dir=multirun", "resume=true").status == 0
    stored, now = (Roster.from_json((one / "sweep.json").read_bytes()) for one in (STORED, project.folder / "multirun"))
    (before,), (after,) = stored.jobs, now.jobs
    assert replace(after, settings=before.settings, overridden=None, repair=None) == before
    assert before.settings.items() <= after.settings.items()
    assert differing_keys(before, after) == []
