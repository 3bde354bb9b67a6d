"""Data reaches the step as `fit` would bring it, also through a model's own `fit`."""

import keras
import numpy as np
import pytest
from keras import layers

import mpexp
from mpexp.errors import ModelError
from tests.small import compiled, data, stack, tensorflow_only

X, Y = data(64)


def audit(build, given, **options):
    return mpexp.audit(build, given, epochs=1, checks="finite_loss", **options)


def losses(report):
    assert report.passed, report
    return report.evidence.baseline.losses


def of_kind(kind):
    return lambda: compiled(kind([keras.Input((6,)), layers.Dense(3)]))


def test_class_weight_gives_the_loss_that_fit_does():
    weights = {0: 1.0, 1: 5.0, 2: 0.5}
    keras.utils.set_random_seed(0)
    plain = stack().fit(X, Y, class_weight=weights, shuffle=False, verbose=0).history["loss"][0]
    assert losses(audit(stack, (X, Y), class_weight=weights)).mean() == pytest.approx(plain, rel=1e-4)


@tensorflow_only
@pytest.mark.parametrize("as_dataset", [False, True])
def test_data_without_labels_reaches_the_step_bare(as_dataset):
    import tensorflow as tf

    class Shrinker(keras.Sequential):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.cast(self(x * 2), "float32") ** 2)
                scaled = self.optimizer.scale_loss(loss)
            self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    def build():
        model = Shrinker([keras.Input((6,)), layers.Dense(3)])
        model.compile(keras.optimizers.SGD(1e-2))
        return model

    given = tf.data.Dataset.from_tensor_slices(X).batch(32).repeat() if as_dataset else X
    assert len(losses(mpexp.audit(build, given, "mixed_bfloat16", epochs=2, steps_per_epoch=2))) == 4


def test_what_a_models_own_fit_does_to_the_data_is_done_once():
    class Doubler(keras.Sequential):
        def fit(self, x, y=None, **options):
            return super().fit(2 * x, y, **options)

    own, plain = audit(of_kind(Doubler), (X, Y)), audit(of_kind(keras.Sequential), (2 * X, Y))
    np.testing.assert_allclose(losses(own), losses(plain), rtol=1e-6)


def test_the_model_is_blamed_only_if_its_plain_fit_fails_too():
    class Possessive(keras.Sequential):
        def make_train_function(self, force=False):
            if force:
                raise RuntimeError("Compiled once only.")
            return super().make_train_function()

    with pytest.raises(mpexp.MpexpError, match=r"the fault is mpexp's.*Compiled once only"):
        audit(of_kind(Possessive), (X, Y))
    with pytest.raises(ModelError, match="does not run even in float32"):
        audit(stack, (X[:, :5], Y))
