"""Single files that commit 8bf2ca6 stored (schema 1) must always open. Never regenerate them."""

import json
from pathlib import Path

import keras
import numpy as np

import mpexp.models.spconv  # noqa: F401  Importing it registers the layers.
from mpexp.sweeps.outcome import Outcome
from mpexp.sweeps.summary import summarise
from tests.released.surface import holds
from tests.reports.outputs import summary_html

HERE = Path(__file__).parent


def test_a_stored_audit_is_read_whole_and_summarised():
    text = (HERE / "outcome.json").read_text(encoding="utf-8")
    outcome = Outcome.from_json(text)
    assert holds(json.loads(outcome.to_json())["report"], json.loads(text)["report"])
    summary = summarise([outcome], margin=0.05)
    assert summary.policies == {"mixed_float16": "fail"}
    assert "blames norm (overflow)" in summary_html(summary)


def test_a_saved_sparse_network_predicts_what_it_did():
    inputs = dict(np.load(HERE / "spconv.npz"))
    expected = inputs.pop("expected")
    model = keras.saving.load_model(HERE / "spconv.keras")
    np.testing.assert_allclose(model(inputs), expected, atol=1e-5)
