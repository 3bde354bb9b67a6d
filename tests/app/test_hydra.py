"""What mpexp assumes of Hydra: its private parts, and that plugins and `instantiate` do what `hydra.main` would."""

import copy
import pickle
import re
import shutil
from pathlib import Path

import hydra
import keras
import numpy as np
import pytest
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import mpexp
from mpexp.app.config import composer, yaml_files
from mpexp.app.config.hydra_internals import get_args_parser
from mpexp.errors import MpexpError
from mpexp.parts.catalogue import CONF
from tests.app.project import SMALL
from tests.app.test_configuration import request, write

DECAY = "{_target_:keras.optimizers.schedules.ExponentialDecay,initial_learning_rate:0.1,decay_steps:2,decay_rate:0.5}"
FROZEN = b"  _target_: keras.optimizers.schedules.PiecewiseConstantDecay\n  boundaries: [3]\n  values: [0.1, 0.0]\n"


def test_one_module_imports_hydras_private_parts():
    files = Path(mpexp.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "hydra._internal" in file.read_text()] == ["hydra_internals.py"]


def test_hydra_has_no_flag_that_mpexp_does_not_know():
    passed_on = {"help", "hydra_help", "cfg", "resolve", "package", "info", "shell_completion"}
    read = {"overrides", "run", "multirun", "config_path", "config_name", "config_dir"}
    assert set(vars(get_args_parser().parse_args([]))) == passed_on | read | {"experimental_rerun"}


@pytest.mark.parametrize(("flags", "kind"), [([], "run"), (["-m"], "multirun")])
def test_a_users_callbacks_are_called_in_order(command, project, flags, kind):
    events = [f"on_{kind}_start", "on_job_start", "on_job_end", f"on_{kind}_end"]
    (project.folder / f"hooks_{kind}.py").write_text(
        "class Hooks:\n" + "".join(f"    def {name}(self, config, **_): print('{name}')\n" for name in events)
    )
    result = command(*flags, *SMALL, "policy=float32", f"+hydra.callbacks.mine._target_=hooks_{kind}.Hooks")
    assert re.findall(r"^on_\w+", result.out, re.MULTILINE) == events


def test_our_file_source_agrees_with_hydras_on_every_built_in_file():
    ours, theirs = (kind("main", str(CONF)) for kind in (yaml_files.FileConfigSource, FileConfigSource))
    for name in (file.relative_to(CONF).with_suffix("").as_posix() for file in CONF.rglob("*.yaml")):
        results = (source.load_config(name) for source in (ours, theirs))
        one, other = ({**vars(result), "config": OmegaConf.to_container(result.config)} for result in results)
        assert one == other
    for group in ("", "model", "hydra"):
        assert all(
            ours.list(group, kind) == theirs.list(group, kind) for kind in (None, ObjectType.CONFIG, ObjectType.GROUP)
        )


@pytest.mark.parametrize("way", ["-cd {}", "hydra.searchpath=[file://{}]", "-cp {}"])
def test_our_file_source_reads_every_folder_of_the_search_path(command, project, way):
    write(project, "experiment/long.yml", "# @package _global_\ntrain:\n  epochs: 77\n".encode("utf-16"))
    arguments = [*way.format(project.folder / "mine").split(), "+experiment=long"]
    assert yaml.safe_load(command(*arguments, "--cfg", "job").out)["train"]["epochs"] == 77
    assert "-77" in command(*arguments, "seed=-${train.epochs}").err


def test_a_worker_sees_the_files_as_the_sweep_checked_them(command, project):
    write(project, "extra/long.yaml", b"# @package _global_\ntrain:\n  epochs: 77\n")
    launcher = composer.Composer(composer.parse_arguments(["-cd", "mine"]))
    sweep = launcher.compose(["+extra=long", "seed=0,1"], sweep=True)
    worker = pickle.loads(pickle.dumps(launcher))
    shutil.rmtree(project.folder / "mine")
    assert worker.compose_job(sweep, ["+extra=long", "seed=1"]).train.epochs == 77


def test_a_launcher_gets_the_checked_configuration_and_a_worker_composes_the_same():
    launcher = composer.Composer(composer.parse_arguments([]))
    sweep = launcher.compose(["model=mlp", "seed=0,1"], sweep=True)
    checked = launcher.compose_job(sweep, ["model=mlp", "seed=1"])
    loader = composer._Checked(launcher._loader, {("model=mlp", "seed=1"): checked})
    assert loader.load_sweep_config(sweep, ["model=mlp", "seed=1"]) is checked
    in_worker = pickle.loads(pickle.dumps(loader))
    assert isinstance(in_worker, ConfigLoader)
    assert OmegaConf.to_yaml(in_worker.load_sweep_config(sweep, ["model=mlp", "seed=1"])) == OmegaConf.to_yaml(checked)


def test_composing_leaves_the_shared_schemas_as_they_were():
    launcher, store = composer.Composer(composer.parse_arguments([])), ConfigStore.instance()
    before = copy.deepcopy(store.repo)
    assert launcher.compose(["model=mlp", "model.hidden=[3]", "train.epochs=5"], sweep=False).model.hidden == [3]
    assert repr(store.repo) == repr(before)
    assert copy.deepcopy(store) is store


def test_the_grid_is_the_basic_sweepers():
    overrides = [
        "seed=range(3)",
        "model=mlp",
        "policy=float32,float16",
        "model.hidden=[1],[2,3]",
        "seed=4,5",
        "~checks.dtypes",
    ]
    launcher = composer.Composer(composer.parse_arguments([]))
    (theirs,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)
    assert launcher.expand(launcher.compose(overrides, sweep=True)) == theirs


def test_the_users_own_code_can_still_use_hydra(command, project):
    write(project, "net.yaml", b"width: 3\n")
    composer.Composer(composer.parse_arguments(["-cd", "."]))
    with hydra.initialize_config_dir(str(project.folder / "mine"), version_base="1.3"):
        assert hydra.compose("net").width == 3


def test_a_schedule_inside_an_optimizer_is_built():
    composed = request(f"optimizer.learning_rate={DECAY}")
    optimizer, weight = composed.call("optimizer"), keras.Variable(0.0)
    for _ in range(2):
        optimizer.apply([keras.ops.ones(())], [weight])
    assert float(optimizer.learning_rate) == pytest.approx(0.05)


@pytest.mark.slow
def test_a_schedule_in_a_users_file_steers_the_training(command, project):
    write(project, "optimizer/decaying.yaml", b"_target_: keras.optimizers.SGD\nlearning_rate:\n" + FROZEN)
    assert command("-cd", "mine", *SMALL, "optimizer=decaying", "train.epochs=3").status == 0
    losses = np.array(project.read("outcome.json")[0]["curves"]["candidate"]).reshape(3, -1)
    assert (losses[0] != losses[1]).all() and (losses[1] == losses[2]).all()


@pytest.mark.parametrize("rate", ["1", "1.0", "'1'"])
def test_a_rate_is_the_same_setting_however_it_is_written(rate):
    composed = request(f"optimizer.learning_rate={rate}")
    assert (composed.settings["optimizer.learning_rate"], composed.call("optimizer").learning_rate) == ("1.0", 1)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer._target_=absent.Adam", "optimizer cannot be built.*No module named 'absent'"),
        (
            f"optimizer.learning_rate={DECAY.replace('Exponential', 'Slow')}",
            r"optimizer\.learning_rate cannot.*SlowDecay",
        ),
        (f"optimizer.learning_rate={DECAY.replace('decay_rate', 'rate')}", r"optimizer\.learning_rate cannot.*'rate'"),
        ("optimizer.learning_rate={steps:2}", "Give a number or a _target_"),
    ],
)
def test_a_target_that_cannot_be_built_is_named_with_the_cause(override, words):
    with pytest.raises(MpexpError, match=words):
        request(override).call("optimizer")


def test_a_target_may_be_written_with_a_colon():
    assert isinstance(request("optimizer._target_=keras.optimizers:Adam").call("optimizer"), keras.optimizers.Adam)
