"""Checks: pure functions from evidence to findings. `conf/checks` gives the reason for each limit."""

from mpexp.checks.check import Check, configured
from mpexp.checks.dtypes import Dtypes
from mpexp.checks.execution import DeviceKernels, ExecutionModes
from mpexp.checks.layers import LayerError
from mpexp.checks.losses import BaselineLearns, FiniteLoss, LossCurve
from mpexp.checks.scaling import GradientScale, GradientUnderflow, SkippedSteps
from mpexp.checks.smoke import FiniteForward, FirstEpoch, HeadDtype, LiveKernels, LossRatio
from mpexp.checks.updates import StalledUpdates

__all__ = [
    "SMOKE",
    "STANDARD",
    "BaselineLearns",
    "Check",
    "DeviceKernels",
    "Dtypes",
    "ExecutionModes",
    "FiniteForward",
    "FiniteLoss",
    "FirstEpoch",
    "GradientScale",
    "GradientUnderflow",
    "HeadDtype",
    "LayerError",
    "LiveKernels",
    "LossCurve",
    "LossRatio",
    "SkippedSteps",
    "StalledUpdates",
    "configured",
]

SMOKE: tuple[Check, ...] = (
    FirstEpoch(),
    HeadDtype(strict=True),
    LiveKernels(strict=True),
    FiniteForward(),
    LossRatio(strict=True),
)

STANDARD: tuple[Check, ...] = (
    Dtypes(),
    LayerError(),
    FiniteLoss(),
    LossCurve(),
    SkippedSteps(),
    GradientScale(),
    GradientUnderflow(),
    StalledUpdates(),
    ExecutionModes(),
    DeviceKernels(),
    BaselineLearns(),
    FirstEpoch(),
    HeadDtype(),
    LiveKernels(),
    FiniteForward(),
    LossRatio(),
)
