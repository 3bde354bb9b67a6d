"""Scores the audit on generated models, whose labels come from plain Keras training.

    python scripts/benchmark_generated.py --first-seed 5000 --healthy 200 --faulty 100 [--truth FILE] [--part 1/2]
    python scripts/benchmark_generated.py --verbose SEED ...

Each seed gives a model without a hazard and its twin with one. scripts/generated/truth.py has the rule that labels
them. Unclear cases are reported but not scored. Set KERAS_BACKEND for another backend. Exits 1 on a wrong pass or a
false alarm.
"""

import argparse
import itertools
import json
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
from generated import Case, Truth, find_truth, generate

import mpexp


@dataclass(frozen=True)
class Answer:
    verdict: str
    where: str | None = None
    warned: bool = False


@dataclass(frozen=True)
class Result:
    case: Case
    truth: Truth
    answer: Answer | None
    """This is None for a case that was not audited."""


class Truths:
    """Labels are found on demand, and kept in a file of JSON lines if there is one."""

    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.known: dict[str, Truth] = {}
        if file and file.exists():
            for line in file.read_text().splitlines():
                record = json.loads(line)
                self.known[record["key"]] = Truth(**record["truth"])

    def of(self, case: Case) -> Truth:
        key = f"{keras.backend.backend()} {case.seed} {hazard_name(case)} {case.fingerprint}"
        if key in self.known:
            return self.known[key]
        truth = find_truth(case)
        free_memory()
        if self.file:
            with self.file.open("a") as lines:
                lines.write(json.dumps({"key": key, "truth": asdict(truth)}) + "\n")
        return truth


def hazard_name(case: Case) -> str:
    return case.hazard.name if case.hazard else "no hazard"


def free_memory() -> None:
    if keras.backend.backend() == "jax":
        import jax

        jax.clear_caches()
    keras.backend.clear_session(free_memory=True)


def audit(case: Case, verbose: bool) -> Answer:
    """An audit that raises has the verdict `error`, and does not end the benchmark."""
    try:
        report = mpexp.audit(
            case.build, case.data, case.policy, seed=case.seed, epochs=case.epochs, batch_size=case.batch_size
        )
    except Exception:
        traceback.print_exc()
        return Answer("error")
    if verbose:
        print(report)
    where = report.culprits[0].where if report.culprits else None
    return Answer(report.verdict, where, any(finding.status == "warn" for finding in report.findings))


def judgement(result: Result) -> str:
    answer = result.answer
    hazard = result.case.hazard
    if answer is None:
        return "not audited"
    if result.truth.label == "unclear":
        return "not scored"
    if hazard is None:
        return "passed" if answer.verdict == "pass" else "FALSE ALARM"
    if answer.verdict == "pass":
        return "WRONG PASS"
    if answer.verdict == "error":
        return "ERROR"
    return "located" if hazard.is_at(answer.where) else "MISPLACED"


def describe(result: Result) -> str:
    case = result.case
    truth = result.truth
    line = f"{case.seed:6} {case.recipe.family:14} {case.policy:14} {hazard_name(case):21} {truth.label:7} "
    line += f"({truth.outcome}: {truth.detail})" if truth.detail else f"({truth.outcome})"
    if result.answer is None:
        return line
    line += f" {judgement(result)}: {result.answer.verdict}"
    if result.answer.where:
        line += f" at {result.answer.where}"
    if result.answer.warned:
        line += ", with a warning"
    return line


def examine(case: Case, truths: Truths, args: argparse.Namespace) -> Result:
    start = time.perf_counter()
    if args.verbose:
        print(f"\n{case.recipe}\n{case.hazard or 'No hazard is planted.'}")
    truth = truths.of(case)
    answer = None
    if not args.truth_only and (truth.label != "unclear" or args.seeds):
        answer = audit(case, args.verbose)
        free_memory()
    result = Result(case, truth, answer)
    print(f"{describe(result)} [{time.perf_counter() - start:.1f} s]", flush=True)
    return result


def examine_until_counted(truths: Truths, args: argparse.Namespace) -> Iterator[Result]:
    """Part i of n takes every nth seed and its share of each count."""
    index, parts = args.part
    wanted = {label: len(range(index - 1, getattr(args, label), parts)) for label in ("healthy", "faulty")}
    found: Counter[str] = Counter()
    for seed in itertools.count(args.first_seed + index - 1, parts):
        missing = [label for label, count in wanted.items() if found[label] < count]
        if not missing:
            return
        for label in missing:
            result = examine(generate(seed, hazard=label == "faulty"), truths, args)
            found[result.truth.label] += 1
            yield result


def print_labels(results: list[Result]) -> None:
    print("\n| Hazard | Cases | Healthy | Faulty | Unclear |", "|---" * 5 + "|", sep="\n")
    for name in sorted({hazard_name(result.case) for result in results}):
        labels = Counter(result.truth.label for result in results if hazard_name(result.case) == name)
        print(f"| {name} | {labels.total()} | {labels['healthy']} | {labels['faulty']} | {labels['unclear']} |")
    unclear = [result for result in results if result.truth.label == "unclear"]
    outcomes = Counter(result.truth.outcome for result in unclear)
    print("\nUnclear:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()) or "none")
    harmed = [
        f"{result.case.seed} ({result.truth.outcome})"
        for result in unclear
        if not result.case.hazard and result.truth.outcome != "float32 diverged"
    ]
    print("Seeds harmed without a hazard:", ", ".join(harmed) or "none")


def print_scores(results: list[Result]) -> None:
    judgements = Counter(map(judgement, results))
    healthy = [result for result in results if result.truth.label == "healthy"]
    faulty = [result for result in results if result.truth.label == "faulty"]
    warned = sum(result.answer.warned for result in healthy if result.answer)
    print(f"\n| {keras.backend.backend()} | Cases |", "|---|---|", sep="\n")
    print(f"| Wrong passes | {judgements['WRONG PASS']} of {len(faulty)} |")
    print(f"| False alarms | {judgements['FALSE ALARM']} of {len(healthy)} |")
    print(f"| Healthy models with a warning | {warned} of {len(healthy)} |")
    print(f"| Culprits located | {judgements['located']} of {len(faulty)} |")
    print(f"| Errors on faulty models | {judgements['ERROR']} of {len(faulty)} |")


def parse_part(text: str) -> tuple[int, int]:
    index, _, parts = text.partition("/")
    if not (index.isdecimal() and parts.isdecimal() and 1 <= int(index) <= int(parts)):
        raise argparse.ArgumentTypeError(f"{text} is not i/n with i from 1 to n, such as 1/2")
    return int(index), int(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="audit both cases of just these seeds, even if unclear")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--healthy", type=int, default=200, help="how many healthy cases to score")
    parser.add_argument("--faulty", type=int, default=100, help="how many faulty cases to score")
    parser.add_argument("--truth", type=Path, help="a file that keeps the labels from one run to the next")
    parser.add_argument("--truth-only", action="store_true", help="label the cases, and audit none")
    parser.add_argument("--part", type=parse_part, default=(1, 1), metavar="i/n", help="run one of n separate shares")
    parser.add_argument("--verbose", action="store_true", help="print every recipe and report")
    args = parser.parse_args()
    if args.truth and not args.truth.parent.is_dir():
        parser.error(f"{args.truth.parent} is not a folder, so --truth cannot be kept there")
    truths = Truths(args.truth)
    if args.seeds:
        results = [examine(generate(seed, hazard), truths, args) for seed in args.seeds for hazard in (False, True)]
    else:
        results = list(examine_until_counted(truths, args))
    if not results:
        sys.exit("No case was asked for. Raise --healthy or --faulty.")
    print_labels(results)
    if args.truth_only:
        return 0
    print_scores(results)
    return int(any(judgement(result) in ("WRONG PASS", "FALSE ALARM") for result in results))


if __name__ == "__main__":
    sys.exit(main())
