"""The evidence on every fault case, kept so that the judge and blame can be tested without training.

After a change to what is observed, store it anew: python -m tests.engine.stored
"""

import dataclasses
import enum
import json
import lzma
import runpy
from functools import cache
from pathlib import Path

import numpy as np

from mpexp import evidence, observations, settings

ROOT = Path(__file__).parents[2]
FAULTS, FILE = ROOT / "scripts/faults", Path(__file__).with_name("stored.json.xz")
CASES = [
    case
    for case in json.loads((FAULTS / "truth.json").read_text())
    if "tensorflow" in case.get("backends", ["tensorflow"])
]
CLASSES = vars(evidence) | vars(observations) | vars(settings)


def builders(case):
    return ("build",) if case["kind"] == "healthy" else ("build", "build_fixed")


def key(case, builder):
    return f"{case['name']} {case['policy']} {builder}"


def encoded(value):
    if isinstance(value, evidence.Run):
        value = _without_weights(value)
    if dataclasses.is_dataclass(value):
        return {"class": type(value).__name__, "fields": encoded(vars(value))}
    if isinstance(value, enum.Enum):
        return {"class": type(value).__name__, "value": value.value}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    if isinstance(value, dict):
        return {name: encoded(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return {"tuple": list(map(encoded, value))}
    if isinstance(value, str):
        return value.replace(f"{ROOT}/", "")
    return value.item() if isinstance(value, np.generic) else value


@cache
def stored():
    return json.loads(lzma.decompress(FILE.read_bytes()), object_hook=_decoded)


def store(by_key):
    FILE.write_bytes(lzma.compress(json.dumps(by_key).encode()))


def _decoded(item):
    if "class" in item:
        kind = CLASSES[item["class"]]
        return kind(**item["fields"]) if "fields" in item else kind(item["value"])
    if "array" in item:
        return np.array(item["array"])
    return tuple(item["tuple"]) if "tuple" in item else item


def _without_weights(run):
    """No check reads a weight. Of those that are not trained, it keeps whether each changed."""
    first = {name: np.zeros(1) for name in run.state_names}
    last = {name: np.full(1, float(name in run.initial_state and run.changed(name))) for name in run.state_names}
    norms = np.vectorize(lambda norm: float(f"{norm:.2g}"))(run.gradient_norms)
    return dataclasses.replace(run, initial_state=first, final_state=last, last_update={}, gradient_norms=norms)


def _observe(case, builder):
    import mpexp

    module = runpy.run_path(str(FAULTS / "cases" / f"{case['name']}.py"))
    return mpexp.audit(module[builder], module["data"](), case["policy"], epochs=case.get("epochs", 8)).evidence


if __name__ == "__main__":
    store({key(case, builder): encoded(_observe(case, builder)) for case in CASES for builder in builders(case)})
