"""Baselines shared through a file, and compiled models shared between seeds."""

import gc
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
from keras import layers, ops

from mpexp.auditing.procedure import run_audit
from mpexp.backend import select_device
from mpexp.checks import SMOKE
from mpexp.data.dataset import Dataset
from mpexp.engine.progress import Silent
from mpexp.settings import Execution, Policy, Training
from mpexp.subject.keras_subject import KerasSubject
from mpexp.subject.reuse import CompiledModels, load_run, save_run
from tests.small import data, stack, tensorflow_only


def trainer(seed, models, rate=0.3):
    build, reuse = lambda: stack(layers.Dropout(rate)), models and partial(models.runners, "configuration")
    return KerasSubject(build, Dataset(data()), Training(seed, epochs=2), select_device(), reuse)


def evidence(trainer, policy="mixed_float16", **options):
    return run_audit(trainer, Policy(policy), SMOKE, False, Silent(), **options).evidence


@pytest.mark.slow
@tensorflow_only
def test_a_reused_model_and_a_stored_baseline_change_no_loss(tmp_path):
    models = CompiledModels()
    warm, later = trainer(0, models), trainer(1, models)
    evidence(warm)
    save_run(evidence(trainer(1, models), "float32").baseline, tmp_path / "run.npz")
    reused = evidence(later, obtain_baseline=lambda train: load_run(tmp_path / "run.npz"))
    fresh = evidence(trainer(1, None))
    assert later.reference is warm.reference
    assert reused.baseline.execution is Execution.XLA
    np.testing.assert_array_equal(reused.baseline.losses, fresh.baseline.losses)
    np.testing.assert_array_equal(reused.candidate.losses, fresh.candidate.losses)
    assert reused.measurements == fresh.measurements


@pytest.mark.slow
def test_a_model_that_differs_is_not_reused_under_the_same_key():
    models = CompiledModels()
    first, second = (evidence(trainer(0, models, rate), "float32").baseline.losses for rate in (0.3, 0.6))
    assert first[0] != second[0]


class Projection(layers.Layer):
    """Holds what the seed drew, outside its weights and its config."""

    def build(self, shape):
        self.matrix = np.random.normal(size=(shape[-1], shape[-1])).astype("float32")

    def call(self, x, training=False):
        return x if training else ops.matmul(x, self.matrix)


class Doubling(layers.Layer):
    def call(self, x):
        return 2 * x


@pytest.mark.parametrize(("layer", "reused"), [(Doubling, True), (Projection, False)])
def test_a_users_model_is_reused_unless_the_seed_enters_a_constant(layer, reused):
    reuse = partial(CompiledModels().runners, "configuration")
    first, second = (
        KerasSubject(lambda: stack(layer()), Dataset(data()), Training(seed), select_device(), reuse).reference
        for seed in (0, 1)
    )
    assert (first is second) == reused


def test_compiled_models_last_as_long_as_their_owner():
    models = CompiledModels()
    runner = weakref.ref(trainer(0, models).reference)
    gc.collect()
    assert runner() is not None
    del models
    gc.collect()
    assert runner() is None


def test_a_workers_jobs_share_models_within_one_command_only():
    def in_worker(models):
        return pickle.loads(pickle.dumps(models)).runners("configuration", "model")

    one, other = CompiledModels(), CompiledModels()
    assert in_worker(one) is in_worker(one) is not in_worker(other)
