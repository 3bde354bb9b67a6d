"""What needs the framework itself: the active `Backend`, and the device that it runs on."""

import importlib
import shutil
import subprocess
from dataclasses import dataclass

import keras

from mpexp.backend.protocol import Backend
from mpexp.errors import MpexpError
from mpexp.settings import BACKENDS, DEVICES, require_choice

# The first NVIDIA compute capability with tensor cores for each format.
FAST_FROM = {"float16": (7, 0), "bfloat16": (8, 0)}


@dataclass(frozen=True)
class Device:
    name: str
    kind: str
    """`gpu` or `cpu`."""
    warnings: tuple[str, ...] = ()
    capability: tuple[int, int] | None = None

    def slow_path(self, dtype: str) -> str | None:
        """Why `dtype` will bring no speed on this GPU."""
        if self.capability and dtype in FAST_FROM and self.capability < FAST_FROM[dtype]:
            needed = ".".join(map(str, FAST_FROM[dtype]))
            return f"{self.name} has no fast path for {dtype}, which needs compute capability {needed}."
        return None


def active() -> Backend:
    """The `BACKEND` of the module that is named like Keras's."""
    name = keras.backend.backend()
    if name not in BACKENDS:
        raise MpexpError(f"mpexp does not run on Keras's {name} backend. Set KERAS_BACKEND to {' or '.join(BACKENDS)}.")
    return importlib.import_module(f"{__name__}.{name}").BACKEND


def versions() -> dict[str, str]:
    return {"keras": keras.__version__, keras.backend.backend(): active().version}


def select_device(choice: str = "auto") -> Device:
    require_choice("device", choice, DEVICES)
    gpu = None if choice == "cpu" else active().first_gpu()
    if gpu:
        return Device(gpu[0], "gpu", capability=gpu[1])
    unseen = choice != "cpu" and _nvidia_gpu()
    problem = f"This machine has a GPU ({unseen}) that {keras.backend.backend()} cannot see. {active().gpu_fix}"
    if choice == "gpu":
        raise MpexpError(
            problem if unseen else "device=gpu, but this machine has no GPU. Use device=auto or device=cpu."
        )
    return Device("cpu", "cpu", (problem,) if unseen else ())


def _nvidia_gpu() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        query = [program, "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.strip().partition("\n")[0] or None
