from dataclasses import replace

import pytest

from mpexp.observations import Unexamined
from mpexp.report import Coverage, Repair
from mpexp.reports.summaries.sweep import summary_document
from mpexp.reports.writers.markdown import markdown
from mpexp.settings import Policy
from mpexp.sweeps.summary import summarise
from tests.sweeps.samples import outcome

OF_A_SCAN = Coverage(1.0, 8, (Unexamined("training", "It is a scan."),))
GPU = {"device": "gpu", "files": "0"}


def seeds(policy, ratios=(1.0, 1.001, 0.999), **options):
    return [outcome(seed, ratio, policy, **options) for seed, ratio in enumerate(ratios)]


def repaired(policy, pins=(("norm",),) * 3, ratio=1.0, **fields):
    outcomes = []
    for seed, wide in enumerate(pins):
        repair = Repair(wide, True, metrics=outcome(seed, ratio + seed / 1000).report.metrics["candidate"], **fields)
        outcomes.append(outcome(seed, 9.0, policy, "fail", report={"repair": repair}))
    return outcomes


def timed(policy, *ratios, conditions=GPU):
    outcomes = seeds(policy, conditions=conditions)
    for one, ratio in zip(outcomes, ratios, strict=True):
        one.report.metrics["candidate"]["step_seconds"] = ratio * one.report.metrics["baseline"]["step_seconds"]
    return outcomes


def emulated(policy, **options):
    return seeds(policy, report={"recipe": Policy(policy).recipe.to_dict()}, **options)


def scanned(policy, weight_share):
    metrics = {"baseline": {"weight_bytes": 1.0}, "candidate": {"weight_bytes": weight_share}}
    return [replace(outcome(policy=policy, report={"metrics": metrics, "coverage": OF_A_SCAN}), task="scan")]


def advised(outcomes):
    found = summarise(outcomes, 0.05).recommendation
    return found and (found.policy, found.keep_float32, found.is_likely)


HALF, BRAIN = "mixed_float16", "mixed_bfloat16"
CASES = {
    "the safest format": ([*seeds("float32"), *seeds(HALF), *seeds(BRAIN), *seeds("float8")], (BRAIN, (), False)),
    "the fewest pins": ([*seeds(HALF), *repaired(BRAIN)], (HALF, (), False)),
    "a repair": ([*seeds("float32"), *repaired(HALF)], (HALF, ("norm",), False)),
    "a repair before a doubt": ([*repaired(HALF), *seeds(BRAIN, (1.0, 1.1, 0.98))], (HALF, ("norm",), False)),
    "repairs that differ": (repaired(HALF, [("a",), ("b",), ("a",)]), (HALF, ("a", "b"), True)),
    "a repair that one seed needs": ([*seeds(HALF)[1:], *repaired(HALF)[:1]], (HALF, ("norm",), True)),
    "a repair with a worse loss": (repaired(HALF, ratio=1.2), ("float32", (), False)),
    "a repair by another policy": (repaired("bfloat16", [()] * 3, change=f"policy={BRAIN}"), (BRAIN, (), False)),
    "one seed": (seeds(HALF, [1.0]), (HALF, (), True)),
    "nothing passes": (seeds(HALF, verdict="fail"), ("float32", (), False)),
    "an error": ([*seeds(HALF, verdict="fail"), *seeds(BRAIN, verdict="error")], None),
    "float32 alone": (seeds("float32"), None),
    "trainings": ([replace(one, task="train") for one in seeds(HALF)], None),
    "harm to one model": (
        [
            *seeds(HALF),
            *seeds(BRAIN),
            *seeds(HALF, settings={"model": "cnn"}),
            *seeds(BRAIN, verdict="fail", settings={"model": "cnn"}),
        ],
        (HALF, (), False),
    ),
    "never an emulated one": ([*emulated("mxfp8"), *seeds(HALF, verdict="fail")], ("float32", (), False)),
    "only emulated ones": (emulated("mxfp8"), None),
    "the smallest weights": ([*scanned(BRAIN, 1), *scanned("int8", 0.3), *scanned("int4", 0.2)], ("int4", (), False)),
    "integers that save little": ([*scanned(BRAIN, 1), *scanned("int8", 0.9)], (BRAIN, (), False)),
    "faster on a GPU": ([*timed(HALF, 0.5, 0.51, 0.49), *timed(BRAIN, 0.7, 0.71, 0.69)], (HALF, (), False)),
    "faster by chance": ([*timed(HALF, 0.3, 0.9, 0.5), *timed(BRAIN, 0.7, 0.71, 0.69)], (BRAIN, (), False)),
    "faster on a CPU": (
        [*timed(HALF, 0.5, 0.51, 0.49, conditions=None), *timed(BRAIN, 1, 1, 1, conditions=None)],
        (BRAIN, (), False),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_policy_that_is_recommended(name):
    outcomes, expected = CASES[name]
    assert advised(outcomes) == expected


def test_the_summary_opens_with_the_model_the_policy_and_the_seeds_that_would_settle_it():
    summary = summarise(repaired(HALF)[:1], 0.05)
    text = markdown(summary_document(summary))
    assert text.index("mlp: likely use mixed_float16 with norm in float32") < text.index("1 of 1 seeds failed")
    assert summary.to_dict()["recommendation"]["reason"].endswith("About 3 seeds in all would settle that.")


def test_the_narrowest_emulated_format_that_holds_stands_apart():
    formats = [*emulated("mxfp8"), *emulated("nvfp4"), *emulated("mxfp4", verdict="fail")]
    summary = summarise([*seeds(BRAIN), *formats], 0.05)
    stored = summary.to_dict()
    assert (stored["recommendation"]["policy"], stored["best_emulated"]["policy"]) == (BRAIN, "nvfp4")
    text = markdown(summary_document(summary))
    assert text.index("use mixed_bfloat16") < text.index("nvfp4 holds") < text.index("cannot be used today")


def test_a_recipes_keys_name_a_row_only_beside_the_same_recipe():
    def with_block(policy, block):
        return emulated(policy, settings={"policy.block": block})

    summary = summarise(
        [*seeds(BRAIN), *with_block("mxfp8", "32"), *with_block("nvfp4", "16"), *with_block("nvfp4", "8")], 0.05
    )
    names = [one.name.removesuffix(" (emulated)") for one in summary.comparisons]
    assert (names, summary.recommendation.overrides) == (
        [BRAIN, "mxfp8", "nvfp4 policy.block=16", "nvfp4 policy.block=8"],
        (),
    )
