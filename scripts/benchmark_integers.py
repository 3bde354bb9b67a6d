"""Scans pretrained keras-hub models under int8 and int4, and confirms the harm with plain Keras.

    $(scripts/environment_for hub) scripts/benchmark_integers.py TEXT [--models minilm distilgpt2] [--modes int8 int4]

TEXT is any English prose, of which the first sentences are the data. The plain side calls `quantize` itself, once on
the whole model and once as the repair prints it, and measures with NumPy alone.
"""

import argparse
import io
import os
import re
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import keras_hub
import numpy as np
from scipy.special import log_softmax

import mpexp

SENTENCES, TOKENS, BATCH_SIZE = 64, 32, 8
PRESETS = {
    "minilm": (keras_hub.models.TextEmbedder, "hf://sentence-transformers/all-MiniLM-L6-v2"),
    "distilgpt2": (keras_hub.models.CausalLM, "hf://distilbert/distilgpt2"),
}


def sentences_of(file):
    sentences = re.split(r"(?<=\.) ", " ".join(Path(file).read_text(encoding="utf-8").split()))
    return [sentence for sentence in sentences if len(sentence) > 60][:SENTENCES]


def build(name):
    task, preset = PRESETS[name]
    return task.from_preset(preset, preprocessor=None)


def tokens(name, sentences):
    """A language model's data has the next tokens as labels, and weights that mark the padding."""
    task, preset = PRESETS[name]
    preprocessor = task.from_preset(preset, load_weights=False).preprocessor
    preprocessor.sequence_length = TOKENS
    return keras.tree.map_structure(np.asarray, preprocessor(sentences))


def outputs(model, data):
    return model.predict(data[0] if isinstance(data, tuple) else data, batch_size=BATCH_SIZE, verbose=0)


def harm(exact, found, data):
    if not isinstance(data, tuple):
        return f"median cosine with float32 {np.median((exact * found).sum(axis=-1)):.4f}"
    labels, counted = data[1], data[2].astype(bool)
    exact, found = exact[counted], found[counted]
    before, after = (
        np.exp(-np.take_along_axis(log_softmax(logits, -1), labels[counted][:, None], -1).mean())
        for logits in (exact, found)
    )
    changed = np.mean(exact.argmax(-1) != found.argmax(-1))
    return f"perplexity {after:.1f} against {before:.1f}, another top token in {changed:.1%} with the near ties"


def saved_size(model):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.keras")
        model.save(file)
        return f"{file.stat().st_size / 2**20:.0f} MiB"


def quantized(name, lines):
    model = build(name)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        exec("\n".join(lines), {"model": model})
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--models", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--modes", nargs="+", choices=["int8", "int4"], default=["int8", "int4"])
    parser.add_argument("--pages", type=Path, help="save each report in a folder under this one")
    arguments = parser.parse_args()
    for name in arguments.models:
        data, wide = tokens(name, sentences_of(arguments.text)), build(name)
        exact = outputs(wide, data)
        print(f"== {name} in float32: {saved_size(wide)}")
        for mode in arguments.modes:
            start = time.perf_counter()
            report = mpexp.scan(partial(build, name), data, mode, batch_size=BATCH_SIZE, repair=True)
            print(f"\n== {name} under {mode}, in {time.perf_counter() - start:.0f} s\n{report}")
            if arguments.pages:
                report.save(arguments.pages / f"{name}_{mode}")
            forms = {"whole": [f"model.quantize({mode!r})"]}
            if report.repair and report.repair.verified:
                forms["repaired"] = report.repair.advice
            for form, lines in forms.items():
                model = quantized(name, lines)
                print(f"Plain Keras, {form}: {saved_size(model)}, {harm(exact, outputs(model, data), data)}")


if __name__ == "__main__":
    main()
