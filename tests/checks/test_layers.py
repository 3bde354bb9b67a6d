import numpy as np
import pytest

from mpexp.checks import LayerError
from mpexp.evidence import Split
from tests.checks.evidence import evidence, replay

OWN = {"output_error": 100, "output_split": Split(100, 1)}
MAGNIFIED = {"output_error": 100, "output_split": Split(1, 100)}


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        (OWN, "fail"),
        ({"output_error": 20, "output_split": Split(20, 1)}, "warn"),
        ({**OWN, "negligible": True}, "pass"),
        ({**OWN, "weighted_error": 2}, "warn"),
        ({**OWN, "decisive": False}, "warn"),
        ({**OWN, "role": "block"}, "fail"),
        (MAGNIFIED, "warn"),
        ({**MAGNIFIED, "role": "block"}, "pass"),
        ({"output_error": 2000, "output_split": Split(1, 2000)}, "fail"),
        ({"weighted_error": 100}, "warn"),
        ({"gradient_error": np.inf}, "fail"),
        ({"gradient_error": 100, "gradient_split": Split(100, 1)}, "pass"),
        ({"gradient_error": 400, "gradient_split": Split(400, 1)}, "warn"),
        ({"gradient_error": 2000, "gradient_split": Split(2000, 1)}, "fail"),
        ({"gradient_error": 2000, "gradient_split": Split(2000, 1500)}, "pass"),
        ({"state_error": 100}, "warn"),
        ({"state_error": np.inf}, "fail"),
    ],
    ids=str,
)
def test_grades(changes, status):
    assert LayerError()(evidence(replay(**changes)))[0].status == status


def test_twenty_faulty_layers_are_one_finding_about_the_first():
    (finding,) = LayerError()(evidence(*(replay(f"norm_{n}", **OWN) for n in range(20))))
    assert finding.where == "norm_0"
    assert "19" in finding.message
