"""Going back to the weights that a step saw."""

import numpy as np
import pytest

from mpexp.backend import select_device
from mpexp.data.dataset import Dataset
from mpexp.settings import Execution, Policy, Training
from mpexp.training.paired import PairedTrainer
from mpexp.training.progress import Silent
from tests.small import data, stack


@pytest.mark.parametrize(("step", "steps_trained"), [(2, 4), (3, 3)], ids=["the last skip", "another step"])
def test_the_state_at_a_step_is_that_of_a_training_stopped_there(step, steps_trained):
    x, y = data()
    weights = np.where(np.arange(len(x)) // 32 == 2, 1e9, 1).astype("float32")
    trainer = PairedTrainer(stack, Dataset((x, y, weights)), Training(epochs=1), select_device())
    runner, start = trainer.candidate(trainer.construction(Policy("mixed_float16"))), trainer.untrained().initial_state
    run = runner.train(trainer.schedule, start, Execution.XLA, Silent(), 16.0)
    assert run.skipped.tolist() == [False, False, True, False]

    state = runner.state_at(run, step, trainer.schedule, None)
    assert runner.steps_taken == steps_trained
    stopped = runner.train(trainer.schedule.first(step), start, Execution.XLA, Silent(), 16.0).final_state
    for name in run.weight_names:
        np.testing.assert_array_equal(state[name], stopped[name])
        assert not np.array_equal(state[name], run.final_state[name])
