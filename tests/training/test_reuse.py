"""Baselines shared through a file, and compiled models shared between seeds."""

import numpy as np
import pytest
from keras import layers

from mpexp.auditing import Auditor
from mpexp.backend import select_device
from mpexp.checks import SMOKE
from mpexp.data.dataset import Dataset
from mpexp.settings import Policy, Training
from mpexp.training.runfile import load_run, save_run
from tests.small import data, stack


def auditor(seed, key, rate=0.3):
    dataset, training = Dataset(data()), Training(seed, epochs=2)
    return Auditor(lambda: stack(layers.Dropout(rate)), dataset, training, device=select_device(), reuse_key=key)


@pytest.mark.slow
def test_a_reused_model_and_a_stored_baseline_change_no_loss(tmp_path):
    warm = auditor(0, "key")
    warm.audit(Policy(), warm.train_baseline(), SMOKE)
    save_run(auditor(1, "key").train_baseline(), tmp_path / "run.npz")
    reused = auditor(1, "key").audit(Policy(), load_run(tmp_path / "run.npz"), SMOKE).evidence
    alone = auditor(1, None)
    fresh = alone.audit(Policy(), alone.train_baseline(), SMOKE).evidence
    np.testing.assert_array_equal(reused.baseline.losses, fresh.baseline.losses)
    np.testing.assert_array_equal(reused.candidate.losses, fresh.candidate.losses)
    assert reused.measurements == fresh.measurements


def test_a_model_that_differs_is_not_reused_under_the_same_key():
    first, second = (auditor(0, "key", rate).train_baseline().losses for rate in (0.3, 0.6))
    assert first[0] != second[0]
