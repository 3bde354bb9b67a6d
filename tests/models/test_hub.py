"""keras-hub's tasks, unchanged. Run with the Python that `scripts/environment_for hub` prints."""

import keras
import numpy as np
import pytest

import mpexp

keras_hub = pytest.importorskip("keras_hub")
pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "sun", "rain", "wind", "snow"]


def test_a_task_with_its_preprocessor_and_lora_is_audited_on_text():
    def build():
        tokenizer = keras_hub.models.BertTokenizer(vocabulary=WORDS)
        preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
        backbone = keras_hub.models.BertBackbone(len(WORDS), 1, 2, 16, 32, max_sequence_length=8)
        backbone.enable_lora(2)
        model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor)
        model.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    texts = [" ".join(row) for row in np.random.default_rng(0).choice(WORDS[5:], (32, 4))]
    report = mpexp.audit(build, (texts, np.array(["sun" in text for text in texts], "int32")), epochs=2, batch_size=8)
    assert report.passed, report
    assert report.coverage.rows == 32


def test_a_preset_is_scanned():
    def build():
        return keras_hub.models.BertBackbone.from_preset("hf://sentence-transformers/all-MiniLM-L6-v2")

    ids = np.random.default_rng(0).integers(1000, 20000, (8, 12), "int32")
    x = {"token_ids": ids, "padding_mask": np.ones_like(ids), "segment_ids": np.zeros_like(ids)}
    report = mpexp.scan(build, x)
    assert report.passed, report
    assert report.coverage.work_share == 1
