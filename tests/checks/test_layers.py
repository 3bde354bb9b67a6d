import numpy as np
import pytest

from mpexp.checks import LayerError
from mpexp.observations import Doubt, Kind, Quantity
from tests.checks.evidence import ROUNDOFF, evidence, seen


def stage(quantity, roundoffs, floor=None, where="hidden", **changes):
    return seen(quantity, roundoffs * ROUNDOFF, where, floor=floor and floor * ROUNDOFF, **changes)


@pytest.mark.parametrize(
    ("observation", "status"),
    [
        (stage(Quantity.OUTPUT, 100, 1), "fail"),
        (stage(Quantity.OUTPUT, 20, 1), "warn"),
        (stage(Quantity.OUTPUT, 100, 1, matters=False), "pass"),
        (stage(Quantity.OUTPUT, 100, 1, doubt=Doubt.ONE_MEASURE), "warn"),
        (stage(Quantity.OUTPUT, 100, 1, doubt=Doubt.UNSETTLED), "warn"),
        (stage(Quantity.OUTPUT, 100, 1, kind=Kind.BLOCK), "fail"),
        (stage(Quantity.OUTPUT, 100, 100), "warn"),
        (stage(Quantity.OUTPUT, 100, 100, kind=Kind.BLOCK), "pass"),
        (stage(Quantity.OUTPUT, 2000, 2000), "fail"),
        (stage(Quantity.WEIGHTED_OUTPUT, 100, 100), "warn"),
        (stage(Quantity.GRADIENT, np.inf), "fail"),
        (stage(Quantity.GRADIENT, 100, 1), "pass"),
        (stage(Quantity.GRADIENT, 400, 1), "warn"),
        (stage(Quantity.GRADIENT, 2000, 1), "fail"),
        (stage(Quantity.GRADIENT, 2000, 1500), "pass"),
        (stage(Quantity.STATE, 100, 1), "warn"),
        (stage(Quantity.STATE, np.inf), "fail"),
    ],
)
def test_grades(observation, status):
    assert LayerError()(evidence(observation))[0].status == status


def test_a_suspect_output_does_not_hide_a_gradient_that_fails():
    found = evidence(stage(Quantity.OUTPUT, 100, 100), stage(Quantity.GRADIENT, 2000, 1))
    (finding,) = LayerError()(found)
    assert (finding.status, finding.message.startswith("The gradient")) == ("fail", True)


def test_a_limit_under_the_default_holds_an_error_that_has_no_floor():
    assert LayerError(limit=2, fail_limit=3)(evidence(stage(Quantity.OUTPUT, 5)))[0].status == "fail"


def test_twenty_faulty_layers_are_one_finding_about_the_first():
    (finding,) = LayerError()(evidence(*(stage(Quantity.OUTPUT, 100, 1, f"norm_{n}") for n in range(20))))
    assert finding.where == "norm_0"
    assert "19" in finding.message
