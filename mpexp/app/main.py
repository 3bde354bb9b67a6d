"""The entry point of `python -m mpexp` and `mpexp`."""

import io
import os
import sys
from argparse import Namespace

from hydra.types import RunMode

from mpexp.app import composer, interrupts
from mpexp.app.failures import describe
from mpexp.app.mistakes import explained, parsable
from mpexp.reports.messages import complain


def main() -> None:
    """Exits 0 if the audit passed, 3 if it failed, 1 if it could not run, and 128 plus a signal that stopped it."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A layer's name may hold characters that the terminal's encoding lacks.
            stream.reconfigure(errors="backslashreplace")
    try:
        with interrupts.interruptible(), explained():
            status = _run(composer.parse_arguments(sys.argv[1:]))
    except KeyboardInterrupt as interrupt:
        print(
            "Interrupted. What was logged so far is kept, and the unfinished runs are marked killed.", file=sys.stderr
        )
        status = interrupts.exit_status(interrupt)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        complain(describe(error))
        status = 1
    sys.exit(status)


def _run(arguments: Namespace) -> int:
    if not arguments.shell_completion:
        arguments.overrides = list(map(parsable, arguments.overrides))
    if arguments.help or arguments.hydra_help or arguments.cfg or arguments.info or arguments.shell_completion:
        composer.show_information(arguments)
        return 0
    from mpexp.app.runner import import_from_here
    from mpexp.app.single import run_single
    from mpexp.app.sweep import run_sweep

    import_from_here()
    hydra = composer.Composer(arguments)
    config = hydra.compose(arguments.overrides, sweep=arguments.multirun)
    return run_sweep(hydra, config) if config.hydra.mode == RunMode.MULTIRUN else run_single(hydra, config)
