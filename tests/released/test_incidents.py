"""Version 1 of an incident must always be diagnosed. Never regenerate it.

`incident/` is from `task=train` on TensorFlow, of `faulty` in tests/app/project.py.
"""

from pathlib import Path

import pytest

STORED = Path(__file__).with_name("incident")


@pytest.mark.slow
def test_a_stored_incident_is_diagnosed(command, project):
    result = command("task=diagnose", "model=custom", "model.source=net.py:faulty", f"incident={STORED}")
    (report,) = project.read("report.json")
    assert (result.status, report["culprits"][0]["where"], report["repair"]["verified"]) == (3, "loud", True), result
