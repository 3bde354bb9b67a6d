"""A later release, with new keys and a new check, still matches what was stored. Never regenerate the samples.

`settings-2/` holds version 2 of the settings: a roster and an outcome of `mpexp AUDITS`, and the checkpoint of
`mpexp TRAIN train.epochs=2`.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from mpexp.sweeps.groups import group
from mpexp.sweeps.matching import Stored, differing_keys
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.roster import Roster
from mpexp.tracking import history
from tests.app.test_configuration import request, write
from tests.released.archives import unpack
from tests.released.surface import holds
from tests.small import tensorflow_only

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
VERSION_2 = Path(__file__).with_name("settings-2")
SMALL = "model=mlp dataset.rows=128 train.epochs=2 train.execution=graph policy=mixed_bfloat16"
AUDITS = ["-m", *SMALL.split(), "~checks.loss_curve", "seed=0,1"]
TRAIN = ["task=train", "model=mlp", "model.hidden=[4]", "dataset.rows=128", "train.execution=graph"]

INVENTED_CHECK = "def check(evidence, novel=False):\n    return []\n"
INVENTED_KEY = '    invented: int = key(3, "Does nothing.", effect=Effect.MEASUREMENT, read_by=TASKS)\n'
PRINT_SETTINGS = """
import json, sys
from mpexp.app.config import composer

hydra = composer.Composer(composer.parse_arguments([]))
requests = {line: hydra.preview(hydra.compose(line.split(), sweep=False)) for line in sys.argv[1:]}
print(json.dumps({line: [one.settings, one.overridden] for line, one in requests.items()}))
"""
UNCHANGED = [
    "",
    "checks=smoke",
    "checks=[standard]",
    "checks=[smoke,layer_error]",
    "~checks.loss_curve",
    "callbacks=[early_stopping]",
]
CHANGES = {
    "invented=4": ("", "invented"),
    "checks.invented.novel=true": ("", "checks.invented.novel"),
    "checks.older.novel=true": ("", "checks.older.novel"),
    "checks=smoke checks.older.novel=false": ("checks=smoke", "checks.older.novel"),
    "checks=[standard] checks.older.novel=true": ("checks=[standard]", "checks.older.novel"),
}
"""Each command is given with the earlier one that it is compared with, and the key that tells them apart."""


def append(file, text):
    file.write_text(file.read_text(encoding="utf-8") + text, encoding="utf-8")


def copy_of(source, folder):
    for name in ("mpexp", "conf"):
        shutil.copytree(source / name, folder / name)
    return folder


def settings_under(release, all_overrides):
    """Returns the settings that the release makes of SMALL with each of the overrides."""
    lines = {overrides: f"{SMALL} {overrides}" for overrides in all_overrides}
    environment = {**os.environ, "PYTHONPATH": str(release)}
    command = [sys.executable, "-c", PRINT_SETTINGS, *lines.values()]
    done = subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    return {overrides: Stored(*printed[line]) for overrides, line in lines.items()}


@pytest.fixture(scope="module")
def earlier_release(tmp_path_factory):
    """This copy of mpexp has one more smoke check, `older`, to which the later release can add a key."""
    copy = copy_of(ROOT, tmp_path_factory.mktemp("earlier"))
    (copy / "mpexp/invented.py").write_text(INVENTED_CHECK)
    (copy / "conf/checks/older.yaml").write_text("older:\n  _target_: mpexp.invented.check\n")
    smoke = copy / "conf/checks/smoke.yaml"
    smoke.write_text(
        smoke.read_text(encoding="utf-8").replace("defaults:\n", "defaults:\n  - older\n"), encoding="utf-8"
    )
    return copy


@pytest.fixture(scope="module")
def later_release(earlier_release, tmp_path_factory):
    """This copy adds a plain key, a check, a key of a callback, and a key of `older` that smoke.yaml sets."""
    copy = copy_of(earlier_release, tmp_path_factory.mktemp("later"))
    schema = copy / "mpexp/app/config/schema/root.py"
    start, rest = schema.read_text(encoding="utf-8").split("\n    def __post_init__", 1)
    schema.write_text(f"{start}{INVENTED_KEY}\n    def __post_init__{rest}", encoding="utf-8")
    (copy / "conf/checks/invented.yaml").write_text("invented:\n  _target_: mpexp.invented.check\n  novel: false\n")
    append(copy / "conf/checks/older.yaml", "  novel: false\n")
    append(copy / "conf/checks/smoke.yaml", "older:\n  novel: true\n")
    append(copy / "conf/callbacks/early_stopping.yaml", "  start_from_epoch: 0\n")
    return copy


@pytest.fixture(scope="module")
def earlier(earlier_release):
    return settings_under(earlier_release, UNCHANGED)


@pytest.fixture(scope="module")
def later(later_release):
    return settings_under(later_release, [*UNCHANGED, *CHANGES])


@pytest.mark.parametrize("overrides", UNCHANGED)
def test_new_keys_and_checks_at_their_defaults_change_nothing(earlier, later, overrides):
    assert later[overrides].settings.keys() > earlier[overrides].settings.keys() | {"invented"}
    assert differing_keys(earlier[overrides], later[overrides]) == []


@pytest.mark.parametrize("overrides", CHANGES)
def test_a_changed_value_of_a_new_key_tells_runs_apart(earlier, later, overrides):
    before, key = CHANGES[overrides]
    assert differing_keys(earlier[before], later[overrides]) == [key]


def test_different_configurations_never_match_within_a_release_or_across_two(earlier, later):
    for one in UNCHANGED:
        for other in set(UNCHANGED) - {one}:
            assert differing_keys(later[one], later[other]), (one, other)
            assert differing_keys(earlier[one], later[other]), (one, other)


def test_what_a_users_own_file_adds_is_no_default(command, project):
    write(project, "experiment/clipped.yaml", b"# @package _global_\noptimizer:\n  clipnorm: 1.0\n")
    overridden = request(f"hydra.searchpath=[file://{project.folder}/mine]", "+experiment=clipped").overridden
    assert overridden == ["experiment", "optimizer.clipnorm"]


@tensorflow_only
@pytest.mark.parametrize("release", ["8bf2ca6", "50e84e9"])
def test_a_seed_of_the_later_release_joins_a_stored_sweep_unless_a_value_changed(project, later, release):
    unpack(release, project.folder)
    outcomes, _ = history.read_outcomes(project.store(), "audit")
    stored = [one for one in outcomes if one.report.policy == "mixed_bfloat16"]

    def seeds_with(overrides):
        added = replace(stored[0], report=replace(stored[0].report, seed=2), **vars(later[overrides]))
        return sorted([one.report.seed for one in row.outcomes] for row in group([*stored, added]))

    assert seeds_with("") == [[0, 1, 2]]
    for overrides in ("invented=4", "checks.invented.novel=true", "~checks.loss_curve", "callbacks=[early_stopping]"):
        assert seeds_with(overrides) == [[0, 1], [2]], overrides


@tensorflow_only
def test_version_2_of_a_roster_and_an_outcome_match_the_later_release(later):
    text = (VERSION_2 / "outcome.json").read_text()
    outcome, roster = Outcome.from_json(text), Roster.from_json((VERSION_2 / "sweep.json").read_bytes())
    assert holds(json.loads(outcome.to_json()), json.loads(text))
    for run in (outcome, *roster.jobs, *roster.missing([])):
        assert differing_keys(run, later["~checks.loss_curve"]) == []
        assert differing_keys(run, later[""]) == ["checks.loss_curve._target_", "checks.loss_curve.margin"]


@tensorflow_only
def test_version_2_of_a_roster_refuses_a_repair_that_it_did_not_have(command, project):
    shutil.copytree(VERSION_2, project.folder / "multirun")
    result = command(*AUDITS, "hydra.sweep.dir=multirun", "resume=true", "repair=true")
    assert (result.status, "and this command does not" in result.err) == (1, True), result


@tensorflow_only
def test_the_later_release_goes_on_from_a_stored_checkpoint(project, later_release):
    (project.folder / "run").mkdir()
    shutil.copy(VERSION_2 / "checkpoint.npz", project.folder / "run")
    resume = [*TRAIN, "train.epochs=3", "hydra.run.dir=run", "resume=true"]
    environment = {"PYTHONPATH": str(later_release)}
    refused = project.run(*resume, "invented=4", env=environment)
    assert (refused.status, "invented=its default, and this one has invented=4" in refused.err) == (1, True), refused
    result = project.run(*resume, env=environment)
    assert (result.status, "resuming after epoch 2" in result.out) == (0, True), result
