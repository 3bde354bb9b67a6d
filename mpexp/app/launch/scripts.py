"""What a script sets itself becomes the job's settings, unless the command gives them."""

import ast
import os
import sys
from pathlib import Path
from typing import Any

from mpexp.app.config.request import Request, key_of
from mpexp.app.launch import framework
from mpexp.app.tasks.native_log import NativeLog
from mpexp.errors import MpexpError
from mpexp.parts.edits import lines_of, parsed
from mpexp.reports import messages
from mpexp.settings import BACKENDS

VARIABLE = "KERAS_BACKEND"


def settings_of_the_script(request: Request, overrides: list[str], is_sweep: bool) -> list[str]:
    """Gives further overrides. It runs the script once for all the jobs that give it the same arguments."""
    if not request.is_of_script:
        return []
    given = {*map(key_of, overrides), *request.overridden}
    given |= {"policy"} if "policy.name" in given else set()
    source = request.resolved["model"]["source"]
    chosen = None if "backend" in map(key_of, overrides) else _backend_in(Path(source).expanduser())
    backend = chosen or request.config.backend
    messages.say_once(
        f"{source} runs several times, up to its call of fit or predict, since mpexp builds its model anew for each "
        "comparison. Whatever it writes before that call, it writes each time."
    )
    with NativeLog().collecting():
        if not (is_sweep and "keras" in sys.modules):
            framework.start_keras(backend)
        from mpexp.app.tasks import scripts

        try:
            settings = scripts.settings_of(request, is_sweep)
        except MpexpError as error:
            raise MpexpError(request.concealed.scrubbed(str(error))) from error.__cause__
    further = [f"{key}={value}" for key, value in settings.items() if key not in given]
    return [*further, f"backend={chosen}"] if chosen else further


def _backend_in(script: Path) -> str | None:
    """Keras keeps the backend that it starts with, so this is read from the text."""
    try:
        module = parsed(lines_of(str(script)))
    except (SyntaxError, UnicodeDecodeError) as error:
        raise MpexpError(f"{script} cannot be read as Python: {error}") from None
    for node in ast.walk(module) if module else ():
        named: Any = None
        match node:
            case ast.Assign([ast.Subscript(slice=ast.Constant(key))], ast.Constant(value)) if key == VARIABLE:
                named = value
            case ast.Call(ast.Attribute(attr="setdefault"), [ast.Constant(key), ast.Constant(value)]) if (
                key == VARIABLE
            ):
                named = os.environ.get(VARIABLE, value)
        if named in BACKENDS:
            return named
    return None
