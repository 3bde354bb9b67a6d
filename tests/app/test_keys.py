"""One declaration gives a key its default, its range, its line in --keys and the tasks that read it."""

from importlib.metadata import version

import pytest
import yaml

from mpexp.app.config.effects import unread_by
from mpexp.app.config.keys import BASELINE_KEYS, KEYS, is_setting
from mpexp.errors import MpexpError
from mpexp.settings import TASKS
from tests.app.test_configuration import request, write


def test_help_fits_a_screen_and_names_every_task(command):
    text = command("--help").out
    assert len(text.splitlines()) <= 24
    assert [task for task in TASKS if f"task={task} " not in text] == []


def test_the_version_is_mpexps(command):
    assert command("--version").out == f"mpexp {version('mpexp')}\n"


def test_a_flag_of_hydras_that_would_do_nothing_is_refused(command):
    assert "rerun=RUN_ID" in command("--experimental-rerun", "config.pickle").err


def test_keys_says_what_every_key_means(command):
    words = " ".join(command("--keys").out.split())
    assert [name for name, declaration in KEYS.items() if f"{name} {declaration.meaning}" not in words] == []
    assert "passes over the data. Values: at least 1. Tasks: audit, train." in words
    assert "exit 3. Tasks: audit -m, scan -m, compare." in words


def test_every_top_level_key_is_declared(command):
    assert list(yaml.safe_load(command("--cfg", "job").out)) == [name for name in KEYS if "." not in name]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trials=0", "trials=0 is not valid. Give a whole number, from 1 to 10000000."),
        ("checkpoint.seconds=-1", "checkpoint.seconds=-1.0 is not valid. Give a finite number, at least 0."),
        ("etol=1", "etol=1.0 is not valid. Give a share, at least 0 and below 1."),
        ("rank.mode=best", "rank.mode='best' is not valid. Choose from: auto, min, max."),
        ("tracking.experiment=' '", "tracking.experiment=' ' is not valid. Give 1 to 250 characters."),
        ("train.metrics=[3]", "train.metrics holds 3. Give Keras names, or objects with a _target_."),
        ("policy.keep_float32=null", "policy.keep_float32=None is not valid. Give a list of layer paths."),
        ("~margin", "margin has no value, and cannot be left out."),
    ],
)
def test_a_value_outside_the_declared_range_is_refused(override, message):
    with pytest.raises(MpexpError) as refusal:
        request(override)
    assert str(refusal.value) == message


def test_a_key_that_is_not_required_takes_its_default_when_it_is_removed():
    assert request("task=train", "~checkpoint").config.checkpoint.seconds == 60


@pytest.mark.parametrize(
    ("task", "sweep", "key", "reason"),
    [
        ("scan", False, "train.epochs", "task=scan does not read it"),
        ("scan", False, "train.batch_size", None),
        ("audit", True, "monitor.scan", "task=audit does not read it"),
        ("audit", False, "rank.mode", "only a sweep reads it"),
        ("audit", True, "rank.mode", None),
        ("train", False, "resume", None),
    ],
)
def test_a_key_has_the_tasks_of_its_section_unless_it_names_its_own(task, sweep, key, reason):
    assert unread_by(task, sweep).get(key) == reason


def test_the_effect_of_a_key_decides_whether_it_is_a_setting_and_part_of_the_baseline():
    keys = ["experiment", "checks.dtypes._target_", "train.epochs", "seed", "monitor.scan", "tracking.uri"]
    assert list(filter(is_setting, keys)) == keys[:3]
    assert {"model", "dataset", "optimizer", "schedule", "callbacks", "train", "device", "backend"} <= {*BASELINE_KEYS}
    assert not {"policy", "checks", "seed"} & {*BASELINE_KEYS}


def test_a_users_file_can_extend_the_main_one(command, project):
    write(project, "long.yaml", b"defaults: [config, _self_, override model: cnn]\ntrain:\n  epochs: 77\n")
    shown = yaml.safe_load(command("-cd", "mine", "-cn", "long", "--cfg", "job").out)
    assert (shown["train"]["epochs"], shown["margin"]) == (77, 0.05)
    assert shown["dataset"]["_target_"] == "mpexp.data.synthetic.images"


def test_a_missing_member_of_a_list_is_reported_in_the_main_file(command):
    assert "In 'config': Could not load 'checks/absent'" in command("checks=[absent]").err
