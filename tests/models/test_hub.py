"""keras-hub's tasks, unchanged. Run with the Python that `scripts/environment_for hub` prints."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mpexp

keras_hub = pytest.importorskip("keras_hub")
pytestmark = pytest.mark.exhaustive

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "sun", "rain", "wind", "snow"]


def classifier():
    tokenizer = keras_hub.models.BertTokenizer(vocabulary=WORDS)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = keras_hub.models.BertBackbone(len(WORDS), 1, 2, 16, 32, max_sequence_length=8)
    backbone.enable_lora(2)
    model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor)
    model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def sentences():
    texts = [" ".join(row) for row in np.random.default_rng(0).choice(WORDS[5:], (32, 4))]
    labelled = texts, np.array(["sun" in text for text in texts], "int32")
    return {"train": labelled, "validation": labelled}


def test_a_task_with_its_preprocessor_and_lora_is_audited_on_text():
    report = mpexp.audit(classifier, sentences()["train"], epochs=2, batch_size=8)
    assert report.passed, report
    assert report.coverage.rows == 32


def test_it_is_trained_and_resumed_through_its_own_fit(command, project):
    task = ["task=train", "model=custom", f"model.source={__file__}:classifier", f"dataset.source={__file__}:sentences"]
    task += ["train.batch_size=8", "resume=true"]
    for folder, epochs in [("parts", 1), ("parts", 3), ("whole", 3)]:
        result = command(*task, f"train.epochs={epochs}", f"hydra.run.dir=outputs/{folder}")
        assert result.status == 0, result
    *_, parts, whole = project.read("training.json")
    assert parts["epochs"] == whole["epochs"]
    assert keras.saving.load_model(project.files("model.keras")[-1]).predict(["sun rain"], verbose=0).shape == (1, 2)


def test_a_preset_is_scanned():
    def build():
        return keras_hub.models.BertBackbone.from_preset("hf://sentence-transformers/all-MiniLM-L6-v2")

    ids = np.random.default_rng(0).integers(1000, 20000, (8, 12), "int32")
    x = {"token_ids": ids, "padding_mask": np.ones_like(ids), "segment_ids": np.zeros_like(ids)}
    report = mpexp.scan(build, x)
    assert report.passed, report
    assert report.coverage.work_share == 1


def test_the_fine_tuning_example_is_audited_and_trained_and_its_model_loads(command, project):
    shutil.copytree(Path(__file__).parents[2] / "examples/finetune", project.folder, dirs_exist_ok=True)
    rng = np.random.default_rng(0)
    for axis, name in enumerate(("rows", "columns")):
        (project.folder / "photos" / name).mkdir(parents=True)
        for index in range(20):
            stripes = np.broadcast_to(np.expand_dims(rng.integers(256, size=(32, 3)), 1 - axis), (32, 32, 3))
            png = tf.io.encode_png(stripes.astype("uint8")).numpy()
            (project.folder / "photos" / name / f"{index}.png").write_bytes(png)
    photos = ["--config-dir", "conf", "+experiment=photos", "dataset.args.folder=photos", "dataset.args.size=32"]
    audited = command(*photos, "train.epochs=2", "checks=smoke")
    assert audited.status == 0, audited
    trained = command(*photos, "task=train", "train.execution=xla")
    assert (trained.status, "Warning" in trained.err) == (0, False), trained
    (result,) = project.read("training.json")
    assert result["epochs"][-1]["loss"] < result["epochs"][0]["loss"]
    assert "val_accuracy" in result["metrics"]
    model = keras.saving.load_model(project.files("model.keras")[0])
    assert [layer.compute_dtype for layer in model.layers] == ["float32", "bfloat16", "bfloat16", "float32"]
    assert model.predict(np.zeros((1, 32, 32, 3)), verbose=0).shape == (1, 2)


def test_a_published_classifier_is_scanned_on_a_folder_of_digits(command, project, real_data):
    (project.folder / "photos").mkdir()
    for number, digit in enumerate(np.load(real_data / "mnist.npz")["x_test"][:4]):
        keras.utils.save_img(project.folder / "photos" / f"{number}.png", digit[..., None])
    source = "model.source=hf://timm/resnet18.a1_in1k"
    result = command("task=scan", "model=custom", source, "dataset=folder", "dataset.path=photos")
    assert result.status == 0, result
    assert project.read("report.json")[0]["metrics"]["candidate"]["largest_probability_change"] < 0.05
    assert keras.saving.load_model(project.files("model.keras")[0]).backbone.compute_dtype == "float16"


def test_a_published_language_model_is_scanned_as_it_generates(command, project):
    (project.folder / "prompts.txt").write_text("The train to Berlin leaves at\nShe opened the door and saw\n")
    source = "model.source=hf://distilbert/distilgpt2"
    result = command(
        "task=scan", "model=custom", source, "dataset=lines", "dataset.path=prompts.txt", "scan.method=generate"
    )
    assert result.status == 0, result
    assert "of 2 texts from generate" in str(project.read("report.json")[0]["findings"])
    assert project.files("model.keras")
