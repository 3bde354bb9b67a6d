"""What a report says of whether the policy pays."""

import keras
import pytest
from keras import layers

import mpexp
from mpexp.evidence import Misfit
from mpexp.sweeps.outcome import Outcome
from tests.reports.outputs import report_markdown
from tests.small import data, stack

pytestmark = pytest.mark.slow


def awkward():
    widen = layers.EinsumDense("ab,bcd->acd", (4, 16), name="widen")
    return stack(
        widen,
        layers.Flatten(),
        layers.Dense(100, name="odd"),
        layers.LayerNormalization(name="norm"),
        layers.Dense(8, name="last"),
    )


@pytest.fixture(scope="module")
def report():
    return mpexp.audit(awkward, data(), "mixed_bfloat16", epochs=1, keep_float32=["norm"], memory=True)


def test_only_heavy_layers_with_awkward_sizes_are_named(report):
    total = 6 * 8 + 8 * 64 + 64 * 100 + 100 * 8 + 8 * 3
    assert report.cost.misfits == (Misfit("odd", (64, 100), 8, 6400 / total), Misfit("last", (100, 8), 8, 800 / total))


def test_the_casts_into_and_out_of_a_pin_are_counted(report):
    assert (report.cost.casts, report.cost.cast_values) == (2, 2 * 32 * 100)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch compiles nothing")
def test_the_compilers_memory_holds_the_weights_and_grows_with_the_batch(report):
    weights = 4 * sum(value.size for value in report.evidence.baseline.initial_state.values())
    small = [report.metrics[side]["compiled_memory_bytes"] for side in ("baseline", "candidate")]
    assert all(3 * weights < size < 10 * weights for size in small)
    large = mpexp.audit(
        awkward, data(4096), "mixed_bfloat16", epochs=1, batch_size=4096, memory=True, checks=["dtypes"]
    )
    assert large.metrics["baseline"]["compiled_memory_bytes"] > small[0] + 4096 * 100 * 4


def test_it_is_said_beside_the_verdict_and_stored(report):
    for text in (str(report), report_markdown(report), report._repr_html_()):
        assert "Is it worth it?" in text and "with 64 x 100 channels" in text and "A step takes" in text
    assert Outcome.from_json(Outcome("audit", "name", report, {}).to_json()).report.cost == report.cost
