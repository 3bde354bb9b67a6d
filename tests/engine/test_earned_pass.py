"""Models that once got the wrong verdict, each for want of an observation."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp import checks
from tests.small import blamed, compiled, data, line_of, stack, statuses, tensorflow_only

X = data()[0]


def audit(build, given, policy="mixed_float16", **options):
    return mpexp.audit(build, given, policy, **{"epochs": 3, "execution": "graph", **options})


class KeepsAnAverage(keras.Model):
    def __init__(self):
        super().__init__(name="model")
        self.hidden = layers.Dense(6)
        self.usual = self.add_weight(name="usual", shape=(), initializer="ones", trainable=False, autocast=False)
        self.compile(keras.optimizers.Adam(0.01), "mse")

    def call(self, x):
        return self.hidden(x)

    def train_step(self, batch):
        energy = ops.mean(ops.square(self(batch[0]) * 400))
        self.usual.assign(0.9 * self.usual + 0.1 * ops.cast(energy, "float32"))
        return super().train_step(batch)


@tensorflow_only
def test_a_state_that_ends_infinite_fails_at_its_line_and_nothing_is_predicted_from_other_weights():
    report = audit(KeepsAnAverage, (X, X))
    assert blamed(report) == [("train_step", "overflow")]
    assert report.culprits[0].source == line_of("energy = ops.mean", __file__)
    assert "model/usual not finite" in report.evidence.why_not("predict_step")


def rms_norm(x):
    return 300 * x * ops.rsqrt(ops.mean(ops.square(300 * x), axis=-1, keepdims=True) + 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("removed", [checks.LayerError, checks.Predictions, checks.LossCurve, checks.ExecutionModes])
def test_removing_a_check_changes_no_other_result_of_a_real_audit(removed):
    def findings(chosen):
        report = audit(lambda: stack(layers.Lambda(rms_norm, name="norm")), data(), checks=chosen)
        return {one.check: (one.status, one.message) for one in report.findings}

    fewer, every = findings([one for one in checks.STANDARD if not isinstance(one, removed)]), findings("standard")
    assert (every["layer_error"][0], every["predictions"][0]) == ("fail", "fail")
    assert len(fewer) == len(every) - 1 and fewer.items() <= every.items()


class Gain(layers.Layer):
    """Its gain grows as it trains, and its square overflows float16 in the middle of the run."""

    def build(self, shape):
        self.log = self.add_weight(shape=(), initializer="zeros", name="log")

    def call(self, x):
        return ops.sqrt(ops.square(x * ops.exp(self.log)) + 1)


@pytest.mark.slow
def test_a_moving_average_of_the_weights_changes_no_diagnosis():
    def diagnosis(**options):
        def build():
            model = keras.Sequential([keras.Input((4,)), Gain(name="gain"), layers.Rescaling(1e-3, dtype="float32")])
            model.compile(keras.optimizers.Adam(0.1, **options), "mse")
            return model

        x = np.random.default_rng(0).uniform(1, 2, (256, 4)).astype("float32")
        return audit(build, (x, 0.4 * x), epochs=10).culprits

    plain = diagnosis()
    assert (plain[0].where, plain[0].cause) == ("gain", "overflow")
    assert diagnosis(use_ema=True) == plain


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"use_ema": True}, {"gradient_accumulation_steps": 3}], ids=str)
def test_stalled_updates_are_seen_whatever_else_the_optimizer_does(options):
    def build():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(16, "relu"), layers.Dense(1)])
        model.compile(keras.optimizers.Adam(1e-4, **options), "mse")
        return model

    assert statuses(audit(build, (X, X.sum(axis=1)), "bfloat16", epochs=4))["stalled_updates"] == "warn"


def test_another_method_of_inference_is_listed_as_not_examined():
    class Writer(keras.Sequential):
        def call(self, x):
            return self.scaled(super().call(x))

        def scaled(self, x):
            return x

        def generate(self, x):
            return self(x)

        def save_everything(self):
            pass

    report = mpexp.scan(lambda: Writer([keras.Input((6,)), layers.Dense(3)]), X, execution="graph")
    assert [one.where for one in report.coverage.unexamined] == ["training", "generate"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "status"), [(None, "pass"), ("relu", "pass"), ("softmax", "warn"), ("sigmoid", "warn")]
)
def test_only_a_head_that_gives_probabilities_is_warned_of(activation, status):
    def build():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(3, activation)])
        model.compile(keras.optimizers.Adam(0.02), "mse")
        return model

    assert statuses(audit(build, (X, np.eye(3)[data()[1]]), "mixed_bfloat16", epochs=1))["head_dtype"] == status


@pytest.mark.slow
def test_a_loss_whose_value_is_noisy_and_whose_gradient_is_sound_only_warns():
    class Soft(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            goal = ops.softmax(ops.cast(y, y_pred.dtype) / 10)
            return 100 * keras.losses.KLDivergence()(goal, ops.softmax(y_pred / 10))

    def build():
        model = Soft([keras.Input((10,)), layers.Dense(32, "relu"), layers.Dense(10)])
        model.compile(keras.optimizers.Adam(0.01))
        return model

    x = np.random.default_rng(0).normal(size=(256, 10)).astype("float32")
    report = mpexp.audit(build, (x, x / 2), "mixed_bfloat16")
    assert report.passed, report
    # PyTorch's kernels round this loss less, and leave nothing to warn of.
    assert ("not what is learnt" in str(report)) == (keras.backend.backend() != "torch")


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(("code", "verdict"), [(9999.0, "fail"), (-999.9, "fail"), (4096.0, "pass")])
def test_a_code_for_missing_that_the_cast_changes_fails_in_one_row_of_thousands(policy, code, verdict):
    def unless_missing(x):
        return ops.where(ops.cast(x, "float32") == code, 0.0, x)

    def build():
        clean = layers.Lambda(unless_missing, name="clean")
        return compiled(keras.Sequential([keras.Input((6,)), clean, layers.Dense(8), layers.Dense(3, dtype="float32")]))

    x, y = data(4096)
    x[2500, 4] = code
    weights = np.where(np.arange(4096) == 2500, 0.0, 1.0)  # So no loss shows it.
    report = audit(build, (x, y, weights), policy, epochs=1, batch_size=256)
    assert report.verdict == verdict, report
    assert verdict == "pass" or report.culprits[0].where in ("input", "clean")


def test_a_run_in_which_no_weight_is_applied_in_the_policys_precision_is_no_pass():
    report = audit(lambda: stack(layers.ReLU()), data(), epochs=1, keep_float32=["hidden"])
    assert report.verdict == "error"
    assert "None of the model's work ran in float16" in report.error


@pytest.mark.slow
def test_a_layer_that_is_made_anew_at_each_call_takes_the_policy():
    class Energy(layers.Layer):
        def call(self, x):
            wide = 300 * ops.cast(x, "float32")
            return ops.cast(ops.sqrt(ops.cast(layers.multiply([wide, wide]), "float32") + 1) / 300, x.dtype)

    assert blamed(mpexp.scan(lambda: stack(Energy(name="energy")), data()[0])) == [("energy", "overflow")]
