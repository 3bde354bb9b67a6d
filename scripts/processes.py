"""What a whole Python process costs, for the scripts beside this one."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(__file__).resolve().parent


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float
    """The peak of resident memory."""


def measure(folder: str, *command: str, checkout: Path = SCRIPTS.parent, quiet: bool = True, expected: int = 0) -> Cost:
    """Runs Python with these arguments in the folder, on the mpexp of the checkout."""
    path = os.pathsep.join(map(str, (SCRIPTS, checkout)))
    environment = {**os.environ, "PYTHONPATH": path, "TF_CPP_MIN_LOG_LEVEL": "3", "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment.pop("MLFLOW_TRACKING_URI", None)
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output if quiet else None}
        with subprocess.Popen([sys.executable, *command], **options) as process:
            _, status, usage = os.wait4(process.pid, 0)
        code = os.waitstatus_to_exitcode(status)
        if code != expected:
            output.seek(0)
            sys.exit(f"{' '.join(command)} exited {code}:\n{output.read()}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
