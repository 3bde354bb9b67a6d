"""Each version of an incident must always be diagnosed. Never regenerate one.

`incident/` is from `task=train` on TensorFlow, of `faulty` in tests/app/project.py. `incident-2/` is of `fine`
in tests/app/test_recipes.py, under nvfp4 with blocks of 8.
"""

from pathlib import Path

import pytest

from tests.app.test_recipes import FINE

STORED = Path(__file__).with_name("incident")


@pytest.mark.slow
def test_a_stored_incident_is_diagnosed(command, project):
    result = command("task=diagnose", "model=custom", "model.source=net.py:faulty", f"incident={STORED}")
    (report,) = project.read("report.json")
    assert (result.status, report["culprits"][0]["where"], report["repair"]["verified"]) == (3, "loud", True), result


@pytest.mark.slow
def test_one_of_version_2_is_diagnosed_under_its_own_recipe(command, project):
    project.add(FINE)
    result = command("task=diagnose", "model=custom", "model.source=net.py:fine", f"incident={STORED}-2")
    (report,) = project.read("report.json")
    assert (result.status, report["culprits"][0]["where"], report["recipe"]["block"]) == (3, "gap", 8), result
