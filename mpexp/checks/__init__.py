"""Checks: pure functions from evidence to findings. `conf/checks` gives the reason for each limit."""

from mpexp.checks.check import Check, Needs, select
from mpexp.checks.execution import DeviceKernels, ExecutionModes
from mpexp.checks.inference import Metrics, Predictions
from mpexp.checks.layers import Dtypes, LayerError, PolicyReach
from mpexp.checks.losses import BaselineLearns, FiniteLoss, LossCurve
from mpexp.checks.smoke import FiniteForward, FirstEpoch, HeadDtype, LiveKernels, LossRatio
from mpexp.checks.steps import StateDrift, StepError, StepScaling
from mpexp.checks.updates import GradientScale, GradientUnderflow, SkippedSteps, StalledUpdates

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
    "Metrics",
    "Needs",
    "PolicyReach",
    "Predictions",
    "SkippedSteps",
    "StalledUpdates",
    "StateDrift",
    "StepError",
    "StepScaling",
]

SMOKE, STANDARD = select("smoke"), select("standard")
