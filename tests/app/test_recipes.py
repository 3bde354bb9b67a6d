"""int8 and the emulated recipes on the command line."""

import json
import shlex

import keras
import pytest
import yaml

from mpexp.keras_support.quantization import quantized_layers
from tests.app.project import CUSTOM, SMALL, roles

OUTLIER = """
def loud_channel():
    model = network(keras.layers.Dense(8, name="second"), keras.layers.Dense(8, name="third"))
    weights = [np.random.default_rng(0).normal(size=one.shape) / 3 for one in model.get_weights()]
    weights[3][0] = 3000
    weights[4][0] /= 3000
    model.set_weights(weights)
    return model
"""
FINE = """
def fine():
    gap = keras.layers.Lambda(lambda x: x * keras.ops.log(x * 0 + 1.001 - 1) / 7, name="gap")
    return network(gap)
"""
FILES = {
    "its keys alone": "elements: e2m1\nblock: 32\nscale: ceil\n",
    "on top of another": "defaults: [mxfp4, _self_]\nscale: ceil\n",
}


@pytest.fixture
def write_recipe(project):
    def write_recipe(text):
        (project.folder / "my_conf/policy").mkdir(parents=True)
        (project.folder / "my_conf/policy/mine.yaml").write_text(text)
        return ["--config-dir", "my_conf", "policy=mine"]

    return write_recipe


@pytest.mark.parametrize("form", FILES)
def test_a_users_recipe_has_its_files_name_and_every_key(command, write_recipe, form):
    result = command(*write_recipe(FILES[form]), "policy.weights.block=8", "policy.keep_bfloat16=[a]", "--cfg", "job")
    policy = yaml.safe_load(result.out)["policy"]
    assert [policy[key] for key in ("name", "elements", "scale", "keep_bfloat16")] == ["mine", "e2m1", "ceil", ["a"]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["policy=int8"], "int8 is for serving"),
        (["policy=int4", "task=train"], "with task=scan"),
        (["policy=mxfp8", "policy.block=0"], "policy.block=0 is not valid"),
        (["-m", "policy=mxfp8", "policy.scale=ceil,up"], "policy.scale='up' is not valid"),
        (["policy=int8", "task=scan", "policy.keep_bfloat16=[a]"], "Use keep_float32"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(command, project, arguments, words):
    result = command("model=mlp", *arguments)
    assert (result.status, words in result.err, project.files("report.json")) == (1, True, []), result


@pytest.mark.slow
def test_a_recipes_key_is_swept_and_every_output_says_that_it_is_emulated(command, project, write_recipe):
    result = command("-m", *write_recipe(FILES["its keys alone"]), *SMALL, "policy.block=2,32", "seed=0,1")
    assert "mine policy.block=2 (emulated)" in result.out and "step time" not in result.out.lower(), result
    (summary,) = project.read("summary.json")
    assert len({one["loss_ratio"] for one in summary["comparisons"]}) == 2 and summary["recommendation"] is None
    for name in "summary.html", "summary.md", "report.json", "junit.xml":
        assert all("emulated" in file.read_text() for file in project.files(name)) and project.files(name), name
    runs = roles(project.runs(), "audit")
    assert {(run.data.tags["emulated"], run.data.params["policy.block"]) for run in runs} == {
        ("true", "2"),
        ("true", "32"),
    }
    assert not [name for run in runs for name in run.data.metrics if "seconds" in name or "memory" in name]


@pytest.mark.slow
def test_a_training_resumes_bit_for_bit_and_its_stored_configuration_repeats_it(command, project, write_recipe):
    train = [*write_recipe("defaults: [nvfp4, _self_]\nblock: 8\n"), "task=train", *SMALL, "resume=true"]
    for folder, epochs in ("whole", 3), ("parts", 2), ("parts", 3):
        result = command(*train, f"hydra.run.dir={folder}", f"train.epochs={epochs}")
        assert (result.status, "mine (emulated)" in result.out) == (0, True), result
    assert "loads as plain mixed_bfloat16" in result.err
    result = command("--config-dir", "whole", "--config-name", "config", "hydra.run.dir=again")
    assert result.status == 0, result
    whole, *others = (keras.saving.load_model(f"{name}/model.keras") for name in ("whole", "parts", "again"))
    for other in others:
        assert all((a == b).all() for a, b in zip(whole.get_weights(), other.get_weights(), strict=True))
    result = command(*train, "hydra.run.dir=parts", "train.epochs=4", "policy.block=32")
    assert (result.status, "policy.block=8, and this one has policy.block=32" in result.err) == (1, True), result


@pytest.mark.slow
def test_a_failed_training_is_diagnosed_under_its_recipe(command, project):
    project.add(FINE)
    result = command("task=train", *CUSTOM, "model.source=net.py:fine", "policy=nvfp4", "policy.block=8")
    (training,), (incident,) = project.read("training.json"), project.read("incident.json")
    assert (result.status, training["culprits"][0]["where"], training["emulated"]) == (3, "gap", True), result
    assert incident["policy"]["recipe"]["block"] == 8


@pytest.mark.slow
def test_a_scan_draws_the_trade_and_writes_the_repaired_integer_model(command, project):
    project.add(OUTLIER)
    scan = ["task=scan", *CUSTOM[:3], "model.source=net.py:loud_channel", "policy=int8"]
    result = command(*scan, "repair=true", "hydra.run.dir=scan")
    assert (result.status, "Culprit third" in result.out, "The trade" in result.out) == (3, True, True), result
    assert "harm, in margins" in (project.folder / "scan/report.html").read_text()
    assert json.loads((project.folder / "scan/report.json").read_text())["repair"]["curve"][-1]["holds"]
    model = keras.saving.load_model("scan/model.keras")
    assert list(quantized_layers(model)) == ["first", "second", "head"]
    assert model.get_layer("first").kernel.dtype == "int8"
    (rerun,) = [line.partition("the command: ")[2] for line in result.out.splitlines() if "To try it" in line]
    assert command(*scan, *shlex.split(rerun)).status == 0


@pytest.mark.slow
def test_a_script_that_has_not_trained_yet_is_told_so(command, project):
    project.add("model = build()\nmodel.fit(*data(), verbose=0)\nmodel.predict(data()[0], verbose=0)\n")
    first, second = (command("net.py", "task=scan", "policy=int8", f"model.call={call}") for call in (1, 2))
    assert ["begins to train" in one.out for one in (first, second)] == [True, False], (first, second)
    assert second.status == 0, second
