"""`mpexp train.py`, and the patch or the model that a command ends with."""

import re
import subprocess
import sys

import keras
import numpy as np
import pytest

from tests.app.project import CUSTOM, NET, SHORT

pytestmark = pytest.mark.slow

COUNTED = "import sys\nopen('runs.txt', 'a').write('.')\n"
WRITING = """
callbacks = [keras.callbacks.CSVLogger("log.csv"), keras.callbacks.ModelCheckpoint("best.keras")]
history = model.fit(*data(), batch_size=64, epochs=3, validation_split=0.25, callbacks=callbacks, verbose=0)
model.save("last.keras")
print(model.layers[0].compute_dtype, history.history["loss"][-1])
"""
PIPELINE = """
import tensorflow as tf

{before}
x, y = data()
centre, double = keras.layers.Normalization(), keras.layers.Rescaling(2.0)
x = {offset} + 2 * x
centre.adapt(x)
batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(256).batch(32).map(lambda x, y: (double(centre(x)), y))
keras.mixed_precision.set_global_policy("mixed_bfloat16")
build().fit(batches)
"""
EARLY = 'keras.mixed_precision.set_global_policy("mixed_bfloat16")'


def script(project, code):
    (project.folder / "train.py").write_text(NET + code)


def users_files(project):
    return sorted(file.name for file in project.folder.iterdir() if not file.name.startswith(("outputs", "ml")))


def patched(project, result, file="train.py"):
    subprocess.run(re.search(r"git apply \S+", result.out)[0].split(), cwd=project.folder, check=True)
    return (project.folder / file).read_text()


def line_with(project, code):
    lines = (project.folder / "train.py").read_text().splitlines()
    return f"{project.folder / 'train.py'}:{next(at for at, line in enumerate(lines, 1) if code in line)}"


def test_a_pass_takes_two_runs_and_the_scripts_own_settings(command, project):
    script(project, f"{COUNTED}model = build()\nassert sys.argv[1:] == ['--token', 'a secret ${{x}}']{WRITING}")
    result = command("train.py", *SHORT, "--", "--token", "a secret ${x}")
    assert result.status == 0, result
    assert "examined the first call of fit, at train.py:" in " ".join(result.out.split())
    assert users_files(project) == ["net.py", "runs.txt", "train.py"]
    assert (project.folder / "runs.txt").read_text() == ".."
    run = project.runs()[0]
    assert (run.data.params["train.batch_size"], run.info.run_name) == ("64", "train.py mixed_float16 seed=0")
    assert "val_loss" in run.data.metrics
    stored = [file for file in project.folder.rglob("*") if file.is_file() and file.name != "train.py"]
    assert [file for file in stored if b"a secret" in file.read_bytes()] == []


def test_the_patched_script_learns_as_float32_does_without_mpexp(command, project):
    script(project, f"model = faulty(){WRITING}")
    result = command("train.py", "repair=true", *SHORT)
    assert result.status == 3, result
    assert project.read("report.json")[0]["culprits"][0]["source"] == line_with(project, "keras.ops.exp")
    assert "mpexp" not in patched(project, result)
    done = subprocess.run([sys.executable, "train.py"], cwd=project.folder, capture_output=True, text=True, check=True)
    dtype, loss = done.stdout.split()
    assert dtype == "float16" and float(loss) < np.var(np.random.default_rng(0).normal(size=(256, 4)) @ [1, -1, 0, 0])


def test_lines_are_inserted_where_a_constructor_cannot_take_the_pin(command, project):
    code = """
class Closed(Loud):
    def __init__(self):
        super().__init__(name="closed")

def main():
    model = network(Closed())
    model.fit(*data())

main()
"""
    script(project, code)
    result = command("train.py", "repair=true", *SHORT)
    assert "    keep_float32(model, [\n        'closed',\n    ])\n    model.fit" in patched(project, result)
    assert command("train.py", *SHORT).status == 0


def test_a_builder_gets_a_patch_too(command, project):
    result = command(*CUSTOM, "model.source=net.py:faulty", "repair=true")
    expected = 'set_global_policy("mixed_float16")\n    return network(Loud(name="loud", dtype="float32"))'
    assert expected in patched(project, result, "net.py")


@pytest.mark.parametrize("task", ["audit", "scan"])
def test_a_layer_in_the_pipeline_that_ruins_the_data_is_found_and_pinned(command, project, task):
    script(project, PIPELINE.format(before=EARLY, offset=1013))
    result = command("train.py", f"task={task}", "repair=true", "train.execution=graph")
    (report,) = project.read("report.json")
    assert (result.status, report["policy"]) == (3, "mixed_bfloat16"), result
    assert [(one["where"], one["source"]) for one in report["culprits"]] == [("data", line_with(project, "Rescaling"))]
    assert "The `Normalization`" in report["culprits"][0]["message"]
    assert 'Normalization(dtype="float32")' in patched(project, result)


@pytest.mark.parametrize(("before", "offset"), [(EARLY, 0), ("", 1013)], ids=["harmless", "before the switch"])
def test_a_pipeline_that_does_no_harm_passes(command, project, before, offset):
    script(project, PIPELINE.format(before=before, offset=offset))
    assert command("train.py", *SHORT).status == 0
    findings = project.read("report.json")[0]["findings"]
    assert [one["status"] for one in findings if one["check"] == "input_pipeline"] == ["pass"]


def test_a_training_takes_the_scripts_length_and_callbacks(command, project):
    script(project, f"model = build(){WRITING}")
    result = command("train.py", "task=train", "train.execution=graph")
    assert result.status == 0, result
    assert len(project.read("training.json")[0]["epochs"]) == 3
    assert users_files(project) == ["best.keras", "log.csv", "net.py", "train.py"]


def test_a_training_on_a_pipeline_resumes_in_another_process_without_a_warning(project):
    script(project, PIPELINE.format(before="", offset=0))
    train = ["train.py", "task=train", "train.execution=graph", "monitor.scan=false", "hydra.run.dir=outputs/run"]
    assert project.run(*train).status == 0
    result = project.run(*train, "train.epochs=2", "resume=true")
    assert (result.status, "resuming after epoch 1" in result.out, "have changed" in result.err) == (0, True, False), (
        result
    )


def test_a_sweep_over_the_arguments_follows_the_policy_that_each_sets(command, project):
    script(project, "import sys\nkeras.config.set_dtype_policy(sys.argv[1])\nbuild().fit(*data())")
    result = command("-m", "train.py", "model.argv=[mixed_float16],[mixed_bfloat16]", *SHORT)
    assert result.status == 0, result
    assert [report["policy"] for report in project.read("report.json")] == ["mixed_float16", "mixed_bfloat16"]


def test_the_backend_that_a_script_chooses_is_the_one_audited(project):
    pytest.importorskip("jax")
    (project.folder / "train.py").write_text(
        f"import os\nos.environ['KERAS_BACKEND'] = 'jax'\n{NET}build().fit(*data())"
    )
    result = project.run("train.py", "train.epochs=1", "checks=smoke")
    assert project.read("report.json")[0]["backend"] == "jax", result


def test_a_repaired_scan_writes_the_model(command, project):
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    np.savez(project.folder / "x.npz", x=x)
    scan = ["task=scan", "model=custom", "model.source=net.py:faulty", "dataset=arrays", "dataset.path=x.npz"]
    result = command(*scan, "repair=true", "train.execution=graph")
    assert result.status == 3, result
    namespace = {}
    exec(NET, namespace)
    model = keras.saving.load_model(project.files("model.keras")[0], {"Loud": namespace["Loud"]})
    assert [layer.compute_dtype for layer in model.layers] == ["float16", "float32", "float32"]
    assert np.isfinite(model.predict(x, verbose=0)).all()


def test_a_built_in_model_is_scanned_on_a_folder_of_images(command, project):
    for name, level in ("dark", 20), ("light", 200):
        (project.folder / "photos" / name).mkdir(parents=True)
        for number in range(4):
            pixels = np.full((12 + number, 10, 3), level + number, "uint8")
            keras.utils.save_img(project.folder / "photos" / name / f"{number}.png", pixels, scale=False)
    result = command(
        "task=scan", "model=cnn", "dataset=folder", "dataset.path=photos", "dataset.size=8", "train.execution=graph"
    )
    assert result.status == 0, result
    assert project.read("report.json")[0]["coverage"]["rows"] == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no file"),
        (["net.py", "--rows", "5"], "a script's own go after --"),
        (["model=mlp", "--", "--rows"], "What follows -- is for a script"),
        (["net.py", "dataset=vectors"], "go together"),
        (["net.py"], "never called a model's fit"),
        (["model=custom", "model.source=net.py", "dataset=vectors"], "run the file as a script"),
        (["model=mlp", "dataset=arrays", "dataset.path=table.csv"], "table = pandas.read_csv('table.csv')"),
    ],
)
def test_a_mistake_shows_the_way(command, project, arguments, message):
    (project.folder / "table.csv").write_text("a,label\n1,0\n")
    result = command(*arguments)
    assert (result.status, message in result.err) == (1, True), result
