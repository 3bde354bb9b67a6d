"""A published model, through keras-hub's own loader."""

from typing import Any

import keras
import numpy as np

from mpexp.data.dataset import Dataset
from mpexp.errors import ModelError, summarise

GENERATED_TOKENS = 16
"""A sequence has room for this many tokens beyond the longest text."""


def preset(source: str, dataset: Dataset, task: str | None, arguments: dict[str, Any]) -> keras.Model:
    """`task` names a class in `keras_hub.models`. Without it, the data decides. The `arguments` go to `from_preset`."""
    try:
        import keras_hub
    except ImportError as error:
        raise ModelError(f"model.source={source} needs keras-hub. Install mpexp[hub]. {summarise(error)}") from None
    texts = dataset.train if isinstance(dataset.train, list) and isinstance(dataset.train[0], str) else None
    if task and not hasattr(keras_hub.models, task):
        raise ModelError(f"model.task={task} is no class of keras_hub.models. Try ImageClassifier or CausalLM.")
    failures = []
    for name in [task] if task else _tasks_for(dataset, texts):
        try:
            model = getattr(keras_hub.models, name).from_preset(source, **arguments)
        except (AttributeError, OSError, TypeError, ValueError) as error:
            failures.append(f"\n  {name}: {summarise(error)}")
            continue
        return _for_texts(model, texts) if texts else model
    raise ModelError(
        f"keras-hub cannot load {source}. model.task names another of its classes, and model.args gives that its "
        f"arguments, as in model.task=TextClassifier +model.args.num_classes=2.{''.join(failures)}"
    )


def _tasks_for(dataset: Dataset, texts: list[str] | None) -> list[str]:
    if texts:
        return ["CausalLM", "TextEmbedder"]
    x = dataset.train[0] if isinstance(dataset.train, tuple) else dataset.train
    return ["Backbone"] if isinstance(x, dict) else ["ImageClassifier", "Backbone"]


def _for_texts(model: keras.Model, texts: list[str]) -> keras.Model:
    """Padding to a language model's whole context would take gigabytes of logits for each batch."""
    preprocessor = model.preprocessor
    longest = max(np.size(preprocessor.tokenizer(text)) for text in texts)
    preprocessor.sequence_length = min(preprocessor.sequence_length, longest + GENERATED_TOKENS)
    if hasattr(model, "generate"):
        # Only a greedy text can be compared word by word.
        model.compile(sampler="greedy")
    return model
