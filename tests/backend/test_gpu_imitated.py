"""What differs on a GPU, imitated on any device."""

import gc
import subprocess
import sys
import weakref
from contextlib import nullcontext
from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp import backend
from mpexp.auditing.procedure import run_audit
from mpexp.backend.protocol import Memory
from mpexp.checks import STANDARD, ExecutionModes
from mpexp.data.dataset import Dataset
from mpexp.engine.progress import Silent
from mpexp.keras_support import internals
from mpexp.models.recurrent import lstm
from mpexp.settings import Policy, Training
from mpexp.subject.keras_subject import KerasSubject
from mpexp.subject.runner import Runner
from mpexp.testing import calibrate
from tests.small import blamed, compiled, data, stack, statuses, tensorflow_only, users_tensor_float32

ACTIVE = backend.active()
AMPERE = backend.Device("A100", "cpu", capability=(8, 0))
"""It computes on the CPU, and so imitates TensorFloat-32."""


@pytest.fixture(autouse=True)
def tensor_float32_is_on():
    with users_tensor_float32():
        yield


def differences(dtype=None):
    """Its first layer subtracts neighbouring columns."""
    kernel = np.eye(6, 3) - np.eye(6, 3, -3)
    subtract = layers.Dense(
        3, None, False, keras.initializers.Constant(kernel), trainable=False, dtype=dtype, name="subtract"
    )
    hidden, head = layers.Dense(8, name="hidden"), layers.Dense(3, dtype="float32", name="head")
    return compiled(keras.Sequential([keras.Input((6,)), subtract, hidden, head], name="model"))


def readings(offset):
    x = np.random.default_rng(0).normal(size=(128, 6))
    return (x + offset).astype("float32"), (x[:, :3] - x[:, 3:]).argmax(axis=1)


def audit_on(device, build, rows, policy="mixed_bfloat16", repair=True, epochs=4):
    trainer = KerasSubject(build, Dataset(rows), Training(epochs=epochs), device)
    return run_audit(trainer, Policy(policy), STANDARD, repair, Silent())


@pytest.mark.slow
@pytest.mark.parametrize("device", [backend.Device("cpu", "cpu"), AMPERE], ids=["cpu", "ampere"])
def test_a_repair_that_needs_more_than_ten_bits_says_so(device):
    report = audit_on(device, differences, readings(8000))
    assert report.repair.verified and report.repair.needs_true_float32, report
    assert report.confirmation == "confirmed by training, but only with TensorFloat-32 off"
    assert report.repair.advice[-1] == ACTIVE.tensor_float32_off and "TensorFloat-32 off" in repr(report)
    assert report.to_dict()["repair"]["needs_true_float32"]


@pytest.mark.slow
def test_a_repair_that_ten_bits_serve_is_plainly_confirmed():
    def loud():
        return stack(layers.Lambda(lambda x: ops.square(1e3 * x) / 1e6, name="energy"))

    report = mpexp.audit(loud, data(), epochs=2, repair=True, device="cpu")
    assert (report.confirmation, report.repair.needs_true_float32) == ("confirmed by training", False)


@pytest.mark.slow
def test_a_float32_layer_that_needs_more_warns_on_a_cpu_and_fails_on_a_gpu():
    on_cpu = mpexp.audit(lambda: differences("float32"), readings(8000), "mixed_bfloat16", epochs=4, device="cpu")
    (caution,) = [one.message for one in on_cpu.findings if one.check == "device"]
    assert on_cpu.passed and "fails at subtract" in caution and caution.endswith(ACTIVE.tensor_float32_off)

    on_gpu = audit_on(AMPERE, lambda: differences("float32"), readings(8000))
    assert blamed(on_gpu) == [("subtract", "lost resolution")] and "TensorFloat-32" in on_gpu.culprits[0].message
    assert (on_gpu.repair.keep_float32, on_gpu.repair.needs_true_float32) == ((), True)
    # The reference is true float32 on both.
    np.testing.assert_array_equal(on_gpu.evidence.baseline.losses, on_cpu.evidence.baseline.losses)


@pytest.mark.slow
def test_a_subclassed_model_warns_too():
    class Net(keras.Model):
        def __init__(self):
            super().__init__(autocast=False)
            self.parts = differences("float32").layers

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return x

    report = mpexp.audit(lambda: compiled(Net()), readings(8000), "mixed_bfloat16", epochs=4, device="cpu")
    assert ["fails at subtract" in one.message for one in report.findings if one.check == "device"] == [True], report


def test_a_healthy_model_passes_with_it_and_its_speed_is_held_against_the_users_float32():
    timed, train = [], Runner.train

    def noting(runner, *args, **kwargs):
        run = train(runner, *args, **kwargs)
        _policy, arithmetic = runner.arithmetic.args
        timed.append((runner.layers["hidden"].compute_dtype, arithmetic is nullcontext, run.metrics["step_seconds"]))
        return run

    with mock.patch.object(Runner, "train", noting):
        report = audit_on(AMPERE, stack, data(), epochs=2)
    assert report.passed and "device" not in statuses(report), report
    assert [one[:2] for one in timed] == [("float32", True), ("float32", False), ("bfloat16", False)]
    assert report.metrics["baseline"]["step_seconds"] == timed[1][2]


def test_a_gpu_runs_the_candidate_as_it_is_and_only_the_reference_without():
    ampere, turing = (backend.Device("card", "gpu", capability=one) for one in ((8, 0), (7, 5)))
    assert (ampere.arithmetic(True), ampere.arithmetic(False)) == (nullcontext, ACTIVE.exact_float32)
    assert (turing.tensor_float32, turing.arithmetic(False)) == (False, nullcontext)


def test_a_float32_tolerance_that_tensor_float32_misses_says_so():
    with mock.patch("mpexp.backend.select_device", lambda choice: AMPERE):
        dense, relu = (calibrate(name, "float32", trials=60) for name in ("dense", "relu"))
    (caution,) = [one.message for one in dense.findings if one.check == "device"]
    assert "50 of 50 trials miss it" in caution and "device" not in statuses(relu)


def test_the_peak_memory_of_a_side_leaves_out_the_other():
    def take_memory():
        return Memory(used=10**6, peak=10**6 + 5000)

    with mock.patch.object(ACTIVE, "take_memory", take_memory):
        trainer = KerasSubject(stack, Dataset(data()), Training(epochs=1), backend.Device("card", "gpu"))
        peak = trainer.train_baseline(Silent()).metrics["peak_memory_bytes"]
    # The weights, Adam's two moments, and its step and rate.
    assert peak == 5000 + 4 * (3 * (7 * 8 + 9 * 3) + 2) + 4 * (keras.backend.backend() == "tensorflow")


def test_an_earlier_model_that_is_freed_during_a_training_hides_none_of_its_peak(request):
    class Earlier:
        def __init__(self):
            self.cycle = self

    def peak(readings):
        with mock.patch.object(ACTIVE, "take_memory", partial(next, readings)):
            trainer = KerasSubject(stack, Dataset(data()), Training(epochs=1), backend.Device("card", "gpu"))
            return trainer.train_baseline(Silent()).metrics["peak_memory_bytes"]

    def readings(earlier):
        yield Memory(used=10**6 + 4000 * bool(earlier()), peak=0)
        yield Memory(used=10**6, peak=10**6 + 5000)

    request.addfinalizer(gc.enable)
    gc.disable()
    garbage = weakref.ref(Earlier())
    assert peak(readings(garbage)) == peak(readings(lambda: None))


@pytest.mark.slow
@pytest.mark.skipif(len(ACTIVE.executions) < 2, reason="needs two execution modes")
@pytest.mark.parametrize(("eager_factor", "status"), [(1.0, "pass"), (0.5, "fail")])
def test_modes_that_only_round_to_other_float8_neighbours_agree(eager_factor, status):
    """A GPU's compiled float8 product skips a rounding to bfloat16 that the eager one makes."""

    def when_eager(factor):
        return layers.Lambda(lambda x: x * factor if ACTIVE.is_concrete(x) else x, output_shape=lambda shape: shape)

    def build():
        hidden = [layers.Dense(32), layers.LayerNormalization(), layers.Dense(32, "relu"), when_eager(eager_factor)]
        model = keras.Sequential([keras.Input((16,)), when_eager(1 + 2**-7), *hidden, layers.Dense(3, dtype="float32")])
        model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    x, margin = np.random.default_rng(0).normal(size=(384, 16)).astype("float32"), 0.001
    report = mpexp.audit(build, (x, x[:, :3].argmax(1)), "float8", epochs=8, checks=[ExecutionModes(margin=margin)])
    (finding,) = [one for one in report.findings if one.check == "execution_modes"]
    assert max(one.error for one in report.evidence.observed("mode")) > margin
    assert (finding.status, finding.value > finding.limit) == (status, status == "fail"), report


def noisy_sums(fault):
    class Unordered(layers.Layer):
        def build(self, shape):
            self.order = keras.random.SeedGenerator(0)

        def call(self, x):
            noise = keras.random.uniform(ops.shape(x), -1e-6, 1e-6, seed=self.order)
            return ops.cast(ops.cast(x, "float32") * (1 + noise), x.dtype)

    energy = layers.Lambda(lambda x: ops.log1p(ops.square(x * (1e3 if fault else 1))), name="energy")
    return stack(Unordered(name="unordered"), energy)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [False, True])
def test_sums_without_a_fixed_order_change_no_verdict(fault):
    load, counts = Runner.load, iter(range(10**6))

    def load_but_for_the_order(runner, state, seed=0):
        load(runner, state | {name: np.array([next(counts), 0], "int32") for name in runner.seeds}, seed)

    with mock.patch.object(Runner, "load", load_but_for_the_order):
        report = mpexp.audit(lambda: noisy_sums(fault), data(), epochs=2)
    assert (report.passed, blamed(report)) == (not fault, [("energy", "overflow")] * fault)


def test_a_training_that_breaks_sooner_the_second_time_is_replayed_there():
    trainer = KerasSubject(stack, Dataset(data()), Training(epochs=1), backend.select_device())
    runner, start = trainer.candidate(Policy("mixed_bfloat16")), trainer.untrained().initial_state
    run = runner.train(trainer.schedule, start, ACTIVE.executions[0], Silent())
    trainer.schedule.batches[1][0][0] = np.inf
    step, state = runner.state_at(run, 3, trainer.schedule, None)
    assert step == 1 and all(np.isfinite(value).all() for value in state.values())


@tensorflow_only
def test_under_op_determinism_the_report_does_not_say_xla():
    with mock.patch("tensorflow.python.framework.config.is_op_determinism_enabled", lambda: True):
        assert mpexp.audit(stack, data(), epochs=1).execution == "graph"
        with pytest.raises(mpexp.MpexpError, match="op determinism"):
            mpexp.audit(stack, data(), execution="xla")


@tensorflow_only
def test_a_memory_limit_does_not_stop_an_audit():
    refusal = ValueError("Cannot set memory growth on device when virtual devices configured")
    with (
        mock.patch("tensorflow.config.get_visible_devices", lambda kind: [mock.Mock()]),
        mock.patch("tensorflow.config.experimental.set_memory_growth", side_effect=refusal),
        mock.patch("tensorflow.config.experimental.get_device_details", lambda gpu: {"device_name": "L4"}),
    ):
        assert backend.select_device().name == "L4"


@pytest.mark.slow
@tensorflow_only
@pytest.mark.parametrize(("execution", "culprits"), [("xla", []), ("graph", [("total", "lost resolution")])])
def test_a_sum_that_a_gpu_adds_up_in_half_precision_too_is_not_excused(execution, culprits):
    import tensorflow as tf

    def build():
        total = layers.Lambda(lambda x: tf.cumsum(tf.repeat(x[..., None], 4096, -1), -1)[..., -1] / 4096, name="total")
        return stack(total)

    assert blamed(mpexp.audit(build, data(64), "mixed_bfloat16", epochs=1, execution=execution)) == culprits


@pytest.mark.slow
def test_on_the_cpu_a_recurrent_layer_does_not_take_the_path_of_a_gpu_beside_it():
    asked = mock.Mock(return_value=True)

    def build():
        return stack(layers.Reshape((2, 4)), layers.LSTM(4))

    with mock.patch.object(internals.recurrences(), "cudnn_ok", asked):
        assert mpexp.audit(build, data(32), epochs=1, device="cpu", checks=["dtypes", "finite_loss"]).passed
    asked.assert_not_called()


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs KERAS_BACKEND=jax")
def test_an_lstm_that_jax_cannot_give_cudnn_in_half_precision_is_named():
    import jax
    from jax.extend.core import Primitive
    from jax.interpreters import ad, mlir

    def lower(context, x):
        if context.avals_out[0].dtype != "float32":
            raise ValueError(f"Unknown output type {context.avals_out[0].dtype}")
        return [x]

    kernel = Primitive("cudnn")
    kernel.def_impl(lambda x: x), kernel.def_abstract_eval(lambda x: x), mlir.register_lowering(kernel, lower)
    ad.deflinear2(kernel, lambda cotangent, x: [cotangent])

    def cudnn(inputs, h, c, mask, kernel_, **options):
        out = kernel.bind(jax.numpy.tanh(inputs[:, -1] @ kernel_.value[:, : h.shape[1]]))
        return out, out[:, None], [out, out]

    def through_cudnn(inputs, h, c, mask, kernel, **options):
        return cudnn(inputs, h, c, mask, kernel)

    x = data(32)[0].reshape(32, 2, 3)
    rows, gpu = (x, data(32)[1]), backend.Device("card", "gpu")
    with (
        mock.patch.object(internals.recurrences(), "lstm", through_cudnn),
        mock.patch("keras.src.backend.lstm", through_cudnn, create=True),
        mock.patch.object(ACTIVE, "running_on", lambda kind: nullcontext(set())),
    ):
        users = audit_on(
            gpu, lambda: compiled(keras.Sequential([layers.LSTM(3, name="memory")])), rows, repair=False, epochs=1
        )
        built_in = audit_on(gpu, lambda: lstm(Dataset(rows, classes=3), keras.optimizers.Adam()), rows, epochs=1)
    assert users.culprits[0].where == "memory" and "use_cudnn=False" in users.culprits[0].message
    assert built_in.passed, built_in


TRACED = """
import keras

class Twice(keras.Layer):  # Keras finds its shape by running it, with one batch size and then another.
    def call(self, x):
        return 2 * x

def build():
    x = keras.Input((6,))
    model = keras.Model(x, keras.layers.Dense(1)(Twice()(x)))
    model.compile("adam", "mse")
    return model
"""


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="for the other backends")
@pytest.mark.parametrize("task", ["audit", "train"])
def test_another_backend_does_not_load_tensorflow(task, project):
    (project.folder / "net.py").write_text(TRACED)
    np.savez(project.folder / "rows.npz", x=data()[0], y=data()[0][:, :1])
    program = (
        "import atexit, sys; atexit.register(lambda: print('loaded:', 'tensorflow' in sys.modules));"
        "from mpexp.app.main import main; main()"
    )
    mine = ["model=custom", "model.source=net.py:build", "dataset=arrays", "dataset.path=rows.npz"]
    command = [sys.executable, "-c", program, f"task={task}", *mine, "train.epochs=1"]
    result = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "loaded: False"), result.stderr
