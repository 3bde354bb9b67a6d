"""What needs the framework itself: devices, compilation and gradients. One small module a backend."""

import importlib
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType

import keras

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


def active() -> ModuleType:
    """The module for Keras's active backend."""
    name = keras.backend.backend()
    if name not in BACKENDS:
        raise MpexpError(f"mpexp does not run on Keras's {name} backend. Set KERAS_BACKEND to {' or '.join(BACKENDS)}.")
    return importlib.import_module(f"{__name__}.{name}")


def versions() -> dict[str, str]:
    return {"keras": keras.__version__, keras.backend.backend(): active().VERSION}


def select_device(choice: str = "auto") -> Device:
    require_choice("device", choice, DEVICES)
    gpu = None if choice == "cpu" else active().first_gpu()
    if gpu:
        return Device(gpu[0], "gpu", capability=gpu[1])
    unseen = choice != "cpu" and _nvidia_gpu()
    problem = f"This machine has a GPU ({unseen}) that {keras.backend.backend()} cannot see. {active().GPU_FIX}"
    if choice == "gpu":
        raise MpexpError(
            problem if unseen else "device=gpu, but this machine has no GPU. Use device=auto or device=cpu."
        )
    return Device("cpu", "cpu", (problem,) if unseen else ())


@contextmanager
def running_on(device: Device) -> Iterator[set[str]]:
    """Places work on the device, with TensorFloat-32 off so that float32 means float32.

    Gives the cautions, as they arise, about work that the device can only do with mpexp's help.
    """
    with active().exact_float32(), active().placement(device.kind), active().standing_in() as cautions:
        yield cautions


def _nvidia_gpu() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        query = [program, "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.strip().partition("\n")[0] or None
