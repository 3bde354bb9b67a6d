"""The tags that say who ran what, from which commit. `MlflowClient` adds none by itself."""

import getpass
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress

from mpexp import __version__

COMMIT, DIRTY = "mlflow.source.git.commit", "mlflow.source.git.dirty"
FILES = "mpexp.files"
"""The tag holds a digest of the files that the model and the dataset name."""


def provenance(command: str) -> dict[str, str]:
    tags = {
        "mlflow.source.name": "mpexp",
        "mlflow.source.type": "LOCAL",
        "command": command,
        "version.mpexp": __version__,
        "version.python": platform.python_version(),
    }
    # A container's user may have no name, and the folder need not be a repository.
    with suppress(KeyError, OSError):
        tags["mlflow.user"] = getpass.getuser()
    with suppress(OSError, subprocess.SubprocessError):
        tags[COMMIT] = _git("rev-parse", "HEAD")
        # Files that git does not track are left out, since mpexp's own results are among them.
        tags[DIRTY] = (
            "true" if _git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no") else "false"
        )
    return tags


def _git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], capture_output=True, check=True, timeout=5)
    return done.stdout.decode(errors="replace").strip()


def commit_of(tags: Mapping[str, str]) -> str | None:
    """Gives a run's commit in words, if it has one."""
    if COMMIT not in tags:
        return None
    return tags[COMMIT][:7] + (" with changes" if tags.get(DIRTY) == "true" else "")


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Says how the circumstances of two runs differ, as far as both recorded them."""
    phrases = []
    if COMMIT in before and commit_of(before) != commit_of(now):
        phrases.append(f"the commit was {commit_of(before)}, and is {commit_of(now) or 'unknown'}")
    elif before.get(DIRTY) == "true":
        phrases.append(f"both are of commit {commit_of(before)}, which need not be the same changes")
    if before.get(FILES, now[FILES]) != now[FILES]:
        phrases.append("the files of the model or the dataset have changed, and those of today are used")
    for name, value in now.items():
        if (name == "device" or name.startswith("version.")) and before.get(name, value) != value:
            phrases.append(f"{name.removeprefix('version.')} was {before[name]}, and is {value}")
    return phrases
