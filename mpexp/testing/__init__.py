"""These tools serve your own test suites: closeness with a useful report, measured tolerances, and mock gradients.

Importing this loads no deep-learning framework.
"""

from mpexp.calibration.result import Calibration
from mpexp.calibration.tolerance import Tolerance
from mpexp.testing.assertions import assert_close
from mpexp.testing.calibrating import calibrate
from mpexp.testing.gradients import from_numpy, mock_gradients, to_numpy

__all__ = ["Calibration", "Tolerance", "assert_close", "calibrate", "from_numpy", "mock_gradients", "to_numpy"]
