"""The entry point of `python -m mpexp` and `mpexp`."""

import io
import os
import sys
from argparse import Namespace

from hydra.types import RunMode

from mpexp.app.config import composer
from mpexp.app.config.mistakes import explained
from mpexp.app.launch import endings
from mpexp.errors import MpexpError
from mpexp.reports.messages import complain


def main() -> None:
    """Exits 0 if the audit passed, 3 if it failed, 1 if it could not run, and 128 plus a signal that stopped it."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A layer's name may hold characters that the terminal's encoding lacks.
            stream.reconfigure(errors="backslashreplace")
    try:
        with endings.interruptible(), explained():
            status = _run(composer.parse_arguments(sys.argv[1:]))
    except KeyboardInterrupt as interrupt:
        print(
            "Interrupted. What was logged so far is kept, and the unfinished runs are marked killed.", file=sys.stderr
        )
        status = endings.exit_status(interrupt)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        complain(endings.describe(error))
        status = 1
    sys.exit(status)


def _run(arguments: Namespace) -> int:
    if arguments.help or arguments.hydra_help or arguments.info or arguments.shell_completion:
        composer.show_information(arguments)
        return 0
    from mpexp.app.launch.command import run_single, run_sweep
    from mpexp.app.launch.jobs import import_from_here
    from mpexp.app.launch.repeating import spelt_out
    from mpexp.app.launch.scripts import settings_of_the_script

    command = spelt_out(arguments)
    if arguments.cfg:
        composer.show_information(command.arguments)
        return 0
    import_from_here()
    hydra, overrides = composer.Composer(command.arguments), command.arguments.overrides
    config = hydra.compose(overrides, sweep=arguments.multirun)
    if config.get("rerun") and command.repeats is None:
        raise MpexpError("rerun replaces the whole configuration, so give it on the command line and not in a file.")
    if config.hydra.mode == RunMode.MULTIRUN:
        return run_sweep(command, hydra, config)
    further = settings_of_the_script(hydra.preview(config), [*overrides, *command.fixed], is_sweep=False)
    return run_single(command, hydra, hydra.compose([*overrides, *further], sweep=False) if further else config)
