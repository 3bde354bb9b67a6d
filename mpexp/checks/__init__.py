"""Checks: independent, named limits over observations. `conf/checks` gives the reason for each limit."""

from mpexp.checks.check import Check, select
from mpexp.checks.execution import DeviceKernels, ExecutionModes
from mpexp.checks.inference import Metrics, Predictions
from mpexp.checks.layers import Dtypes, LayerError, PolicyReach
from mpexp.checks.losses import BaselineLearns, FiniteLoss, LossCurve
from mpexp.checks.pipeline import InputPipeline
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
    "InputPipeline",
    "LayerError",
    "LiveKernels",
    "LossCurve",
    "LossRatio",
    "Metrics",
    "PolicyReach",
    "Predictions",
    "SkippedSteps",
    "StalledUpdates",
    "StateDrift",
    "StepError",
    "StepScaling",
]

SMOKE, STANDARD = select("smoke"), select("standard")
