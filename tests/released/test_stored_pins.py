"""The files in `pins/` are of examples/rms_norm.py under `policy.keep_float32=[norm]`. Never regenerate them.

Commit 4e90e45 stored the pins only in the settings. The other two files hold them in the report.
"""

import json
from pathlib import Path

import pytest

from mpexp.app.tasks.training.record import Record
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.summary import summarise
from tests.released.surface import holds

STORED = Path(__file__).with_name("pins")


@pytest.mark.parametrize(("name", "has_keys"), [("outcome.json", True), ("outcome-4e90e45.json", False)])
def test_a_stored_pass_names_its_pins(name, has_keys):
    text = (STORED / name).read_text(encoding="utf-8")
    stored, outcome = json.loads(text)["report"], Outcome.from_json(text)
    assert ("keep_float32" in stored) == has_keys
    assert holds(outcome.report.to_dict(), stored)
    assert repr(outcome.report) == "PASS: mixed_float16 with norm in float32"
    assert summarise([outcome], margin=0.05).to_dict()["comparisons"][0]["keep_float32"] == ["norm"]


def test_a_stored_training_names_its_pins():
    record = Record.read(STORED)
    assert (record.report.keep_float32, record.report.keep_bfloat16) == (("norm",), ())
    assert holds(json.loads(json.dumps(record.to_dict())), json.loads((STORED / "training.json").read_bytes()))


def test_a_training_that_was_stored_without_the_keys_opens():
    report = Record.read(STORED.with_name("training-2")).report
    assert (report.verdict, report.keep_float32) == ("pass", ())
