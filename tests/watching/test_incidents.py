import json
import shutil

import keras
import numpy as np
import pytest
from keras import layers, ops

import mpexp
from mpexp.monitor import IncidentWarning
from mpexp.watching.incident import Incident
from tests.small import blamed, data, stack
from tests.watching.runs import spiked, squaring, watch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spike(tmp_path_factory):
    return watch(squaring, spiked(), epochs=2, headroom=True, incident_dir=tmp_path_factory.mktemp("incidents"))


def test_it_is_saved_once_with_the_batch_and_no_pickle(spike):
    folder = spike.monitor.incident
    assert (list(folder.parent.iterdir()), folder.name, len(spike.steps)) == ([folder], "step-2", 8)
    assert len(spike.warnings(IncidentWarning)) == 1
    summary = json.loads((folder / "incident.json").read_text())
    assert (summary["schema_version"], summary["reason"]) == (2, "non-finite loss")
    assert [logs["step"] for logs in summary["history"]] == [0, 1, 2]
    with np.load(folder / "arrays.npz", allow_pickle=False) as arrays:
        assert any(np.array_equal(arrays[name], spiked()[0][64:96]) for name in arrays)


def accumulating():
    return squaring(keras.optimizers.Adam(1e-2, gradient_accumulation_steps=3))


def unscaled():
    model = squaring()
    model.compile(keras.optimizers.Adam(1e-2), model.loss, auto_scale_loss=False)
    return model


@pytest.mark.parametrize(("build", "group"), [(squaring, 4), (accumulating, 1), (unscaled, 1)])
def test_it_holds_the_state_before_the_step_and_can_stop_the_run(build, group, tmp_path):
    run = watch(build, spiked(), epochs=2, group=group, incident_dir=tmp_path, stop_on_incident=True)
    keras.utils.set_random_seed(0)
    before = mpexp.build_model(build)
    before.fit(*(part[:64] for part in spiked()), shuffle=False, verbose=0)
    saved = Incident.load(run.monitor.incident)
    assert (saved.step, len(run.history["loss"])) == (2, 1)
    np.testing.assert_equal(saved.variables["norm/moving_mean"], before.get_layer("norm").moving_mean.numpy())
    for variable in [*before.weights, *before.layers[3].variables]:
        assert any(np.array_equal(variable.numpy(), value) for value in saved.variables.values()), variable.path
    optimizer = getattr(before.optimizer, "inner_optimizer", before.optimizer)
    np.testing.assert_equal(saved.optimizers, [[variable.numpy() for variable in optimizer.variables]])


def test_routine_skipped_steps_are_no_incident(tmp_path):
    def build():
        return stack(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**24))

    run = watch(build, data(), epochs=4, headroom=True, incident_dir=tmp_path)
    assert 3 < run.history["skipped_steps"][-1] < 16
    assert (run.monitor.incident, run.warned) == (None, [])


def test_a_collapsing_scale_is_one_although_the_loss_stays_finite(tmp_path):
    def build():
        # The gradient of a root at 0 is infinite, and float16 rounds this epsilon to 0.
        return stack(layers.Lambda(lambda x: ops.sqrt(ops.relu(x) * x + 1e-9), name="root"))

    run = watch(build, data(), epochs=6, incident_dir=tmp_path, stop_on_incident=True)
    assert Incident.load(run.monitor.incident).reason == "collapsed loss scale"
    assert np.isfinite(run.history["loss"]).all()
    assert mpexp.diagnose(build, run.monitor.incident, repair=False).culprits[0].where == "root"


def test_a_diagnosis_names_the_layer_and_confirms_its_pin(spike):
    report = mpexp.diagnose(squaring, str(spike.monitor.incident))
    assert (report.verdict, blamed(report)) == ("fail", [("energy", "overflow")])
    assert (report.repair.keep_float32, report.repair.verified) == (("energy",), True)
    assert "non-finite loss at step 2" in str(report)


@pytest.mark.parametrize(("size", "policy"), [(np.nan, "mixed_float16"), (1e30, "mixed_bfloat16"), (1e30, "float32")])
def test_what_fails_in_float32_too_is_not_blamed_on_the_precision(size, policy, tmp_path):
    run = watch(squaring, spiked(size), policy, incident_dir=tmp_path, stop_on_incident=True)
    report = mpexp.diagnose(squaring, run.monitor.incident)
    assert (report.passed, report.culprits, report.repair) == (False, (), None)
    assert "precision is not the cause" in report.error


def test_another_model_is_refused(spike):
    with pytest.raises(mpexp.MpexpError, match="not the incident's"):
        mpexp.diagnose(stack, spike.monitor.incident)


def test_a_wrong_damaged_or_newer_folder_is_named(spike, tmp_path):
    with pytest.raises(mpexp.MpexpError, match=r"Name one of: .*step-2"):
        mpexp.diagnose(squaring, spike.monitor.incident.parent)
    with pytest.raises(mpexp.MpexpError, match="incident"):
        mpexp.diagnose(squaring, None)
    copy = shutil.copytree(spike.monitor.incident, tmp_path / "copy")
    (copy / "arrays.npz").write_bytes((copy / "arrays.npz").read_bytes()[:500])
    with pytest.raises(mpexp.MpexpError, match="is damaged"):
        mpexp.diagnose(squaring, copy)
    (copy / "incident.json").write_text('{"schema_version": 3}')
    with pytest.raises(mpexp.MpexpError, match="Upgrade mpexp"):
        mpexp.diagnose(squaring, copy)


def test_a_second_incident_does_not_replace_the_first(spike, tmp_path):
    incident = Incident.load(spike.monitor.incident)
    assert [incident.save(tmp_path).name for _ in range(2)] == ["step-2", "step-2-2"]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_folder_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(mpexp.MpexpError, match="cannot be written"):
        watch(stack, data(), incident_dir=tmp_path / "file/incidents")
    with pytest.raises(mpexp.MpexpError, match="Give incident_dir"):
        mpexp.PrecisionMonitor(stop_on_incident=True)
