"""Faults that only `predict` or a metric shows, each beside a healthy look-alike."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from tests.small import blamed, compiled, data, line_of, stack, statuses, tensorflow_only

pytestmark = pytest.mark.slow

X = data()[0]
REGRESSION = X, X[:, :1] - X[:, 1:2]


def regressor(kind=keras.Sequential, *tail, loss="mse", **options):
    model = kind([keras.Input((6,)), layers.Dense(8, name="hidden"), layers.Dense(1, name="head"), *tail])
    model.compile(keras.optimizers.Adam(3e-2), loss, **options)
    return model


def predicting(finish):
    class Net(keras.Sequential):
        def predict_step(self, x):
            return finish(self(x))

    return lambda: regressor(Net)


def audit(build, given=REGRESSION, policy="mixed_bfloat16", **options):
    return mpexp.audit(build, given, policy, **{"epochs": 4, "execution": "graph", **options})


@tensorflow_only
def test_an_output_is_judged_against_its_spread_and_not_its_size():
    report = audit(predicting(lambda y: y + 1000))
    assert blamed(report) == [("predict_step", "lost resolution")]
    assert statuses(report)["layer_error"] == "pass"


@tensorflow_only
def test_a_predict_step_that_crashes_is_named_with_its_line():
    def noisy(y):
        return y + ops.ones((1,), "float32")

    report = audit(predicting(noisy), repair=True)
    assert blamed(report) == [("predict_step", "dtype mismatch")]
    assert report.culprits[0].source == line_of("return y + ops.ones", __file__)
    assert report.repair.keep_float32 == ("head",)


@tensorflow_only
@pytest.mark.parametrize(("first_id", "verdict"), [(10, "pass"), (1001, "fail")])
def test_an_id_that_is_off_by_one_is_wrong(first_id, verdict):
    report = audit(predicting(lambda y: ops.cast(ops.where(y > 0, first_id, 0), y.dtype)))
    assert report.verdict == verdict, report


@tensorflow_only
@pytest.mark.parametrize(("spread", "verdict"), [(1.0, "pass"), (0.0, "fail")])
def test_samples_that_cannot_be_paired_are_compared_in_distribution(spread, verdict):
    def sample(y):
        noise = keras.random.gamma(ops.shape(y), 2.0, seed=seeds[y.dtype.name]) - 2
        return y + ops.cast(noise * (3 if y.dtype.name == "float32" else 3 * spread), y.dtype)

    seeds = {name: keras.random.SeedGenerator(index) for index, name in enumerate(("float32", "bfloat16"))}
    report = audit(predicting(sample))
    assert report.verdict == verdict, report
    assert "predict_step/samples" in [one.where for one in report.coverage.unexamined]


def test_an_offset_that_the_loss_takes_away_again_is_placed_and_repaired():
    def build():
        def loss(y, predicted):
            return ops.square(ops.cast(predicted, "float32") - 1000 - y) + 10

        return regressor(keras.Sequential, layers.Rescaling(1.0, 1000.0, name="shift"), loss=loss)

    report = audit(build, repair=True)
    assert blamed(report) == [("shift", "cancellation")]
    assert (report.repair.keep_float32, report.repair.verified) == (("shift",), True)


class Rms(layers.Layer):
    def call(self, x):
        return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 1e-3)


def test_one_wrong_row_is_found_although_the_mean_loss_hides_it():
    def build():
        return compiled(keras.Sequential([keras.Input((6,)), Rms(name="rms"), layers.Dense(3, dtype="float32")]))

    x, y = data(4096)
    x[2500] *= 1000
    # Its weight keeps the row out of the loss, so no batch stands out there.
    weights = np.where(np.arange(4096) == 2500, 1e-6, 1.0)
    report = audit(build, (x, y, weights), "mixed_float16", epochs=1, batch_size=1024)
    assert blamed(report) == [("rms", "overflow")]
    assert "in row 452 of batch 2" in report.culprits[0].message


def test_an_outlier_that_is_clipped_at_once_is_no_fault():
    def build():
        clip = layers.Lambda(lambda x: ops.clip(x, -4, 4))
        return compiled(keras.Sequential([keras.Input((6,)), clip, layers.Dense(3, dtype="float32")]))

    x, y = data()
    x[3, 5] = 4e9
    report = audit(build, (x, y), "mixed_float16")
    assert report.passed, report
    assert report.coverage.rows == 128


def test_a_column_that_rounds_to_one_value_is_the_inputs_fault():
    x = data()[0].astype("float64")
    x[:, 0] = 48.8 + np.random.default_rng(0).uniform(0, 0.01, len(x))

    def build():
        scaler = layers.Normalization(mean=x.mean(0), variance=x.var(0))
        return compiled(keras.Sequential([keras.Input((6,)), scaler, layers.Dense(3, dtype="float32")]), "adam")

    assert blamed(audit(build, (x, data()[1]), "mixed_float16", epochs=2)) == [("input", "lost resolution")]


def test_a_metric_that_overflows_is_named_with_its_line():
    def kilo_error(y, predicted):
        return ops.square(1000 * (ops.cast(y, predicted.dtype) - predicted))

    class Raw(keras.metrics.Mean):
        def update_state(self, y, predicted, sample_weight=None):
            super().update_state(kilo_error(y + 1, predicted))

    report = audit(lambda: regressor(metrics=[Raw(name="kilo")]), policy="mixed_float16")
    assert blamed(report) == [("metric/kilo", "overflow")]
    assert report.culprits[0].source == line_of("return ops.square(1000", __file__)


def test_a_thresholded_metric_that_one_row_tips_is_no_fault():
    def build():
        model = keras.Sequential([keras.Input((6,)), layers.Lambda(lambda x: x[:, :1]), layers.Dense(1)])
        model.set_weights([np.ones((1, 1)), np.zeros(1)])
        hits = keras.metrics.MeanMetricWrapper(lambda y, predicted: ops.cast(predicted > 3, "float32"), name="hits")
        model.compile(keras.optimizers.SGD(1e-9), "mse", metrics=[hits])
        return model

    x = np.clip(X, -2, 2)
    x[:2, 0] = 3.001, 4.0  # The first rounds to 3.
    report = audit(build, (x, x[:, :1] + X[:, 1:2]))
    (hits,) = report.evidence.observed("metric")
    assert hits.candidate == hits.reference / 2
    assert report.passed, report


def test_the_verdict_says_what_was_examined():
    class Holder(layers.Layer):
        def __init__(self):
            super().__init__(name="holder")
            self.spare = layers.ReLU(name="spare")

        def call(self, x):
            return x

    report = mpexp.audit(lambda: stack(Holder()), data(), epochs=1, execution="graph")
    unexamined = report.to_dict()["coverage"]["unexamined"]
    assert [one["where"] for one in unexamined] == ["holder/spare"]
    # 6 x 8 multiply-adds in `hidden`, and 8 x 3 in the float32 head.
    assert report.coverage.work_share == pytest.approx(48 / 72)
    assert "not examined: holder/spare" in str(report).splitlines()[0]


def test_heavy_layers_that_the_policy_does_not_reach_are_named_with_the_reason():
    def build():
        return stack(layers.Dense(64, dtype="float32", name="stored"), layers.Dense(64, name="kept"))

    report = audit(build, data(), epochs=1, keep_float32=["kept"])
    (finding,) = [finding for finding in report.findings if finding.check == "policy_reach"]
    assert (report.verdict, statuses(report)["policy_reach"], finding.where) == ("pass", "warn", "kept")
    assert "keep_float32 pins them: kept (84%)" in finding.message
    assert "of their own: stored (11%)" in finding.message
