"""The operators that can be calibrated: one for each file in conf/operator/."""

import pkgutil

from mpexp.calibration.operators.operator import Operator
from mpexp.parts.catalogue import options

OPERATORS: dict[str, type[Operator]] = {
    name: pkgutil.resolve_name(content["_target_"]) for name, content in options("operator").items()
}
