"""Is this Keras model safe in half precision, which layer is at fault, and what is the smallest fix?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpexp.api import audit, diagnose, scan
    from mpexp.errors import MpexpError
    from mpexp.keras_support.building import build_model
    from mpexp.monitor import PrecisionMonitor
    from mpexp.report import Report
    from mpexp.watching.headroom import HeadroomWarning

__version__ = "0.1.0"
__all__ = ["HeadroomWarning", "MpexpError", "PrecisionMonitor", "Report", "audit", "build_model", "diagnose", "scan"]

# Importing Keras takes seconds, which `--help` and a mistyped option should not wait for.
_MODULES = {
    "audit": "api",
    "scan": "api",
    "diagnose": "api",
    "HeadroomWarning": "watching.headroom",
    "build_model": "keras_support.building",
    "MpexpError": "errors",
    "PrecisionMonitor": "monitor",
    "Report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mpexp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mpexp.{_MODULES[name]}"), name)
