"""Composing and launching, through the parts that `hydra.main` is made of.

`hydra.main` would hide the jobs' results, check a sweep's values only job by job, and launch all jobs in one wave.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import _run_hydra, create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, configure_log, run_job, setup_globals
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mpexp.app import schema, shortcuts, yaml_files
from mpexp.errors import MpexpError
from mpexp.reports import messages

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
"""Inside the package in a wheel, beside it in a checkout."""
VERSION_BASE = "1.3"

Task = Callable[[DictConfig], Any]


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    def refuse(message: str) -> None:
        raise MpexpError(f"{message}. Settings are written key=value, without dashes. See mpexp --help.")

    parser: Any = get_args_parser()
    parser.error = refuse
    arguments, rest = parser.parse_known_args(argv)
    if flags := [word for word in rest if word.startswith("-")]:
        refuse(f"{flags[0]} is not a flag of mpexp")
    # Overrides that follow a flag.
    arguments.overrides += rest
    return arguments


def _set_up() -> None:
    hydra.version.setbase(VERSION_BASE)
    setup_globals()
    schema.register()
    Plugins.instance()
    SourcesRegistry.instance().types.update(
        file=yaml_files.FileConfigSource, structured=shortcuts.StructuredConfigSource
    )
    JobRuntime().set("name", "mpexp")


def show_information(arguments: argparse.Namespace) -> None:
    """Hydra's own answer to --help, --cfg, --info and shell completion."""

    def job(config: DictConfig) -> None:
        sys.exit("Hydra ran a job instead of answering.")

    _set_up()
    # Without it Hydra prints a mistake its own way, with a traceback for one in a user's file.
    before = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        _run_hydra(arguments, get_args_parser(), job, str(CONF), "config", caller_stack_depth=1)
    except ValueError as error:
        if isinstance(error, OmegaConfBaseException):
            raise
        raise MpexpError(f"{error}.") from None
    finally:
        os.environ["HYDRA_FULL_ERROR"] = before


class Composer:
    def __init__(self, arguments: argparse.Namespace) -> None:
        _set_up()
        self._name = arguments.config_name or "config"
        search_path = create_config_search_path(str(Path(arguments.config_path or CONF).absolute()))
        last = SearchPathQuery(provider="schema")
        if arguments.config_path:
            search_path.prepend("mpexp", f"file://{CONF}", anchor=last)
        if arguments.config_dir:
            if not Path(arguments.config_dir).is_dir():
                raise MpexpError(f"--config-dir: there is no folder {Path(arguments.config_dir).absolute()}.")
            search_path.prepend("command-line", f"file://{Path(arguments.config_dir).absolute()}", anchor=last)
        self._loader = shortcuts.Loader(search_path)

    def compose(self, overrides: list[str], *, sweep: bool) -> DictConfig:
        """A job's configuration, or a whole sweep's, in which swept keys keep their defaults. `hydra.mode` tells."""
        try:
            config = self._loader.load_configuration(self._name, overrides, RunMode.MULTIRUN)
        except ValueError as error:
            raise MpexpError(f"The configuration is not valid: {error}. mpexp --help lists the options.") from None
        if sweep or config.hydra.mode == RunMode.MULTIRUN:
            config.hydra.mode = RunMode.MULTIRUN
            return config
        parsed = OverridesParser.create().parse_overrides(overrides)
        self._loader.validate_sweep_overrides_legal(parsed, RunMode.RUN, from_shell=True)
        config.hydra.mode = RunMode.RUN
        return config

    def expand(self, sweep: DictConfig) -> list[list[str]]:
        """The overrides of each job."""
        sweeper = sweep.hydra.sweeper
        if not sweeper._target_.endswith(".BasicSweeper"):
            raise MpexpError(
                "A verdict over seeds needs a fixed grid of jobs, so mpexp takes only hydra/sweeper=basic."
            )
        listed = [f"{key}={values}" for key, values in (sweeper.params or {}).items()]
        parsed = OverridesParser.create(self._loader).parse_overrides([*listed, *sweep.hydra.overrides.task])
        return [list(job) for job in BasicSweeper.split_arguments(parsed, None)[0]]

    def compose_job(self, sweep: DictConfig, overrides: list[str]) -> DictConfig:
        return self._loader.load_sweep_config(sweep, overrides)

    def refuse_shadowed(self, config: DictConfig) -> None:
        """Hydra silently ignores a user's file named like a built-in one. An error if chosen, else a warning."""
        folders = [Path(source.path) for source in config.hydra.runtime.config_sources if source.schema == "file"]
        choices = config.hydra.runtime.choices.items()
        chosen = {self._name, *(f"{group.partition('@')[0]}/{option}" for group, option in choices)}
        for name, complaint in yaml_files.shadowed(tuple(folders), CONF).items():
            if name in chosen:
                raise MpexpError(complaint)
            messages.warn_once(complaint)

    def run(self, config: DictConfig, task: Task) -> Any:
        callbacks = Callbacks(config)
        callbacks.on_run_start(config=config, config_name=self._name)
        result = run_job(task, config, "hydra.run.dir", None, HydraContext(self._loader, callbacks))
        callbacks.on_run_end(config=config, config_name=self._name, job_return=result)
        return result.return_value

    def launch(self, sweep: DictConfig, waves: list[list[list[str]]], task: Task) -> list[Any]:
        """Runs each wave after the one before. Returns what each job returned or raised, in that order."""
        configure_log(sweep.hydra.hydra_logging, sweep.hydra.verbose)
        callbacks = Callbacks(sweep)
        callbacks.on_multirun_start(config=sweep, config_name=self._name)
        OmegaConf.save(sweep, Path(sweep.hydra.sweep.dir) / "multirun.yaml")
        context = HydraContext(self._loader, callbacks)
        launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=sweep)
        results: list[Any] = []
        for wave in filter(None, waves):
            for batch in BasicSweeper.split_overrides_to_chunks(wave, sweep.hydra.sweeper.max_batch_size):
                try:
                    results += [job._return_value for job in launcher.launch(batch, initial_job_idx=len(results))]
                except Exception as error:
                    # One dead worker costs a launcher the whole batch's results. The next batch can still run.
                    results += [error] * len(batch)
        callbacks.on_multirun_end(config=sweep, config_name=self._name)
        return results
