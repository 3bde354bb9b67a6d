"""Measures the culprit's line, the printed repair and the cost of the search, on the faulty cases or generated ones.

    python scripts/benchmark_repairs.py [NAME ...]
    python scripts/benchmark_repairs.py --generated SEED ...

A line is right if the first culprit's `source`, or else its `created_at`, is one of the case's `lines`. A repair is
applied as a user would: the printed edits go into a copy of the file, and printed code is run. That model is then
audited. The cost is the search's CPU time over that of the fixed twin's whole audit. Set KERAS_BACKEND for another
backend.
"""

import argparse
import json
import math
import os
import re
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
from generated import generate

import mpexp
from mpexp.reports.messages import ProgressBar

FOLDER = Path(__file__).parent / "faults"


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], keras.Model]
    data: Any
    options: dict[str, Any]
    lines: list[str]
    """Each is a `file:line`. A fault in the data has none."""
    twin: Callable[[], keras.Model] | None = None


@dataclass(frozen=True)
class Score:
    on_line: bool | None
    holds: bool | None
    """None if no repair was confirmed."""
    cost: float | None


def known_case(truth: dict[str, Any]) -> Case:
    file = FOLDER / "cases" / f"{truth['name']}.py"
    module, lines = runpy.run_path(str(file)), [f"{file}:{line}" for line in truth.get("lines", ())]
    options = {"policy": truth["policy"], "epochs": truth.get("epochs", 8)}
    return Case(truth["name"], module["build"], module["data"](), options, lines, module["build_fixed"])


def generated_case(seed: int) -> Case:
    case = generate(seed, hazard=True)
    assert case.hazard
    options = {"policy": case.policy, "epochs": case.epochs, "seed": seed}
    lines = [case.hazard.source] if "fragile.py" in case.hazard.source else []
    return Case(f"{seed} {case.hazard.name}", case.build, case.data, options, lines)


def as_printed(case: Case, advice: Sequence[str], folder: Path) -> tuple[Callable[[], keras.Model], dict[str, Any]]:
    """Gives the builder and the options that a user has after following the lines, and nothing else of the report."""
    text, options = "\n".join(advice), dict(case.options)
    for name in re.findall(r'set_dtype_policy\("(\w+)"\)|so train under (\w+)', text):
        options["policy"] = "".join(name)
    options["keep_bfloat16"] = re.findall(r"Do not call quantize\S+ on (\S+),", text)
    build = edited(case, advice, folder) if any(line.startswith("+ ") for line in advice) else case.build
    if "build_model(" in text:
        call = next(line for line in advice if "build_model(" in line)
        options |= eval(call.partition(" = ")[2], {"mpexp": mock.Mock(build_model=lambda *_, **pins: pins), "build": 0})

    def followed() -> keras.Model:
        model = build()
        if "# Paste" in text:
            exec(text, {"model": model})
        return model

    if "LossScaleOptimizer" in text:
        options["loss_scale"] = "dynamic"
    return followed, options


def edited(case: Case, advice: Sequence[str], folder: Path) -> Callable[[], keras.Model]:
    lines: list[str] = []
    old = new = 0
    for printed in advice:
        if printed.startswith("- "):
            assert lines[old] == printed[2:], f"line {old + 1} is not as printed"
            old += 1
        elif printed.startswith("+ "):
            lines[new] = printed[2:]
            new += 1
        elif not printed.startswith("#"):
            file, _, number = printed.rpartition(":")
            lines, old, new = lines or Path(file).read_text().splitlines(), int(number) - 1, int(number) - 1
    copy = folder / f"{case.name}.py"
    copy.write_text("\n".join(lines))
    return runpy.run_path(str(copy))["build"]


def score(case: Case) -> Score | None:
    """Gives None for a case that passes, as a hazard does that is harmless here."""
    verdicts: list[float] = []
    with mock.patch.object(ProgressBar, "tell", lambda *_: verdicts.append(time.process_time())):
        report = mpexp.audit(case.build, case.data, **case.options, repair=True, search_seconds=math.inf)
    searched = time.process_time() - verdicts[0] if verdicts else None
    if report.verdict != "fail":
        return None
    line = next((culprit.source or culprit.created_at for culprit in report.culprits), None)
    holds = cost = None
    if report.repair and report.repair.verified:
        with tempfile.TemporaryDirectory() as folder:
            build, options = as_printed(case, report.repair.advice, Path(folder))
            holds = mpexp.audit(build, case.data, **options).passed
    if case.twin and searched is not None:
        start = time.process_time()
        mpexp.audit(case.twin, case.data, **case.options)
        cost = searched / (time.process_time() - start)
    words = [
        f"line {Path(line or 'none').name}" + (" (WRONG)" if case.lines and line not in case.lines else ""),
        {None: "no repair", True: "repair holds", False: "REPAIR DOES NOT HOLD"}[holds],
        f"search {cost:.2f}x" if cost is not None else "",
    ]
    print(f"{case.name:28} {', '.join(filter(None, words))}", flush=True)
    return Score(line in case.lines if case.lines else None, holds, cost)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--generated", action="store_true", help="the names are seeds of the generator")
    args, backend = parser.parse_args(), keras.backend.backend()
    truths = [
        truth
        for truth in json.loads((FOLDER / "truth.json").read_text())
        if truth["kind"] not in ("healthy", "unreached") and backend in truth.get("backends", [backend])
    ]
    chosen = [truth for truth in truths if not args.names or truth["name"] in args.names]
    scores = []
    for case in map(generated_case, map(int, args.names)) if args.generated else map(known_case, chosen):
        scores += filter(None, [score(case)])
        keras.backend.clear_session()
    if not scores:
        parser.error("none of these cases fails here")
    for title, name in ("On the planted line", "on_line"), ("Printed repairs that hold", "holds"):
        counted = [getattr(one, name) for one in scores if getattr(one, name) is not None]
        print(f"{title}: {sum(counted)} of {len(counted)}")
    print(f"Confirmed repairs: {sum(one.holds is not None for one in scores)} of {len(scores)}")
    costs = [one.cost for one in scores if one.cost is not None]
    if costs:
        print(f"The search over the twin's audit: median {statistics.median(costs):.2f}, most {max(costs):.2f}")
    return int(any(one.holds is False for one in scores))


if __name__ == "__main__":
    raise SystemExit(main())
