"""What needs the framework itself: the active `Backend`, and the device that it runs on."""

import importlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras

from mpexp.backend.protocol import Backend
from mpexp.errors import ModelError, MpexpError
from mpexp.formats.precisions import FLOAT8
from mpexp.keras_support import internals
from mpexp.settings import BACKENDS, DEVICES, Execution, require_choice

Arithmetic = Callable[[], AbstractContextManager[Any]]
"""Sets how float32 products are computed."""

# The first NVIDIA compute capability with tensor cores for each format.
FAST_FROM = {"float16": (7, 0), "bfloat16": (8, 0), "tensor_float32": (8, 0), FLOAT8.name: (8, 9)}


@dataclass(frozen=True)
class Device:
    name: str
    kind: str
    """The kind of device, which is `gpu` or `cpu`."""
    warnings: tuple[str, ...] = ()
    capability: tuple[int, int] | None = None

    @property
    def tensor_float32(self) -> bool:
        """Tells whether the user's float32 products keep only 10 bits here."""
        return (self.capability or (0, 0)) >= FAST_FROM["tensor_float32"] and active().uses_tensor_float32()

    def arithmetic(self, tensor_float32: bool) -> Arithmetic:
        """Gives a context with TensorFloat-32 on or off. A device that lacks it imitates it."""
        if tensor_float32 == (self.kind == "gpu" and self.tensor_float32):
            return nullcontext
        return active().imitated_tensor_float32 if tensor_float32 else active().exact_float32

    def slow_path(self, dtype: str) -> str | None:
        """Says why `dtype` will bring no speed on this GPU."""
        if self.capability and dtype in FAST_FROM and self.capability < FAST_FROM[dtype]:
            needed = ".".join(map(str, FAST_FROM[dtype]))
            return f"{self.name} has no fast path for {dtype}, which needs compute capability {needed}."
        return None


def active() -> Backend:
    """Gives the `BACKEND` of the module that is named like Keras's."""
    name = keras.backend.backend()
    if name not in BACKENDS:
        raise MpexpError(f"mpexp does not run on Keras's {name} backend. Set KERAS_BACKEND to {', '.join(BACKENDS)}.")
    return importlib.import_module(f"{__name__}.{name}").BACKEND


@contextmanager
def preserved_seeds() -> Iterator[None]:
    """Preserves the backend's seed, and TensorFlow's if it is loaded.

    Keras seeds TensorFlow under every backend, for `tf.data`.
    """
    loaded = [name for name in {keras.backend.backend(), "tensorflow"} if sys.modules.get(name)]
    with ExitStack() as scopes:
        for name in loaded:
            scopes.enter_context(importlib.import_module(f"{__name__}.{name}").BACKEND.preserved_seed())
        yield


def require_execution(asked: Execution, model: keras.Model) -> Execution:
    """Gives the mode that `asked` stands for here. A backend without a graph mode takes its usual one."""
    available = active().executions
    if asked == Execution.XLA and asked not in available:
        raise MpexpError(f"{keras.backend.backend()} has no xla mode. Use train.execution=auto.")
    if asked == Execution.XLA and not internals.model_supports_jit(model):
        raise ModelError(
            "Keras does not compile this model with XLA: a layer does not support it, as with cuDNN, or TensorFlow's "
            "op determinism is on. Use train.execution=graph."
        )
    return asked if asked in available else available[0]


def versions() -> dict[str, str]:
    return {"keras": keras.__version__, keras.backend.backend(): active().version}


def select_device(choice: str = "auto") -> Device:
    require_choice("device", choice, DEVICES)
    active().spare_memory()
    gpu = None if choice == "cpu" else active().first_gpu()
    if gpu:
        return Device(gpu[0], "gpu", capability=gpu[1])
    problem = None if choice == "cpu" else _unused_accelerator()
    if choice == "gpu":
        raise MpexpError(problem or "device=gpu, but this machine has no GPU. Use device=auto or device=cpu.")
    return Device("cpu", "cpu", (problem,) if problem else ())


def _unused_accelerator() -> str | None:
    other = active().other_accelerator()
    if other:
        return f"Keras would use this machine's {other} device, but mpexp runs only on CUDA and the CPU (device=cpu)."
    unseen = _nvidia_gpu()
    return unseen and f"This machine has a GPU ({unseen}) that {keras.backend.backend()} cannot see. {active().gpu_fix}"


def _nvidia_gpu() -> str | None:
    program = shutil.which("nvidia-smi")
    if not program:
        return None
    try:
        query = [program, "--query-gpu=name", "--format=csv,noheader"]
        names = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return names.strip().partition("\n")[0] or None
