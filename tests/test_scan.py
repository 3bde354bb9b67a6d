"""`mpexp.scan`: the given weights on every row, without training."""

import keras
import pytest
from keras import layers, ops

import mpexp
from tests.small import blamed, data


def uncompiled(*middle):
    return keras.Sequential([keras.Input((6,)), layers.Dense(8), *middle, layers.Dense(3, dtype="float32")])


@pytest.fixture(scope="module")
def healthy():
    return mpexp.scan(uncompiled, data()[0])


def test_a_scan_needs_no_labels_and_says_that_training_was_not_examined(healthy):
    assert healthy.passed, healthy
    assert healthy.coverage.rows == 128
    assert "not examined: training" in str(healthy).splitlines()[0]


def test_a_notebook_shows_a_report_as_its_page(healthy):
    assert healthy._repr_html_().startswith("<iframe")


def test_one_bad_row_is_found_placed_and_repaired():
    def build():
        return uncompiled(layers.Lambda(lambda x: x * ops.rsqrt(ops.square(x) + 1), name="squash"))

    x = data()[0]
    x[100] *= 3000
    report = mpexp.scan(build, x, repair=True)
    assert blamed(report) == [("squash", "overflow")]
    assert (report.repair.keep_float32, report.confirmation) == (("squash",), "confirmed by a scan")


def test_float32_has_nothing_to_scan():
    with pytest.raises(mpexp.MpexpError, match="Choose another policy"):
        mpexp.scan(uncompiled, data()[0], "float32")
