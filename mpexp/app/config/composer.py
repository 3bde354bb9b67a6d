"""Composing and launching, through the interfaces that Hydra gives its plugins.

`hydra.main` would hide the jobs' results, check a sweep's values only job by job, and launch all jobs in one wave.
"""

import argparse
import copy
import itertools
import sys
from collections import ChainMap
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any, ClassVar, cast

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, configure_log, env_override, run_job
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mpexp import __version__
from mpexp.app.config import schedulers, schema, yaml_files
from mpexp.app.config.help_text import describe_keys
from mpexp.app.config.hydra_internals import Callbacks, get_args_parser, read_files_with
from mpexp.app.config.mistakes import in_quotes, parsable
from mpexp.app.config.request import Request, overrides_of, read_request
from mpexp.errors import MpexpError
from mpexp.parts.catalogue import CONF
from mpexp.reports import messages
from mpexp.settings import require_integer

VERSION_BASE = "1.3"
FOLDER_FLAGS = ("config_dir", "config_path", "config_name")
"""These flags say which files a command composes."""
Jobs = dict[tuple[str, ...], DictConfig]
"""The configuration of each job, by its overrides."""

# A launcher's worker gets it too, where a user's code may resolve all of Hydra's configuration.
OmegaConf.register_new_resolver("mpexp.keys", describe_keys, replace=True)


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    def refuse(message: str) -> None:
        raise MpexpError(f"{message}. Settings are written key=value, without dashes. See mpexp --help.")

    parser: Any = get_args_parser()
    parser.error = refuse
    argv = _in_full(argv)
    if "--version" in argv:
        print(f"mpexp {__version__}")
        sys.exit(0)
    arguments, rest = parser.parse_known_args(argv)
    flags = [word for word in rest if word.startswith("-")]
    if flags:
        refuse(
            f"{flags[0]} is not a flag of mpexp"
            + (", and a script's own go after --" if "model=script" in argv else "")
        )
    if arguments.experimental_rerun:
        refuse("--experimental-rerun needs a pickle that mpexp does not write. Use rerun=RUN_ID")
    given = [*arguments.overrides, *rest]  # The rest follow a flag.
    arguments.flags = [word for word in argv if word not in given]
    arguments.overrides = given if arguments.shell_completion else list(map(parsable, given))
    return arguments


def _in_full(argv: Sequence[str]) -> list[str]:
    """Spells out `train.py ... -- its arguments`, and `--keys`, as settings."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = []
    for word in argv[:end]:
        if word.endswith(".ipynb") and "=" not in word:
            raise MpexpError(
                f"{word} is a notebook. In it, call mpexp.audit(model, (x, y)), or convert it to a script."
            )
        is_script = word.endswith(".py") and "=" not in word
        if word == "--keys":
            words += ["hydra/help=keys", "--help"]
            continue
        words += ["model=script", f"model.source={in_quotes(word)}"] if is_script else [word]
    if end < len(argv) and not any(word == "model=script" or word.startswith("rerun=") for word in words):
        raise MpexpError("What follows -- is for a script, and none is named. Write: mpexp train.py -- --epochs 3")
    arguments = ",".join(in_quotes(word.replace("${", "\\${")) for word in argv[end + 1 :])
    return [*words, f"model.argv=[{arguments}]"] if arguments else words


class Folders(SearchPathPlugin):
    """The folders that follow the main one. Hydra makes its plugins without arguments, so they are set on the class."""

    further: ClassVar[dict[str, Path]] = {}

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for provider, folder in self.further.items():
            search_path.append(provider, f"file://{folder}")


def _set_up(arguments: argparse.Namespace) -> str:
    """Returns the main folder."""
    Folders.further = {"mpexp": CONF} if arguments.config_path else {}
    if arguments.config_dir:
        folder = Folders.further["command-line"] = Path(arguments.config_dir).absolute()
        if not folder.is_dir():
            raise MpexpError(f"--config-dir: there is no folder {folder}.")
    schema.register()
    read_files_with(yaml_files.FileConfigSource)
    Plugins.instance().register(Folders)
    schedulers.requeue_by_default()
    return str(Path(arguments.config_path or CONF).absolute())


def show_information(arguments: argparse.Namespace) -> None:
    """Shows hydra's own answer to --help, --cfg, --info and shell completion."""

    @hydra.main(None, "config", VERSION_BASE)
    def answer(config: DictConfig) -> None:
        sys.exit("Hydra ran a job instead of answering.")

    # The last of each flag counts, and a stored configuration has replaced those that were typed.
    files = ["-cp", _set_up(arguments), "-cn", arguments.config_name or "config"]
    files += ["-cd", arguments.config_dir] if arguments.config_dir else []
    argv, sys.argv = sys.argv, [sys.argv[0], *arguments.overrides, *arguments.flags, *files]
    Folders.further.pop("command-line", None)  # `hydra.main` adds it.
    try:
        # Without it Hydra prints a mistake its own way, with a traceback for one in a user's file.
        with env_override({"HYDRA_FULL_ERROR": "1"}):
            answer()
    except ValueError as error:
        if isinstance(error, OmegaConfBaseException):
            raise
        raise MpexpError(f"{error}.") from None
    finally:
        sys.argv, Folders.further = argv, {}


@dataclass
class _Checked:
    """A launcher's loader. It gives each job the configuration that was checked, and a worker Hydra's own loader."""

    loader: ConfigLoader
    jobs: Jobs

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        return self.jobs.get(tuple(sweep_overrides)) or self.loader.load_sweep_config(master_config, sweep_overrides)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.loader,)


class Composer:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._name = arguments.config_name or "config"
        with hydra.initialize_config_dir(_set_up(arguments), "mpexp", VERSION_BASE):
            self._loader = GlobalHydra.instance().config_loader()
        Folders.further = {}  # The user's own code may use Hydra too.

    def compose(self, overrides: list[str], *, sweep: bool) -> DictConfig:
        """Composes a job's configuration, or a whole sweep's, in which swept keys keep their defaults.

        `hydra.mode` tells which it is.
        """
        try:
            config = self._loader.load_configuration(self._name, overrides, RunMode.MULTIRUN)
        except ValueError as error:
            raise MpexpError(f"The configuration is not valid: {error}. mpexp --keys lists the options.") from None
        if sweep or config.hydra.mode == RunMode.MULTIRUN:
            config.hydra.mode = RunMode.MULTIRUN
            return config
        if any(one.is_sweep_override() for one in OverridesParser.create().parse_overrides(overrides)):
            self._loader.load_configuration(self._name, overrides, RunMode.RUN)  # Hydra refuses it, in its own words.
        config.hydra.mode = RunMode.RUN
        return config

    def expand(self, sweep: DictConfig) -> list[list[str]]:
        """Gives the overrides of each job."""
        sweeper = sweep.hydra.sweeper
        if not sweeper._target_.endswith(".BasicSweeper"):
            raise MpexpError("A verdict over seeds needs a fixed grid of jobs, so use hydra/sweeper=basic.")
        if sweeper.max_batch_size not in (None, -1):
            require_integer("hydra.sweeper.max_batch_size", sweeper.max_batch_size, 1)
        listed = [f"{key}={values}" for key, values in (sweeper.params or {}).items()]
        columns = {}
        for one in OverridesParser.create(self._loader).parse_overrides([*listed, *overrides_of(sweep.hydra)]):
            if one.is_sweep_override() and not one.is_discrete_sweep():
                raise MpexpError(f"{one.input_line} is no fixed grid. List the values, or use range().")
            values = one.sweep_string_iterator() if one.is_sweep_override() else [one.get_value_element_as_str()]
            columns[one.get_key_element()] = [f"{one.get_key_element()}={value}" for value in values]
        return list(map(list, itertools.product(*columns.values())))

    def compose_job(self, sweep: DictConfig, overrides: list[str]) -> DictConfig:
        return self._loader.load_sweep_config(sweep, overrides)

    def preview(self, config: DictConfig) -> Request:
        """Checks a job before it starts, with stand-ins for what only its launcher knows of `${hydra:...}`."""
        self._refuse_shadowed(config)
        if "${hydra:" in str([node for key, node in config.items_ex(resolve=False) if key != "hydra"]):
            started = copy.deepcopy(config)
            OmegaConf.set_readonly(started.hydra, False)
            started.hydra.job.id, started.hydra.job.num, started.hydra.runtime.output_dir = "0", 0, "."
            HydraConfig.instance().set_config(started)
            config = copy.deepcopy(config)
        return read_request(config, config.hydra.runtime.choices)

    def _refuse_shadowed(self, config: DictConfig) -> None:
        """Refuses a chosen file of the user's that is named like a built-in one, and warns of one that is not chosen.

        Hydra would ignore such a file in silence.
        """
        folders = [Path(source.path) for source in config.hydra.runtime.config_sources if source.schema == "file"]
        # Hydra records no choice for the members of a list or a set of checks.
        choices = [*config.hydra.runtime.choices.items(), *(("checks", name) for name in config.get("checks") or ())]
        chosen = {self._name, *(f"{group.partition('@')[0]}/{option}" for group, option in choices)}
        for name, complaint in yaml_files.shadowed(tuple(folders), CONF).items():
            if name in chosen:
                raise MpexpError(complaint)
            messages.warn_once(complaint)

    def run(self, config: DictConfig, task: TaskFunction) -> Any:
        callbacks = Callbacks(config)
        callbacks.on_run_start(config=config, config_name=self._name)
        result = run_job(task, config, "hydra.run.dir", None, HydraContext(self._loader, callbacks))
        callbacks.on_run_end(config=config, config_name=self._name, job_return=result)
        return _value_of(result)

    def launch(self, sweep: DictConfig, waves: list[Jobs], task: TaskFunction) -> list[Any]:
        """Runs each wave after the one before. Returns what each job returned or raised, in that order."""
        configure_log(sweep.hydra.hydra_logging, sweep.hydra.verbose)
        callbacks = Callbacks(sweep)
        callbacks.on_multirun_start(config=sweep, config_name=self._name)
        context = HydraContext(cast(ConfigLoader, _Checked(self._loader, dict(ChainMap(*waves)))), callbacks)
        launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=sweep)
        results: list[Any] = []
        most = sweep.hydra.sweeper.max_batch_size
        for wave in (list(map(list, jobs)) for jobs in waves if jobs):
            size = len(wave) if most in (None, -1) else most
            for batch in (wave[start : start + size] for start in range(0, len(wave), size)):
                try:
                    with schedulers.waiting_for_every_job(sweep.hydra.launcher._target_):
                        results += map(_returned, launcher.launch(batch, initial_job_idx=len(results)))
                except Exception as error:
                    # One dead worker costs a launcher the whole batch's results. The next batch can still run.
                    results += [error] * len(batch)
        callbacks.on_multirun_end(config=sweep, config_name=self._name)
        return results


def _value_of(job: JobReturn) -> Any:
    """Raises what the job raised. Hydra would announce that with the overrides as typed, secrets included."""
    with redirect_stderr(StringIO()):
        return job.return_value


def _returned(job: JobReturn) -> Any:
    try:
        return _value_of(job)
    except Exception as error:
        return error
