"""The gate on the verdicts can fail: each of these labels contradicts what mpexp rightly finds."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from tests.app.project import NET
from tests.small import tensorflow_only

pytestmark = [pytest.mark.slow, tensorflow_only]

GATE = Path(__file__).parents[1] / "scripts/benchmark_faults.py"
FAULT = {"kind": "nonfinite", "culprit": "loud", "also_accept": []}
IGNORES_THE_SCALE = """
import tensorflow as tf

class Unscaled(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

def unscaled():
    model = Unscaled([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
"""


@pytest.mark.parametrize(
    ("builders", "label", "status", "words"),
    [
        ("faulty, build", {**FAULT, "gate": ["repair"]}, 0, "found at loud, repaired; healthy passes"),
        ("build, build", FAULT, 1, "MISSED"),
        ("faulty, build", {**FAULT, "culprit": "first"}, 1, "(WRONG)"),
        ("faulty, build", {"kind": "healthy"}, 1, "FALSE ALARM"),
        ("unscaled, build", {**FAULT, "culprit": "optimizer", "gate": ["repair"]}, 1, "optimizer; NOT REPAIRED"),
    ],
)
def test_the_gate(builders, label, status, words, tmp_path, monkeypatch, capsys):
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/net.py").write_text(f"{NET}{IGNORES_THE_SCALE}\nbuild, build_fixed = {builders}\n")
    (tmp_path / "truth.json").write_text(json.dumps([{"name": "net", "set": "", "policy": "mixed_float16", **label}]))
    monkeypatch.setattr(sys, "argv", ["gate", "--gate", "--cases", str(tmp_path)])
    assert runpy.run_path(str(GATE))["main"]() == status
    assert words in capsys.readouterr().out
