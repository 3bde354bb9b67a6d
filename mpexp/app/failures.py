"""Why a job could not run, in words: no traceback for a mistake, and the user's own frames for their exception."""

import errno
import os
import traceback
from importlib.util import find_spec
from pathlib import Path

from mpexp.errors import MpexpError

FRAMEWORKS = ("mpexp", "keras", "tensorflow", "jax", "hydra", "omegaconf", "optree", "numpy", "laspy")
DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR)


def describe(error: BaseException) -> str:
    if isinstance(error, MpexpError):
        return "\n".join([str(error), *_user_frames(error.__cause__)])
    if isinstance(error, OSError) and error.errno in DISK_TROUBLE:
        place = error.filename or "A file"
        return (
            f"{place} cannot be written or read: {error.strerror}. Check the free space and the permissions, or "
            "send the results elsewhere with hydra.run.dir (hydra.sweep.dir in a sweep)."
        )
    if frames := _user_frames(error):
        return "\n".join([f"{type(error).__name__}: {error}", *frames])
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error)).rstrip()}"


def _user_frames(error: BaseException | None) -> list[str]:
    if error is None:
        return []
    specs = filter(None, map(find_spec, FRAMEWORKS))
    theirs = tuple(f"{Path(spec.origin).parent}{os.sep}" for spec in specs if spec.origin)
    standard = str(Path(traceback.__file__).parent)

    def is_users(file: str) -> bool:
        in_standard_library = file.startswith(standard) and "site-packages" not in file
        generated = file.startswith("<") or "__autograph_generated" in file
        return not (file.startswith(theirs) or in_standard_library or generated)

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    if not frames:
        return _user_frames(error.__cause__)
    return ["In your code:", "".join(traceback.format_list(frames[-20:])).rstrip()]


def describe_lost(error: BaseException) -> str:
    """For a job that left no outcome. The traceback is the launcher's, and says nothing."""
    if isinstance(error, MpexpError | OSError):
        return describe(error)
    return f"The launcher lost this job. {type(error).__name__}: {str(error).strip()[:1000]}"
