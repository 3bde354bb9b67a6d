import itertools
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from mpexp.backend import select_device
from mpexp.data.dataset import Dataset
from mpexp.engine.progress import Silent
from mpexp.errors import CannotResumeError, DataError, MpexpError
from mpexp.monitor import PrecisionMonitor
from mpexp.settings import Policy, Training
from mpexp.training import checkpointing, fitting
from mpexp.training.checkpointing import CheckpointOptions
from mpexp.training.checkpoints import Checkpoint
from mpexp.training.resuming import Resumption

X = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
HELD_OUT = X[:32] + 0.5, -Y[:32]
"""Its loss rises as the model learns, so that callbacks act."""
EPOCHS = 5


def build(**options):
    layers = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, dtype="float32")])
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"], **options)
    return model


class Noisy(keras.utils.PyDataset):
    """Shuffles and augments from state of its own, as many do."""

    def __init__(self):
        super().__init__()
        self.rng, self.order = np.random.default_rng(1), np.arange(96)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.order[index * 16 : (index + 1) * 16]
        return X[rows] + self.rng.normal(0, 0.1, (16, 4)).astype("float32"), Y[rows]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


def endless():
    rng = np.random.default_rng(2)
    while True:
        rows = rng.integers(96, size=16)
        yield X[rows], Y[rows]


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(96).batch(16)


def loader():
    import torch

    return torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 16, shuffle=True
    )


def jitter(x, rng):
    return x + rng.normal(0, 0.1, x.shape).astype("float32")


SOURCES = {
    "arrays": lambda: Dataset((X, Y), HELD_OUT),
    "augmented arrays": lambda: Dataset((X, Y), HELD_OUT, augment=jitter, steps_per_epoch=4),
    "PyDataset": lambda: Dataset(Noisy(), HELD_OUT),
    "generator": lambda: Dataset(endless(), HELD_OUT, augment=jitter, steps_per_epoch=6),
    **({"DataLoader": lambda: Dataset(loader(), HELD_OUT)} if keras.backend.backend() == "torch" else {}),
    "tf.data": lambda: Dataset(shuffled(), tf.data.Dataset.from_tensor_slices(HELD_OUT).batch(16)),
    "tf.data of unknown length": lambda: Dataset(shuffled().filter(lambda x, y: True), HELD_OUT),
}


class Counter(Silent):
    def __init__(self):
        self.steps = []

    def step(self, index, metrics):
        self.steps.append(index)

    def state(self):
        return {}


def train(folder, data, *, make=build, policy="mixed_float16", callbacks=list, stop_at=None, resume=False, **options):
    """Returns the weights, the result and the steps that were really taken. None if it was stopped."""
    counter, path = Counter(), folder / "checkpoint.npz"

    def stop():
        if counter.steps and counter.steps[-1] == stop_at:
            raise KeyboardInterrupt

    with fitting.isolated(select_device("cpu")):
        keras.utils.set_random_seed(0)
        fit = fitting.Fitting(data(), Training(epochs=EPOCHS, batch_size=16), shuffle=options.pop("shuffle", True))
        model = fit.build(make, Policy(policy))
        state = fit.state(model, PrecisionMonitor(headroom=True), callbacks(), counter)
        resumption = Resumption(Checkpoint.load(path), **options) if resume else None
        try:
            result = fit.fit(model, state, CheckpointOptions(folder, dict, 60, stop), resumption)
        except KeyboardInterrupt:
            return None
        return model.get_weights(), result, counter.steps


def assert_resumes_alike(folder, data, stop_at, **options):
    whole = train(folder, data, **options)
    assert train(folder, data, stop_at=stop_at, **options) is None
    weights, result, steps = train(folder, data, resume=True, **options)
    for one, other in zip(weights, whole[0], strict=True):
        np.testing.assert_array_equal(one, other)
    np.testing.assert_equal(result.epochs, whole[1].epochs)
    assert steps == [step for step in whole[2] if step > stop_at]
    return result


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_a_run_stopped_inside_an_epoch_ends_with_the_same_weights_and_logs(tmp_path, source):
    assert_resumes_alike(tmp_path, SOURCES[source], 13)


@pytest.mark.slow
def test_callbacks_go_on_where_they_were(tmp_path):
    def callbacks():
        return [
            keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=50),
            keras.callbacks.EarlyStopping(patience=3, min_delta=50, restore_best_weights=True),
        ]

    result = assert_resumes_alike(tmp_path, SOURCES["arrays"], 13, callbacks=callbacks)
    assert [logs["learning_rate"] for logs in result.epochs] == pytest.approx([0.05, 0.05, 0.05, 0.025])
    assert result.metrics["val_loss"] == pytest.approx(result.epochs[0]["val_loss"])


@pytest.mark.slow
def test_half_precision_weights_and_grouped_steps_resume_too(tmp_path):
    assert_resumes_alike(tmp_path, SOURCES["arrays"], 15, policy="bfloat16", make=lambda: build(steps_per_execution=2))


@pytest.mark.slow
def test_a_stateful_recurrent_layer_resumes_too(tmp_path):
    def stateful():
        layers = [keras.layers.Reshape((4, 1)), keras.layers.SimpleRNN(4, stateful=True), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,), batch_size=16), *layers])
        model.compile("adam", "mse")
        return model

    assert_resumes_alike(tmp_path, SOURCES["arrays"], 13, policy="float32", make=stateful, shuffle=False)


def test_a_finished_run_resumes_to_itself_without_a_step(tmp_path):
    whole, again = train(tmp_path, SOURCES["arrays"]), train(tmp_path, SOURCES["arrays"], resume=True)
    np.testing.assert_equal(again[0], whole[0])
    assert again[2] == []


@pytest.mark.slow
def test_an_inexact_resume_reads_only_the_epochs_that_are_left(tmp_path):
    read = itertools.count()

    def data():
        return Dataset((batch for batch, _ in zip(endless(), read, strict=False)), steps_per_epoch=40)

    train(tmp_path, data, stop_at=4 * 40 + 5)
    before = next(read)
    _, result, steps = train(tmp_path, data, resume=True, exact=False)
    assert (steps[0], len(result.epochs)) == (4 * 40 + 6, EPOCHS)
    assert next(read) - before < 3 * 40


def test_arrays_resume_without_reading_the_earlier_batches(tmp_path):
    read = []

    def data():
        return Dataset((X, Y), HELD_OUT, augment=lambda x, rng: read.append(x) or x, steps_per_epoch=100)

    train(tmp_path, data, stop_at=4 * 100 + 94)
    read.clear()
    _, _, steps = train(tmp_path, data, resume=True)
    assert steps == list(range(495, 500))
    assert len(read) < 20


@pytest.mark.parametrize(
    ("seconds", "epochs"), [([5, 0, 0, 0, 0], [0, 1, 2, 3, 4]), ([5] * EPOCHS, [0, 1, 4])], ids=["stalled once", "slow"]
)
def test_epochs_lose_their_checkpoints_only_where_saving_stays_slow(tmp_path, monkeypatch, seconds, epochs):
    saved = []
    monkeypatch.setattr(Checkpoint, "save", lambda checkpoint, path: saved.append(checkpoint.epoch))
    monkeypatch.setattr(checkpointing, "time", SimpleNamespace(monotonic=lambda: sum(seconds[: len(saved)])))
    train(tmp_path, SOURCES["arrays"], policy="float32")
    assert saved == epochs


def test_it_trains_as_a_plain_fit_does(tmp_path):
    weights, result, _ = train(tmp_path, SOURCES["arrays"], policy="float32", shuffle=False)
    keras.utils.set_random_seed(0)
    model = build()
    history = model.fit(X, Y, 16, EPOCHS, 0, validation_data=HELD_OUT, shuffle=False).history
    for one, other in zip(weights, model.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)
    for name in ("loss", "mae", "val_loss", "val_mae"):
        assert [logs[name] for logs in result.epochs] == pytest.approx(history[name], rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 6}, {"class_weight": {0: 1.0}}])
def test_each_epoch_has_every_row_once_in_a_new_order(tmp_path, options):
    def frozen():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.0), "mae")
        return model

    def note(batch, logs):
        firsts.extend([logs["loss"]] * (batch == 0))

    firsts, rows = [], (np.arange(96.0)[:, None] ** 2, np.zeros(96, int))
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
    _, result, _ = train(
        tmp_path, lambda: Dataset(rows, **options), make=frozen, policy="float32", callbacks=callbacks.copy
    )
    assert len(set(firsts)) == EPOCHS
    assert [logs["loss"] for logs in result.epochs] == pytest.approx([rows[0].mean()] * EPOCHS)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="each kind of loader moves the stream of its dropout")
def test_arrays_on_disk_train_as_those_in_memory(tmp_path):
    np.save(tmp_path / "x.npy", X.astype("float64"))
    on_disk = np.load(tmp_path / "x.npy", mmap_mode="r")
    runs = [train(tmp_path, lambda x=x: Dataset((x, Y), (x, Y)), shuffle=False) for x in (X, on_disk)]
    np.testing.assert_equal(runs[0][0], runs[1][0])
    assert runs[0][1].metrics["val_loss"] == pytest.approx(runs[1][1].metrics["val_loss"])


def test_the_gradients_of_a_model_that_builds_at_its_first_call_are_watched(tmp_path):
    def unbuilt():
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    assert train(tmp_path, SOURCES["arrays"], make=unbuilt, policy="float32")[1].metrics["grad_norm"] > 0


def with_layer(function):
    def make():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), keras.layers.Lambda(function)])
        model.compile("adam", "mse")
        return model

    return make


def test_a_loss_that_overflows_stops_the_run_and_leaves_no_checkpoint(tmp_path):
    _, result, steps = train(tmp_path, SOURCES["arrays"], make=with_layer(lambda x: keras.ops.exp(x + 20)))
    assert (result.failure.check, steps) == ("finite_loss", [0])
    assert not (tmp_path / "checkpoint.npz").exists()


@pytest.mark.filterwarnings("ignore:The loss scale collapsed")
def test_a_finite_loss_whose_gradients_never_are_is_a_failure(tmp_path):
    _, result, _ = train(tmp_path, SOURCES["arrays"], make=with_layer(lambda x: keras.ops.sqrt(x - x)))
    assert result.failure.check == "skipped_steps"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: Dataset(endless()), "read only once"),
        (lambda: Dataset(shuffled().repeat()), "train.steps_per_epoch"),
        (lambda: Dataset((X, Y), endless()), "validation_steps"),
        (lambda: Dataset((X * np.nan, Y)), "NaN"),
        (lambda: Dataset(itertools.islice(endless(), 8), steps_per_epoch=4), "ran out before epoch 3"),
    ],
)
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_data_that_cannot_fill_the_run_is_refused(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        train(tmp_path, data)


@pytest.mark.filterwarnings("ignore:Early stopping")
def test_a_callback_that_monitors_what_is_not_logged_is_an_error(tmp_path):
    with pytest.raises(MpexpError, match=r"monitors val_auc, which is not logged.*val_mae"):
        train(tmp_path, SOURCES["arrays"], callbacks=lambda: [keras.callbacks.EarlyStopping("val_auc", mode="max")])


def test_a_checkpoint_of_another_model_or_a_damaged_one_is_refused(tmp_path):
    train(tmp_path, SOURCES["arrays"], stop_at=2)
    with pytest.raises(CannotResumeError, match="differs from the checkpoint's"):
        train(tmp_path, SOURCES["arrays"], resume=True, make=with_layer(lambda x: x))
    (path := tmp_path / "checkpoint.npz").write_bytes(path.read_bytes()[:200])
    with pytest.raises(MpexpError, match="cannot be read"):
        Checkpoint.load(path)
