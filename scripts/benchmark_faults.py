"""Runs an audit, a scan, the seven smoke checks and TensorFlow's `enable_check_numerics` on scripts/faults.

    python scripts/benchmark_faults.py [--tools mpexp,smoke] [--verbose] [SET | NAME ...]
    python scripts/benchmark_faults.py --gate

The sets are core, extra, more, third and float8. Set KERAS_BACKEND for another backend. Exits 1 if mpexp misses or
misplaces a fault, explains it otherwise than the case `says`, raises a false alarm, or confirms no repair where there
is one. `--gate` is CI's share: mpexp alone, on every case under TensorFlow. It repairs only the cases whose `gate` in
truth.json lists "repair", and another backend runs only those that list its name.
"""

import argparse
import json
import linecache
import math
import os
import re
import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras

import mpexp
from mpexp.checks import SMOKE, HeadDtype

FOLDER = Path(__file__).parent / "faults"
EPOCHS, BATCH_SIZE = 8, 32


@dataclass(frozen=True)
class Answer:
    alarm: bool
    where: str | None = None
    repaired: bool = False
    detail: str = ""
    code: str = ""
    """The line that it blames."""
    unreached: bool = False
    explanation: str = ""


def with_mpexp(build: Callable, data: Any, policy: str, repair: bool = True, epochs: int = EPOCHS) -> Answer:
    return answer_of(
        mpexp.audit(build, data, policy, epochs=epochs, batch_size=BATCH_SIZE, repair=repair, search_seconds=math.inf)
    )


def answer_of(report: mpexp.Report) -> Answer:
    where, source = (report.culprits[0].where, report.culprits[0].source) if report.culprits else (None, None)
    file, _, line = (source or ":0").rpartition(":")
    repaired, code = bool(report.repair and report.repair.verified), linecache.getline(file, int(line))
    unreached = any((one.check, one.status) == ("policy_reach", "warn") for one in report.findings)
    explanation = "".join(f"{culprit.cause} {culprit.message}" for culprit in report.culprits[:1])
    return Answer(not report.passed, where, repaired, str(report), code, unreached, explanation)


def with_scan(build: Callable, data: Any, policy: str) -> Answer:
    """A scan that can compare nothing, as of a model without a `call`, raises no alarm."""
    report = mpexp.scan(build, data, policy=policy, batch_size=BATCH_SIZE)
    return replace(answer_of(report), alarm=report.verdict == "fail")


def with_smoke(build: Callable, data: Any, policy: str) -> Answer:
    """Without the rule on the head's dtype, which flags a healthy model as readily as a faulty one."""
    checks = [check for check in SMOKE if not isinstance(check, HeadDtype)]
    report = mpexp.audit(build, data, policy, epochs=3, batch_size=BATCH_SIZE, checks=checks, execution="graph")
    return Answer(not report.passed, detail=str(report))


def with_check_numerics(build: Callable, data: Any, policy: str) -> Answer:
    """In graph mode, because the checks do not compile under XLA. Any error counts as an alarm."""
    import tensorflow as tf

    def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
        """Keras hands a float16 mean to XLA. This gives the same values without it."""
        x = keras.ops.convert_to_tensor(x)
        wide = tf.reduce_mean(tf.cast(x, "float32"), axis, keepdims)
        return tf.cast(wide, x.dtype) if x.dtype.is_floating else wide

    keras.utils.set_random_seed(0)
    tf.debugging.enable_check_numerics()
    try:
        with mock.patch("keras.src.backend.tensorflow.ops.numpy.mean", mean):
            model = mpexp.build_model(build, policy)
            model.jit_compile = False
            model.fit(*data, epochs=EPOCHS, batch_size=BATCH_SIZE, shuffle=False, verbose=0)
    except Exception as error:
        return Answer(True, detail=f"{type(error).__name__}, NaN or infinity: {'Infinity or NaN' in str(error)}")
    finally:
        tf.debugging.disable_check_numerics()
    return Answer(False)


TOOLS = {"mpexp": with_mpexp, "scan": with_scan, "smoke": with_smoke, "check_numerics": with_check_numerics}


def is_right(answer: Answer, case: dict[str, Any]) -> bool:
    """By name; or, for an operation between layers, by the code on its line."""
    if "at" in case:
        return case["at"] in answer.code
    kind, _, name = (answer.where or "").rpartition("/")
    return (kind if kind == "metric" else name) in (case["culprit"], *case["also_accept"])


def score(tool: str, case: dict[str, Any], totals: Counter, args: argparse.Namespace) -> str:
    module = runpy.run_path(str(args.cases / "cases" / f"{case['name']}.py"))
    repair = tool == "mpexp" and case["kind"] != "unreached" and (not args.gate or "repair" in case.get("gate", ()))
    ask = partial(with_mpexp, repair=repair, epochs=case.get("epochs", EPOCHS)) if tool == "mpexp" else TOOLS[tool]
    harmless = case["kind"] == "healthy" or keras.backend.backend() in case.get("harmless_on", ())
    words = []
    for name in ("build",) if case["kind"] == "healthy" else ("build", "build_fixed"):
        answer = ask(module[name], module["data"](), case["policy"])
        if case["kind"] == "unreached":  # It does no harm, so a warning is the whole answer.
            answer = replace(answer, alarm=answer.alarm or answer.unreached, where=case["culprit"] * answer.unreached)
        if harmless or name == "build_fixed":
            right = not answer.alarm
            totals.update(healthy=1, false_alarms=answer.alarm)
            words.append("healthy passes" if right else "FALSE ALARM")
        else:
            right = is_right(answer, case)
            silent = case["kind"] == "silent"
            totals.update(faults=1, found=answer.alarm, located=right, tried=repair, repaired=answer.repaired)
            totals.update(silent=silent, silent_found=silent and answer.alarm)
            place = f" at {answer.where}{'' if right else ' (WRONG)'}" if answer.where else ""
            words.append(f"found{place}{', repaired' * answer.repaired}" if answer.alarm else "MISSED")
            if tool == "mpexp" and not re.search(case.get("says", ""), answer.explanation, re.IGNORECASE):
                right = False
                words.append("NOT EXPLAINED")
            if repair and case.get("repairable", True) and not answer.repaired:
                right = False
                words.append("NOT REPAIRED")
        totals.update(wrong=not right)
        if args.verbose or (tool == "mpexp" and not right):
            print(answer.detail)
    return "; ".join(words)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tools", default=",".join(TOOLS), type=lambda text: text.split(","))
    parser.add_argument("--verbose", action="store_true", help="print every report")
    parser.add_argument("--gate", action="store_true", help="run what CI runs")
    parser.add_argument("--cases", type=Path, default=FOLDER, help="a folder with truth.json and cases/")
    args, backend = parser.parse_args(), keras.backend.backend()
    cases = json.loads((args.cases / "truth.json").read_text())
    if unknown := (set(args.names) - {case[key] for case in cases for key in ("name", "set")}) | (
        set(args.tools) - set(TOOLS)
    ):
        parser.error(f"no such case or tool: {', '.join(sorted(unknown))}")
    if args.gate:
        args.tools = ["mpexp"]
        cases = [case for case in cases if backend == "tensorflow" or backend in case.get("gate", ())]
    totals = {tool: Counter() for tool in args.tools if tool != "check_numerics" or backend == "tensorflow"}
    for case in cases:
        chosen = not args.names or case["name"] in args.names or case["set"] in args.names
        if chosen and backend in case.get("backends", [backend]):
            for tool, total in totals.items():
                start = time.perf_counter()
                line = score(tool, case, total, args)
                seconds = time.perf_counter() - start
                print(f"{case['name']:20} {case['policy']:15} {tool:15} {line} [{seconds:.0f} s]", flush=True)
    if not any(totals.values()):
        sys.exit(f"None of these cases and tools runs on {backend}.")
    print(
        f"\n| {backend} | Found | Silent ones found | Located | Repaired | False alarms |", "|---" * 6 + "|", sep="\n"
    )
    for tool, total in totals.items():
        pairs = ("found", "faults"), ("silent_found", "silent"), ("located", "faults"), ("repaired", "tried")
        cells = [f"{total[part]:d} of {total[whole]:d}" for part, whole in (*pairs, ("false_alarms", "healthy"))]
        print(f"| {tool} | {' | '.join(cells)} |")
    return int(totals.get("mpexp", Counter())["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
