"""`task=calibrate` and its presets, from the command line."""

from importlib.util import find_spec
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.app.project import roles

TANH = ["task=calibrate", "operator=tanh", "policy=float32", "trials=20"]
NAMING_FRAMEWORKS = """
import atexit, sys
from mpexp.app.main import main

atexit.register(lambda: print(*{"jax", "tensorflow"} & set(sys.modules)))
main()
"""
LAYER = """

def layer():
    return keras.layers.Dense(3, activation="tanh")


def reference(x, kernel, bias):
    return np.tanh(x @ kernel + bias)
"""


def test_a_calibration_is_printed_written_drawn_and_logged(command, project):
    result = command(*TANH, "operator.shape=[4,8]", "operator.inputs.x=[uniform,-2,2]")
    (content,), (run,) = project.read("calibration.json"), project.runs()
    assert (result.status, content["verdict"], run.data.tags["verdict"]) == (0, "pass", "pass"), result
    assert [content[key] for key in ("schema_version", "operator", "policy", "trials")] == [1, "tanh", "float32", 20]
    assert content["tolerance"] == {key: run.data.metrics[key] for key in ("rtol", "atol")}
    assert f"rtol={content['tolerance']['rtol']:g}" in result.out
    assert content["flake_rate_bound"] == pytest.approx(1 - 0.05 ** (1 / 20))
    assert content["mutants"]["halved_input"] == run.data.metrics["caught/halved_input"] == 1
    assert (run.data.params["operator.shape"], content["run_id"]) == ("[4,8]", run.info.run_id)
    logged = {file.path for file in project.store().client.list_artifacts(run.info.run_id)}
    assert {"calibration.json", "calibration.png"} <= logged
    assert project.files("calibration.png")[0].read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_sweep_is_summarised_and_a_failed_judgement_exits_3(command, project):
    result = command("-m", *TANH, "operator.gradients=false", "atol=1e-5,0.5", "seed=0,1")
    (summary,), jobs = project.read("summary.json"), project.read("calibration.json")
    rows = {row["overrides"][0]: (row["judgement"], row["verdict"], row["seeds"]) for row in summary["comparisons"]}
    assert rows == {"atol=1e-05": ("sound", "pass", [0, 1]), "atol=0.5": ("too loose", "fail", [0, 1])}
    assert summary["comparisons"][0]["tolerance"]["rtol"] == max(job["tolerance"]["rtol"] for job in jobs)
    assert (result.status, summary["policies"]) == (3, {"float32": {"verdict": "fail"}})
    assert len(roles(project.runs(), "calibrate")) == 4
    assert "1 of 2 calibrations passed" in project.files("summary.html")[0].read_text()
    assert "summary.html" in {file.path for file in project.store().client.list_artifacts(summary["run_id"])}
    *own, whole = (ElementTree.parse(file).getroot() for file in project.files("junit.xml"))
    assert len({root.find("*/testcase").get("classname") for root in own}) == 4
    assert {case.get("classname") for case in whole.iter("testcase")} == {"mpexp.sweep.tanh"}
    assert float(whole.get("time")) == pytest.approx(sum(float(root.get("time")) for root in own), abs=0.003)


def test_a_job_that_cannot_run_exits_1_and_replaces_an_old_pass(command, project):
    (folder := project.folder / "outputs" / "old").mkdir(parents=True)
    (folder / "calibration.png").touch()
    bad = ["task=calibrate", "operator=sqrt", "operator.inputs.x=[normal,0,1]"]
    result = command(*bad, "hydra.run.dir=outputs/old")
    (content,) = project.read("calibration.json")
    assert (result.status, content["verdict"], content["tolerance"]) == (1, "error", None)
    assert "operator's domain" in result.err and not (folder / "calibration.png").exists()
    assert command("-m", *bad, "seed=0,1").status == 1
    assert project.read("summary.json")[0]["verdict"] == "error"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["task=calibrate"], "needs operator=NAME"),
        (["operator=gru"], "operator belongs to task=calibrate"),
        (["task=calibrate", "operator=grue"], "Did you mean gru?"),
        ([*TANH, "operator.inputs.x=[gauss,0,1]"], "[normal, mean, deviation]"),
        ([*TANH, "policy.keep_float32=[x]"], "takes no repair, policy.keep_float32"),
        (["task=calibrate", "operator=custom", "operator.source=net.py:lair"], "has no function 'lair'"),
    ],
)
def test_a_mistake_is_answered_before_any_run(command, project, arguments, words):
    result = command(*arguments)
    assert (result.status, words in result.err, project.files("config.yaml")) == (1, True, []), result.err


def test_mxnets_flake_replays_in_its_small_variance_channel(command, project):
    result = command("+experiment=mxnet_batch_norm", "trials=1", "replay=195")
    (content,) = project.read("calibration.json")
    assert (result.status, content["given"]["judgement"]) == (3, "flaky")
    mismatch = content["failures"][0]["mismatch"]
    with np.load(project.files("replay.npz")[0]) as trial:
        reference, channel = trial["reference/output"], trial["input/moving_variance"].argmin()
        wrong = np.abs(trial["candidate/output"] - reference) > 0.5 + 0.1 * np.abs(reference)
    assert 1e-3 < wrong.mean() < 1e-2
    assert mismatch["cluster"] == {"axis": 1, "channel": channel, "mismatches": wrong.sum()}
    assert f"Channel {channel} has a small variance" in result.out and "replay=195" in result.out
    assert "segment_sum" in result.out and "segment_sum" in content["accumulation"]


@pytest.mark.exhaustive
def test_mxnets_test_flakes_at_its_first_etol_and_not_at_its_second(command, project):
    command("-m", "+experiment=mxnet_batch_norm", "trials=300", "etol=1e-3,1e-2")
    first, second = project.read("calibration.json")
    assert 0 < first["given"]["flake_rate"] < 0.02 and second["given"]["flake_rate"] == 0
    assert (first["quantities"]["output"]["condition"], first["tolerance"]) == ("ill-conditioned", None)


def test_tvms_tolerance_and_inputs_hide_its_bug(command, project):
    result = command("+experiment=tvm_gru", "trials=100")
    given = project.read("calibration.json")[0]["given"]
    assert (result.status, given["judgement"], given["mutants"]["reset_without_sigmoid"]) == (3, "too loose", 0)


@pytest.mark.exhaustive
def test_mpexps_inputs_and_tolerance_catch_tvms_bug_in_every_trial(command, project):
    assert command("task=calibrate", "operator=gru", "operator.reset_after=false", "policy=float32").status == 0
    (content,) = project.read("calibration.json")
    assert (content["trials"], content["failed_trials"], content["mutants"]["reset_without_sigmoid"]) == (3000, 0, 1)


@pytest.mark.exhaustive
@pytest.mark.skipif(not find_spec("jax"), reason="needs the jax extra")
def test_jax_calibrates_without_tensorflow(project):
    project.add(LAYER)
    common = ["-m", "task=calibrate", "backend=jax", "trials=150", "policy=float32,mixed_bfloat16"]
    custom = ["operator=custom", "operator.source=net.py:layer", "operator.reference=null,net.py:reference"]
    for operators in (["operator=gru,submanifold_conv"], custom):
        result = project.run(*common, *operators, python=("-c", NAMING_FRAMEWORKS))
        assert (result.status, result.out.splitlines()[-1]) == (0, "jax"), result
    results = project.read("calibration.json")
    assert [content["backend"] for content in results] == ["jax"] * 8
    assert all(content["quantities"]["output"]["error"] > 0.3 for content in results)
