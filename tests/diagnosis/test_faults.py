"""Faults planted in real models: each is found, placed and explained. `scripts/faults` has the larger set."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from tests.small import blamed, compiled, data, stack, statuses, tensorflow_only

pytestmark = pytest.mark.slow


class Unit(layers.Layer):
    def call(self, x):
        return 300 * x * ops.rsqrt(ops.mean(ops.square(300 * x), axis=-1, keepdims=True))


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.unit, self.dense = Unit(name="unit"), layers.Dense(8, name="dense")

    def call(self, x):
        return self.dense(self.unit(x))


@pytest.fixture(scope="module")
def overflowing():
    return mpexp.audit(lambda: stack(Block(name="one"), Block(name="two")), data(), epochs=3, repair=True)


def test_one_faulty_line_in_two_layers_is_one_culprit_with_its_line(overflowing):
    assert blamed(overflowing) == [("one/unit", "overflow")]
    assert overflowing.culprits[0].source == f"{__file__}:{inspect.getsourcelines(Unit.call)[1] + 1}"
    assert "two/unit" in overflowing.culprits[0].message


def test_the_repair_pins_only_what_is_needed(overflowing):
    repair = overflowing.repair
    assert (repair.keep_float32, repair.verified, repair.half_share) == (("one/unit", "two/unit"), True, 3 / 6)
    assert repair.override == "policy.keep_float32=['one/unit','two/unit']"


def test_a_failed_assertion_reads_as_prose(overflowing):
    gist = r"overflow in one/unit \(test_faults.py:\d+\)\n.*roundoffs.*\n  Fix: keep one/unit, two/unit in float32."
    with pytest.raises(AssertionError, match=gist):
        assert overflowing.passed, overflowing
    assert "65504" in str(overflowing)
    assert 'Unit(name="unit", dtype="float32")' in str(overflowing)


def test_a_gradient_that_overflows_behind_a_finite_output():
    def softplus(x):
        return ops.tanh(ops.log(1 + ops.exp(6 * x)))

    report = mpexp.audit(lambda: stack(layers.Lambda(softplus, name="gate")), data())
    assert blamed(report) == [("gate", "overflow")]
    assert "gradient" in report.culprits[0].message
    assert (statuses(report)["finite_forward"], statuses(report)["skipped_steps"]) == ("pass", "fail")


def test_a_collapse_of_the_loss_scale_is_traced_to_the_backward_pass_that_overflows():
    class Flow(layers.Layer):
        def build(self, shape):
            self.scale = self.add_weight(shape=shape[1:], initializer="ones")

        def call(self, x):
            # The product nears 1e-5, and its logarithm's gradient is the reciprocal.
            self.add_loss(ops.mean(ops.sum(ops.square(x * self.scale), -1)) / 2 - ops.log(ops.prod(self.scale)))
            return x

    def build():
        model = keras.Sequential([keras.Input((24,)), Flow(name="flow"), layers.Identity(name="after")])
        model.compile(keras.optimizers.Adam(1e-2))
        return model

    x = np.random.default_rng(0).normal(0, 3, (384, 24))
    # The other backends train on until the product itself rounds to zero.
    cause = "overflow" if keras.backend.backend() == "tensorflow" else "underflow"
    assert blamed(mpexp.audit(build, (x, x))) == [("flow", cause)]


def test_a_gradient_that_training_never_needs_is_no_fault():
    def build():
        first = layers.Lambda(lambda x: x * ops.rsqrt(ops.square(x) + 1e-4))
        return compiled(keras.Sequential([keras.Input((6,)), first, layers.Dense(3, dtype="float32")]))

    report = mpexp.audit(build, data(), epochs=2)
    assert report.passed, report


def test_a_mask_that_becomes_minus_infinity_is_no_fault():
    def build():
        mask = layers.Lambda(lambda x: x + ops.cast(ops.array([0.0] * 7 + [-1e9]), x.dtype))
        return stack(mask, layers.Softmax())

    report = mpexp.audit(build, data(), epochs=2)
    assert report.passed, report


def test_a_block_does_not_answer_for_the_state_of_the_layers_inside_it():
    class Normed(layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.norm = layers.BatchNormalization(name="norm")

        def call(self, x):
            return self.norm(x)

    report = mpexp.audit(lambda: stack(Normed()), data(), "mixed_bfloat16", epochs=1)
    assert [replay.where for replay in report.evidence.replays if replay.state_error is not None] == ["block/norm"]


def test_a_decision_that_rounding_tips_is_no_fault():
    def binarise(x):
        return x + ops.stop_gradient(ops.sign(x - 0.3) - x)

    def build():
        return compiled(
            keras.Sequential([keras.Input((6,)), layers.Lambda(binarise), layers.Dense(3, dtype="float32")])
        )

    x, y = data()
    x[0, 0] = 0.30003  # In float16 this and the threshold are the same number.
    report = mpexp.audit(build, (x, y), epochs=2)
    assert report.passed, report
    assert report.evidence.measurements[1].output_error > 32


def test_a_crash_inside_build_is_a_finding_with_a_place():
    class Picky(layers.Layer):
        def build(self, shape):
            self.limit = np.finfo(self.compute_dtype if self.compute_dtype == "float32" else "int8").max

        def call(self, x):
            return x

    report = mpexp.audit(lambda: stack(Picky(name="picky")), data(), epochs=1, repair=True)
    assert (report.verdict, statuses(report)["crash"]) == ("fail", "fail")
    assert report.culprits[0].where == "picky"
    assert report.culprits[0].source.startswith(__file__)
    assert report.repair.keep_float32 == ("picky",)


@tensorflow_only
def test_a_half_precision_added_loss_is_blamed_on_the_layer_that_added_it():
    def build():
        return stack(layers.Dense(8, activity_regularizer="l2", name="sparse"))

    report = mpexp.audit(build, data(), epochs=1, repair=True)
    assert blamed(report) == [("sparse", "dtype mismatch")]
    assert report.repair.keep_float32 == ("sparse",)


def test_gradients_that_underflow_without_a_loss_scale():
    def build():
        model = stack(layers.ReLU())
        model.compile(keras.optimizers.Adam(1e-2, epsilon=1e-16), model.loss, loss_weights=1e-7)
        return model

    report = mpexp.audit(build, data(), loss_scale="none", epochs=3, repair=True)
    assert blamed(report) == [("optimizer", "loss scaling")]
    assert statuses(report)["gradient_underflow"] == "fail"
    assert (report.repair.override, report.repair.verified) == ("policy.loss_scale=dynamic", True)


@pytest.mark.parametrize(("size", "enough"), [(1e-4, True), (1e-7, False)])
def test_a_change_of_loss_scale_is_judged_at_its_own_scale(size, enough):
    def build():
        hidden = layers.Dense(8, "tanh"), layers.Dense(1)
        model = keras.Sequential([keras.Input((6,)), *hidden, layers.Rescaling(size, dtype="float32")])
        model.compile(keras.optimizers.Adam(1e-2, epsilon=1e-20), "mse")
        return model

    x = data()[0]
    repair = mpexp.audit(build, (x, size * x[:, :1]), loss_scale="none", epochs=2, repair=True).repair
    assert repair.verified == enough
    assert "LossScaleOptimizer" in repair.advice[0]
    assert "policy.loss_scale=dynamic" in (repair.override if enough else repair.advice[-1])


def _two_layers(kind):
    model = kind([keras.Input((6,)), layers.Dense(8), layers.Dense(3, "softmax", dtype="float32")])
    model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    return model


@tensorflow_only
@pytest.mark.parametrize("scales", [False, True])
def test_a_train_step_that_forgets_the_loss_scale_is_named_with_its_line(scales):
    import tensorflow as tf

    class Stepper(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*batch, self(batch[0]))
                target = self.optimizer.scale_loss(loss) if scales else loss
            self.optimizer.apply(tape.gradient(target, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    def build():
        return _two_layers(Stepper)

    report = mpexp.audit(build, data(), epochs=2, repair=True)
    assert blamed(report) == [("optimizer", "loss scaling")] * (not scales)
    if not scales:
        assert f"({__file__}:{Stepper.train_step.__code__.co_firstlineno + 4})" in report.repair.advice[0]


@tensorflow_only
def test_one_of_two_optimizers_forgets_the_loss_scale():
    import tensorflow as tf

    class Stepper(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape(persistent=True) as tape:
                loss = self.compute_loss(*batch, self(batch[0]))
                targets = self.optimizer.scale_loss(loss), loss
            for optimizer, target, layer in zip((self.optimizer, self.second), targets, self.layers, strict=True):
                optimizer.apply(tape.gradient(target, layer.trainable_weights), layer.trainable_weights)
            return {"loss": loss}

    def build():
        model = _two_layers(Stepper)
        model.second = keras.optimizers.SGD()
        if model.compute_dtype == "float16":
            model.second = keras.optimizers.LossScaleOptimizer(model.second)
        return model

    assert blamed(mpexp.audit(build, data(), epochs=2)) == [("optimizer", "loss scaling")]


@tensorflow_only
def test_a_crash_in_the_models_own_code_is_repaired_by_the_layer_before_it():
    class Net(keras.Model):
        def __init__(self):
            super().__init__(name="net")
            self.first, self.second = layers.Dense(8, name="first"), layers.Dense(3, name="second")

        def call(self, x):
            return self.second(self.first(x) + ops.ones((8,), "float32"))

    report = mpexp.audit(lambda: compiled(Net()), data(), epochs=1, repair=True)
    assert blamed(report) == [("net", "dtype mismatch")]
    assert (report.repair.keep_float32, report.repair.verified) == (("first",), True)


def test_a_fixed_loss_scale_that_overflows():
    assert blamed(mpexp.audit(stack, data(), loss_scale=2**30, epochs=1)) == [("optimizer", "loss scaling")]


def test_an_optimizer_that_breaks_in_pure_float16():
    def build():
        return stack(layers.Rescaling(1e-3), optimizer=keras.optimizers.Adam(1e-2, epsilon=1e-8))

    assert blamed(mpexp.audit(build, data(), "float16", epochs=1)) == [("optimizer", "underflow")]


def test_pinning_everything_is_not_a_repair():
    def build():
        return compiled(keras.Sequential([keras.Input((6,)), Unit(name="unit"), layers.Dense(3, dtype="float32")]))

    repair = mpexp.audit(build, data(), epochs=1, repair=True).repair
    assert (repair.keep_float32, repair.verified) == ((), False)
    assert __file__ in repair.advice[-1]


@tensorflow_only
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cpu_kernel_that_adds_up_in_half_precision_is_not_the_layers_fault(dtype):
    def build():
        tile = layers.Lambda(lambda x: ops.tile(ops.sigmoid(x)[:, None], (1, 4096, 1)))
        return stack(tile, layers.AveragePooling1D(4096, name="pool"), layers.Flatten())

    # A CPU with instructions for the format adds up in float32, and then there is no error to excuse.
    with keras.device("cpu"):
        mean = ops.average_pool(ops.full((32, 4096, 8), 0.7, dtype), 4096)
    in_half = abs(float(ops.max(mean)) - 0.7) > 0.05
    report = mpexp.audit(build, data(64), f"mixed_{dtype}", epochs=2, device="cpu")
    assert report.passed, report
    assert statuses(report)["device_kernels"] == "pass"  # XLA ran it, so there is nothing to advise.
    assert bool(report.evidence.observed("kernel")) == in_half


@tensorflow_only
def test_the_mode_that_crashes_is_named():
    import tensorflow as tf

    class Fussy(layers.Layer):
        def call(self, x):
            return x if tf.executing_eagerly() else x + tf.zeros((), "float32")

        def compute_output_shape(self, shape):
            return shape

    report = mpexp.audit(lambda: stack(Fussy()), data(), execution="eager", epochs=1)
    (finding,) = [finding for finding in report.findings if finding.status == "fail"]
    assert finding.check == "execution_modes"
    assert "In xla mode the model crashes" in finding.message


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="its segment_sum adds up in float32")
def test_a_kernel_that_adds_up_in_half_precision_is_not_said_to_round_once():
    def halves(x):
        return ops.transpose(ops.segment_sum(ops.transpose(ops.sigmoid(x)), ops.arange(2048) % 2, 2))

    def build():
        return keras.Sequential([keras.Input((6,)), layers.Dense(2048), layers.Lambda(halves, output_shape=(2,))])

    (culprit,) = mpexp.scan(build, data()[0], "mixed_bfloat16").culprits
    assert "but works in bfloat16 on the way, and is off by up to 2" in culprit.message
