"""Going back to the weights that a step saw, and models that cannot be run from given weights."""

import keras
import numpy as np
import pytest

import mpexp
from mpexp.backend import active, select_device
from mpexp.data.dataset import Dataset
from mpexp.engine.progress import Silent
from mpexp.settings import Policy, Training
from mpexp.subject.keras_subject import KerasSubject
from tests.small import data, stack, tensorflow_only

USUAL = active().executions[0]


@pytest.mark.parametrize(("step", "steps_trained"), [(2, 4), (3, 3)], ids=["the last skip", "another step"])
def test_the_state_at_a_step_is_that_of_a_training_stopped_there(step, steps_trained):
    x, y = data()
    weights = np.where(np.arange(len(x)) // 32 == 2, 1e9, 1).astype("float32")
    trainer = KerasSubject(stack, Dataset((x, y, weights)), Training(epochs=1), select_device())
    runner, start = trainer.candidate(Policy("mixed_float16")), trainer.untrained().initial_state
    run = runner.train(trainer.schedule, start, USUAL, Silent(), 16.0)
    assert run.skipped.tolist() == [False, False, True, False]

    found, state = runner.state_at(run, step, trainer.schedule, None)
    assert (found, runner.steps_taken) == (step, steps_trained)
    stopped = runner.train(trainer.schedule.first(step), start, USUAL, Silent(), 16.0).final_state
    for name in run.weight_names:
        np.testing.assert_array_equal(state[name], stopped[name])
        assert not np.array_equal(state[name], run.final_state[name])


@tensorflow_only
@pytest.mark.parametrize("built", [0, 1])
def test_layers_that_only_the_step_builds_are_audited(built):
    import tensorflow as tf

    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [keras.layers.Dense(6), keras.layers.Dense(1)]
            for part in self.parts[:built]:
                part.build((None, 6))
            self.compile("sgd")

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = keras.ops.mean(self.parts[1](self.parts[0](x)) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            return {"loss": loss}

    report = mpexp.audit(Late, data()[0], "mixed_bfloat16", epochs=2, execution="graph")
    assert (report.verdict, len(report.evidence.baseline.weight_names)) == ("pass", 4), report
