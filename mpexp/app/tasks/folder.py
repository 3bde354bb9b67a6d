"""An output folder has one owner at a time, and nothing in it is overwritten: earlier results are set aside."""

import glob
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mpexp.errors import MpexpError
from mpexp.reports import messages, wording

LOCK_FILE = ".mpexp.lock"
EARLIER_FOLDERS = "previous-*"
FIELD = re.compile(r"\{[^}]*\}")
"""A part of a file name that a callback fills in, such as `{epoch}`."""


@contextmanager
def owned(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise MpexpError(
            f"Another mpexp process is using {wording.nearby(str(folder))}. Wait for it or stop it, or choose another "
            "folder with hydra.run.dir (hydra.sweep.dir in a sweep)."
        ) from None
    try:
        yield
    finally:
        lock.release()


def require_no_running_job(sweep_folder: Path) -> None:
    """A scheduler's jobs outlive the command that launched them."""
    for lock in sweep_folder.glob(f"*/**/{LOCK_FILE}"):
        with owned(lock.parent):
            pass


def set_aside(folder: Path, moved: Iterable[str], copied: Iterable[Path] = ()) -> Path | None:
    """Moves those of the names that exist into a new `previous-N`, and returns that. It gets the copies too."""
    present = [name for name in moved if (folder / name).exists()]
    if not present:
        return None
    candidates = (folder / f"previous-{count}" for count in itertools.count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir()
    for file in copied:
        (aside / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / file, aside / file)
    for name in present:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(aside / name)
    messages.say(f"Moved the earlier results to {wording.nearby(str(aside))}")
    return aside


def files_named(texts: Iterable[str], folder: Path) -> set[Path]:
    """Gives the files inside the folder that the texts name, relative to it. A callback may write over those."""
    inside = f"{folder.absolute()}/"
    paths = [str(Path(text).absolute()) for text in texts]
    names = [path.removeprefix(inside) for path in paths if path.startswith(inside)]
    patterns = [FIELD.sub("*", glob.escape(name)) for name in names]
    return {file.relative_to(folder) for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
