"""Calibration from Python, without Hydra or MLflow."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from mpexp.calibration.operators import OPERATORS
from mpexp.calibration.result import Calibration
from mpexp.calibration.trials import Plan
from mpexp.engine.progress import Silent
from mpexp.errors import MpexpError
from mpexp.settings import CALIBRATION_OF_QUANTIZED, Policy, chosen_execution, require_choice


def calibrate(
    operator: str | Callable[[], Any],
    policy: str = "mixed_float16",
    *,
    trials: int = 3000,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    etol: float | None = None,
    replay: int | None = None,
    reference: Callable[..., Any] | None = None,
    mutants: Sequence[Callable[..., Any]] = (),
    execution: str = "auto",
    device: str = "auto",
    **options: Any,
) -> Calibration:
    """Measures the tolerance of a built-in operator, or of the layer that the function `operator` returns.

    With `rtol` or `atol`, it also judges that tolerance. `reference` takes the layer's inputs and then its weights, as
    float64 arrays, and `mutants` are wrong versions of it. `options` are the operator's, such as `shape` and `inputs`.
    """
    plan = Plan(trials, seed, rtol, atol, etol, replay, chosen_execution("execution", execution))
    precision = Policy(policy)
    if precision.precision.quantization:
        raise MpexpError(CALIBRATION_OF_QUANTIZED)
    sources: dict[str, Any]
    if isinstance(operator, str):
        require_choice("operator", operator, tuple(name for name in OPERATORS if name != "custom"))
        if reference or mutants:
            raise MpexpError(f"{operator} has its own reference and mutants. To use yours, pass a layer's builder.")
        name, sources = operator, {}
    else:
        name, sources = "custom", {"source": operator, "reference": reference, "mutants": list(mutants)}
    known = [field.name for field in dataclasses.fields(OPERATORS[name]) if field.name not in sources]
    for key in options.keys() - known:
        raise MpexpError(f"{key} is not an option of {name}. Choose from: {', '.join(known)}.")
    configured = OPERATORS[name](**sources, **options)

    from mpexp.backend import select_device
    from mpexp.calibration import calibrating

    return calibrating.calibrate(name, configured, precision, plan, select_device(device), Silent())
