"""Verdicts, culprits and repairs under int8, int4 and the emulated recipes. Plain Keras confirms each harm."""

import warnings
from functools import cache

import keras
import numpy as np
import pytest
from keras import layers

import mpexp
from mpexp.errors import MpexpError
from mpexp.keras_support.quantization import quantized_layers
from tests.small import blamed, compiled, statuses

pytestmark = pytest.mark.slow

TWO_BITS_OF_RANGE = {"name": "crude", "elements": "e2m1", "block": "axis", "square": True, "scale": "floor"}


@cache
def data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(512, 16)).astype("float32")
    return x, (x @ rng.normal(size=(16, 4))).argmax(axis=1).astype("int32")


def unseen_rows():
    """Unlike those that it was trained on, some lie near the model's boundaries."""
    return np.random.default_rng(1).normal(size=(1024, 16)).astype("float32")


def untrained():
    hidden = [layers.Dense(64, "relu", name=name) for name in ("first", "second", "third")]
    return compiled(keras.Sequential([keras.Input((16,)), *hidden, layers.Dense(4, name="head")], name="model"))


@cache
def trained_weights():
    keras.utils.set_random_seed(0)
    model = untrained()
    model.fit(*data(), epochs=10, verbose=0)
    return model.get_weights()


def healthy():
    model = untrained()
    model.set_weights(trained_weights())
    return model


def with_outlier():
    """It is the same function in float32, but one input channel of `third` is 3,000 times as large."""
    weights = [one.copy() for one in trained_weights()]
    channel = weights[3].argmax()
    weights[2][:, channel] *= 3000
    weights[3][channel] *= 3000
    weights[4][channel] /= 3000
    model = untrained()
    model.set_weights(weights)
    return model


def quantized(build, mode, **options):
    model = build()
    with warnings.catch_warnings(action="ignore"):
        model.quantize(mode, **options)
    return model


def accuracy(model):
    x, y = data()
    return np.mean(model.predict(x, verbose=0).argmax(axis=1) == y)


def setup_module():
    trained_weights()  # A builder runs under the policy, and must not be the first to ask.


@pytest.mark.parametrize("policy", ["int8", "float8_rowwise", "mxfp8"])
def test_a_healthy_model_passes_a_scan_in_silence(policy):
    report = mpexp.scan(healthy, data(), policy)
    assert report.passed and "warn" not in statuses(report).values(), report
    assert (report.coverage.work_share, report.emulated) == (1, policy != "int8")


def test_the_scanned_figures_are_those_of_kerass_own_quantize():
    report, model = mpexp.scan(healthy, data(), "int4"), quantized(healthy, "int4")
    (loss,) = report.evidence.observed("scanned loss")
    x, y = data()
    expected = keras.losses.sparse_categorical_crossentropy(y, model.predict(x, verbose=0), from_logits=True)
    expected = float(keras.ops.mean(expected))
    assert abs(loss.candidate - expected) < abs(loss.reference - expected) / 10


def test_an_outlier_is_blamed_and_the_printed_call_of_quantize_cures_it():
    wide = accuracy(with_outlier())
    assert accuracy(quantized(with_outlier, "int8")) < wide - 0.15
    report = mpexp.scan(with_outlier, data(), "int8", repair=True)
    assert (blamed(report), report.repair.keep_float32) == ([("third", "outlier")], ("third",)), report
    assert [(point.left_out, point.holds) for point in report.repair.curve] == [(0, False), (1, True)]
    assert report.repair.curve[1].share == pytest.approx(1 - 64 * 64 / 9668 - 196 / 9668, abs=0.01)
    model = with_outlier()
    exec("\n".join(report.repair.advice), {"model": model})
    assert list(quantized_layers(model)) == ["first", "second", "head"] and accuracy(model) > wide - 0.02


def test_a_builder_that_quantizes_itself_is_compared_with_its_unquantized_self():
    assert blamed(mpexp.scan(lambda: quantized(with_outlier, "int8"), data(), "int8")) == [("third", "outlier")]
    report = mpexp.scan(lambda: quantized(with_outlier, "int8", filters="first|head"), data(), "int8")
    assert report.passed and report.coverage.weight_share < 0.2, report


def test_a_convolution_is_out_of_reach_and_the_report_says_so():
    def build():
        convolution = layers.Conv1D(32, 3, name="convolution")
        return keras.Sequential([keras.Input((16, 8)), convolution, layers.GlobalMaxPooling1D(), layers.Dense(4)])

    report = mpexp.scan(build, np.random.default_rng(0).normal(size=(64, 16, 8)), "int8")
    assert statuses(report)["policy_reach"] == "warn" and "convolution (99%)" in str(report), report
    assert report.coverage.weight_share < 0.2


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_attention_and_embeddings_are_reached(mode):
    def build():
        ids = keras.Input((8,), dtype="int32")
        hidden = layers.Embedding(20, 16, embeddings_initializer="normal", name="table")(ids)
        return keras.Model(ids, hidden + layers.MultiHeadAttention(2, 8, name="attention")(hidden, hidden))

    report = mpexp.scan(build, np.random.default_rng(0).integers(0, 20, (64, 8)), mode)
    assert not report.culprits and {"table", "attention/query"} <= set(report.evidence.quantized_layers), report


def test_an_integer_mode_is_not_trained():
    with pytest.raises(MpexpError, match=r"int8 is for serving.*mpexp\.scan"):
        mpexp.audit(untrained, data(), "int8")


def test_harm_that_is_spread_blames_no_layer_and_gets_the_cheapest_point_of_a_curve():
    report = mpexp.scan(healthy, unseen_rows(), "mxfp4", repair=True)
    assert (report.verdict, report.culprits, report.repair.verified) == ("fail", (), True), report
    pins, curve = report.repair.keep_bfloat16, report.repair.curve
    assert all(point.holds == (point.harm <= 1) for point in curve), curve
    assert min(point.left_out for point in curve if point.holds) == len(pins)
    assert (curve[0].share, len(pins) - 1 in [point.left_out for point in curve]) == (1, True)
    assert mpexp.scan(healthy, unseen_rows(), "mxfp4", keep_bfloat16=pins).passed


def test_a_search_without_time_says_so_and_offers_nothing():
    report = mpexp.scan(healthy, unseen_rows(), TWO_BITS_OF_RANGE, repair=True, search_seconds=1e-3)
    assert (report.verdict, report.repair.verified, "cut short by search_seconds" in str(report)) == (
        "fail",
        False,
        True,
    )


def test_an_emulated_audit_says_so_and_nothing_of_speed():
    report = mpexp.audit(untrained, data(), "mxfp8", epochs=3)
    assert report.passed and "mxfp8 (emulated)" in str(report), report
    assert report.to_dict()["emulated"] and "seconds" not in str(report.to_dict()["metrics"])
    assert "step time" not in str(report).lower() and "worth it" not in str(report)


@pytest.mark.exhaustive
def test_a_fault_of_bfloat16_beside_the_recipe_is_still_found_and_pinned():
    def build():
        shifted = layers.Lambda(lambda x: (x + 2000.0) - 2000.0, name="shifted")
        return compiled(keras.Sequential([keras.Input((16,)), layers.Dense(32), shifted, layers.Dense(4)]))

    report = mpexp.audit(build, data(), "mxfp8", epochs=3, repair=True)
    assert (report.culprits[0].where, report.repair.keep_float32) == ("shifted", ("shifted",)), report


@pytest.mark.exhaustive
def test_a_training_that_the_recipe_harms_gets_a_confirmed_trade():
    report = mpexp.audit(untrained, data(), TWO_BITS_OF_RANGE, repair=True)
    assert statuses(report)["loss_curve"] == "fail" and report.repair.verified and len(report.repair.curve) > 1, report
    assert report.repair.metrics["final_loss"] < report.metrics["candidate"]["final_loss"]
