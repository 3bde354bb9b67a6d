"""Scores `PrecisionMonitor` and `mpexp.diagnose` on the runs of scripts/faults/late, which go wrong after a while.

    python scripts/benchmark_watch.py [--verbose] [NAME ...]

Set KERAS_BACKEND=jax for the other backend. A `late` fault must be foreseen in the right layer, 20 steps before its
incident. That and a `sudden` one must be diagnosed. A healthy run, and each fault's fixed twin, must
leave no warning and no incident. Exits 1 otherwise.
"""

import argparse
import json
import os
import runpy
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras

import mpexp

FOLDER = Path(__file__).parent / "faults" / "late"
LEAD, BATCH_SIZE = 20, 32


def watch(build: Callable, data: Any, case: dict[str, Any], folder: str) -> tuple[list, Path | None, float]:
    """The warnings, the incident and the least headroom."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model = mpexp.build_model(build, case["policy"])
    monitor = mpexp.PrecisionMonitor(headroom=True, incident_dir=folder, stop_on_incident=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        logs = model.fit(*data, BATCH_SIZE, case["epochs"], shuffle=False, verbose=0, callbacks=[monitor]).history
    warned = [one.message for one in caught if one.category is mpexp.HeadroomWarning]
    return warned, monitor.incident, min(logs["headroom"])


def score(case: dict[str, Any], folder: str, verbose: bool) -> dict[str, bool]:
    module, results, notes = runpy.run_path(str(FOLDER / "cases" / f"{case['name']}.py")), {}, []
    if culprit := case.get("culprit"):
        warned, incident, _ = watch(module["build"], module["data"](), case, folder)
        step = json.loads((incident / "incident.json").read_text())["step"] if incident else 0
        notes += [f"incident at {step}", *(f"{one.where} at {one.step} for {one.expected_step}" for one in warned)]
        if case["kind"] == "late":
            results["foreseen"] = any(one.where == culprit and one.step <= step - LEAD for one in warned)
        report = incident and mpexp.diagnose(module["build"], incident)
        results["diagnosed"] = bool(report and report.culprits and report.culprits[0].where == culprit)
        notes.append(
            "repair confirmed" if report and report.repair and report.repair.verified else "no repair confirmed"
        )
        if verbose:
            print(*warned, report, sep="\n")
    warned, incident, least = watch(module.get("build_fixed", module["build"]), module["data"](), case, folder)
    results["quiet"] = not (warned or incident)
    notes += [f"healthy run down to {least:.1f} bits", *map(str, warned), *[str(incident)] * bool(incident)]
    missed = [name.upper() for name, right in results.items() if not right]
    print(f"{case['name']:22} {'NOT ' + ', '.join(missed) if missed else 'ok'}: {'; '.join(notes)}", flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    cases = {case["name"]: case for case in json.loads((FOLDER / "truth.json").read_text())}
    with tempfile.TemporaryDirectory() as folder:
        results = [score(cases[name], folder, args.verbose) for name in args.names or cases]
    totals = {name: [one[name] for one in results if name in one] for name in ("foreseen", "diagnosed", "quiet")}
    print(", ".join(f"{name} {sum(column)}/{len(column)}" for name, column in totals.items()))
    return 0 if all(map(all, totals.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
