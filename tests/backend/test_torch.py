"""Run with KERAS_BACKEND=torch."""

import keras
import numpy as np
import pytest
from keras import layers

import mpexp
from mpexp.errors import ModelError
from tests.small import blamed, compiled, data, line_of, stack, statuses, torch_only

pytestmark = torch_only
if keras.backend.backend() == "torch":
    import torch
    from torch import nn


def loader(**options):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, data())), 32, **options)


def wrapping(module, **options):
    return stack(layers.TorchModuleWrapper(module, name="wrapped", **options))


def stepping(scaled, optimizer=None):
    class Net(keras.Sequential):
        def train_step(self, batch):
            x, y = batch
            self.zero_grad()
            loss = nn.functional.cross_entropy(self(x, training=True), y.long())
            (self.optimizer.scale_loss(loss) if scaled else loss).backward()
            with torch.no_grad():
                self.optimizer.apply([weight.value.grad for weight in self.trainable_weights], self.trainable_weights)
            return {"loss": loss}

    model = Net([keras.Input((6,)), layers.Dense(8, "relu"), layers.Dropout(0.2), layers.Dense(3, dtype="float32")])
    return compiled(model, keras.optimizers.SGD(0.1))


def test_a_data_loader_gives_what_its_arrays_give():
    arrays, loaded = (mpexp.audit(stack, rows, validation_data=rows, epochs=2) for rows in (data(), loader()))
    assert loaded.passed and (loaded.backend, loaded.execution) == ("torch", "eager"), loaded
    assert loaded.metrics["candidate"]["val_loss"] == arrays.metrics["candidate"]["val_loss"]


def test_a_shuffling_data_loader_gives_the_same_audit_each_time_and_keeps_the_users_stream():
    torch.manual_seed(5)
    state = torch.get_rng_state()
    first = mpexp.audit(stack, loader(shuffle=True), epochs=1).metrics["candidate"]["final_loss"]
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(6)
    assert mpexp.audit(stack, loader(shuffle=True), epochs=1).metrics["candidate"]["final_loss"] == first


def test_a_step_written_in_pytorch_is_examined():
    sound, unscaled = (mpexp.audit(lambda s=scaled: stepping(s), loader()) for scaled in (True, False))
    assert sound.passed and statuses(sound)["step_scaling"] == statuses(sound)["step_error"] == "pass", sound
    assert blamed(unscaled) == [("optimizer", "loss scaling")]
    assert unscaled.culprits[0].source == line_of("else loss).backward()", __file__)


def test_the_monitor_reads_a_step_written_in_pytorch(tmp_path):
    model = mpexp.build_model(lambda: stepping(True))
    monitor = mpexp.PrecisionMonitor(headroom=True, incident_dir=tmp_path)
    logs = model.fit(loader(), verbose=0, shuffle=False, callbacks=[monitor]).history
    norm = np.linalg.norm([float(weight.value.grad.norm()) for weight in model.trainable_weights])
    assert logs["grad_norm"] == pytest.approx([norm / logs["loss_scale"][0]], rel=1e-4)
    assert 8 < logs["headroom"][0] < 16


def test_an_optimizer_of_pytorchs_own_is_refused():
    def build():
        model = stepping(True)
        model.own = torch.optim.SGD(model.parameters())
        return model

    with pytest.raises(ModelError, match=r"own is a torch\.optim optimizer"):
        mpexp.audit(build, data())


def test_a_wrapped_module_keeps_its_float32_weights_and_the_repair_is_its_pin():
    report = mpexp.audit(lambda: wrapping(nn.Linear(8, 8)), data(), epochs=2, repair=True)
    assert blamed(report) == [("wrapped", "dtype mismatch")]
    assert "does not reach inside a torch.nn.Module" in report.culprits[0].message
    assert (report.repair.keep_float32, report.repair.verified) == (("wrapped",), True)


def test_a_modules_buffers_and_draws_are_paired():
    def build():
        return wrapping(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout()), dtype="float32")

    report = mpexp.audit(build, data(), loss_scale="none")
    assert report.passed and not report.coverage.unexamined, report
    baseline, run = report.evidence.baseline, report.evidence.candidate
    np.testing.assert_allclose(run.losses, baseline.losses, rtol=0.02)
    assert [
        side.final_state["wrapped/1.num_batches_tracked"] - side.initial_state["wrapped/1.num_batches_tracked"]
        for side in (baseline, run)
    ] == [32, 32]


def test_a_fault_in_a_module_that_takes_half_precision_is_named_by_its_line():
    def build():
        class Norm(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(torch.ones(8))

            def forward(self, x):
                squares = (300 * x).square()
                return self.gain.to(x.dtype) * 300 * x * squares.mean(-1, keepdim=True).rsqrt()

        return wrapping(Norm())

    report = mpexp.audit(build, data(), epochs=1)
    assert blamed(report) == [("wrapped", "overflow")]
    assert report.culprits[0].source == line_of("squares = (300", __file__)


def test_a_module_from_outside_the_builder_is_refused_untouched():
    module = nn.Linear(8, 8)
    before = module.weight.detach().clone()
    with pytest.raises(ModelError, match="reuses the module in wrapped"):
        mpexp.audit(lambda: wrapping(module, dtype="float32"), data())
    assert torch.equal(module.weight, before)


def test_code_that_works_in_place_passes_and_leaves_the_data_alone():
    class Net(keras.Model):
        def __init__(self):
            super().__init__(autocast=False)
            self.first, self.second, self.head = layers.Dense(6), layers.Dense(6), layers.Dense(3, dtype="float32")

        def call(self, x):
            x *= 2
            out = self.second(skip := self.first(x))
            out += skip
            return self.head(out)

    rows = data()
    report = mpexp.audit(lambda: compiled(Net()), rows, epochs=2)
    assert report.passed and statuses(report)["layer_error"] == "pass", report
    np.testing.assert_array_equal(rows[0], data()[0])


def test_a_nan_that_reaches_the_binary_cross_entropy_is_traced_to_its_layer():
    def build():
        broken = layers.Lambda(lambda x: (1e3 * x) ** 2 / (1e3 * x) ** 2 * x, name="ratio")
        model = keras.Sequential(
            [
                keras.Input((6,)),
                broken,
                layers.Dense(1, dtype="float32"),
                layers.Lambda(keras.ops.sigmoid, dtype="float32"),
            ]
        )
        model.compile("adam", "binary_crossentropy")
        return model

    x, y = data()
    assert blamed(mpexp.audit(build, (x, (y > 0)[:, None].astype("float32")), epochs=1)) == [("ratio", "overflow")]


def test_compiling_is_said_not_to_be_examined_and_xla_is_refused():
    def build():
        model = stack()
        model.jit_compile = True
        return model

    assert [one.where for one in mpexp.audit(build, data(), epochs=1).coverage.unexamined] == ["torch.compile"]
    with pytest.raises(mpexp.MpexpError, match="torch has no xla mode"):
        mpexp.audit(stack, data(), execution="xla")


@pytest.mark.parametrize(
    ("shape", "axis", "policy", "pins", "is_cautioned"),
    [
        ((1024, 4), 1, "mixed_bfloat16", [], True),
        ((4096, 4), -2, "mixed_float16", [], True),
        ((1024, 4), 1, "mixed_bfloat16", ["running"], False),
        ((1024, 4), 1, "mixed_float16", [], False),
        ((4, 1024), -1, "mixed_bfloat16", [], False),
    ],
)
def test_a_cpu_tells_of_a_running_sum_that_stalls_on_a_gpu(shape, axis, policy, pins, is_cautioned):
    def build():
        running = layers.Lambda(lambda x: keras.ops.cumsum(keras.ops.sigmoid(x), axis) / 512, name="running")
        return keras.Sequential([keras.Input(shape), layers.Dense(shape[-1]), running])

    rows = np.random.default_rng(0).normal(size=(8, *shape)).astype("float32")
    report = mpexp.scan(build, rows, policy, keep_float32=pins, device="cpu")
    assert ("the sum stops growing" in str(report)) == is_cautioned, report
