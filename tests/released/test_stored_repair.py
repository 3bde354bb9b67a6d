"""`repair/outcome.json` is of examples/rms_norm.py with `repair=true`, and `outcome-trade.json` of a scan under mxfp4.

Never regenerate them.
"""

import json
from pathlib import Path

from mpexp.sweeps.outcome import Outcome
from tests.released.surface import holds


def test_a_stored_repair_keeps_its_evidence_and_its_culprits_places():
    text = Path(__file__).with_name("repair").joinpath("outcome.json").read_text(encoding="utf-8")
    report = Outcome.from_json(text).report
    assert holds(report.to_dict(), json.loads(text)["report"])
    assert (report.culprits[0].created_at, len(report.repair.losses)) == ("examples/rms_norm.py:23", 96)
    assert "repaired" in str(report)


def test_a_stored_trade_keeps_its_curve_and_its_recipe():
    text = Path(__file__).with_name("repair").joinpath("outcome-trade.json").read_text(encoding="utf-8")
    report = Outcome.from_json(text).report
    assert holds(report.to_dict(), json.loads(text)["report"])
    assert (report.recipe["elements"], report.repair.curve[0].holds, "The trade" in str(report)) == (
        "e2m1",
        False,
        True,
    )
