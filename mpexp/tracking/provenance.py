"""The tags that say who ran what. `MlflowClient` adds none by itself."""

import getpass
import platform
import shlex
import subprocess
import sys
from contextlib import suppress

from mpexp import __version__


def provenance() -> dict[str, str]:
    tags = {
        "mlflow.source.name": "mpexp",
        "mlflow.source.type": "LOCAL",
        "command": shlex.join(["mpexp", *sys.argv[1:]]),
        "version.mpexp": __version__,
        "version.python": platform.python_version(),
    }
    # A container's user may have no name, and the folder need not be a repository.
    with suppress(KeyError, OSError):
        tags["mlflow.user"] = getpass.getuser()
    with suppress(OSError, subprocess.SubprocessError):
        head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True, timeout=5)
        tags["mlflow.source.git.commit"] = head.stdout.strip()
    return tags
