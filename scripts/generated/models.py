"""A healthy recipe is drawn with its data, heads and optimizer.

Every task is easy enough to learn in a few dozen steps, so that a model which learns nothing stands out. Every target
is noisy, so that no loss nears zero, where a ratio of two would mean nothing.
"""

import numpy as np
from keras import layers, losses, metrics, optimizers
from numpy.random import Generator

from .bodies import BODIES, VOCABULARY
from .draws import between, chance, pick
from .recipes import BATCH_SIZE, Block, Head, Part, Recipe, Stage, part

FACTORS = 3
ROW_SHAPES = {
    "dense": ((6,), (12,)),
    "residual": ((6,), (12,)),
    "convolution_1d": ((8, 4), (12, 6)),
    "convolution_2d": ((6, 6, 3), (8, 8, 3)),
    "recurrent": ((6, 4), (8, 6)),
    "attention": ((6, 4), (10, 6)),
}


def measurements(random: Generator, latent: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns channels of about zero mean and unit variance, each a mixture of the latent factors."""
    channels = shape[-1]
    mixture = np.linalg.qr(random.normal(size=(channels, FACTORS)))[0].T * np.sqrt(channels / FACTORS)
    signal = (latent @ mixture).reshape(len(latent), *[1] * (len(shape) - 1), channels)
    noise = 0.1 if len(shape) == 1 else 0.3
    return signal + random.normal(0, noise, (len(latent), *shape))


def tokens(random: Generator, latent: np.ndarray) -> np.ndarray:
    """Returns nine tokens a row, each of which names one factor and its rough level."""
    factors = np.arange(9) % FACTORS
    levels = VOCABULARY // FACTORS
    readings = latent[:, factors] + random.normal(0, 0.2, (len(latent), len(factors)))
    return (np.digitize(readings, np.linspace(-1.2, 1.2, levels - 1)) + levels * factors).astype("int32")


def normalization(inputs: np.ndarray, dtype: str | None = None) -> Stage:
    columns = inputs.reshape(-1, inputs.shape[-1]).astype("float64")
    mean = columns.mean(axis=0).round(4).tolist()
    variance = columns.var(axis=0).round(4).tolist()
    return Stage("normalize", part(layers.Normalization, mean=mean, variance=variance, dtype=dtype))


def in_units(random: Generator, values: np.ndarray) -> tuple[np.ndarray, tuple[Stage, ...]]:
    """Returns the values at a drawn scale, and the stages that a careful user would put first for that scale."""
    units = pick(random, ("plain", "plain", "bytes", "columns", "large"))
    if units == "bytes":
        rescale = Stage("rescale", part(layers.Rescaling, scale=1 / 40, offset=-3.2))
        return np.clip(128 + 40 * values, 0, 255).round(), (rescale,)
    if units == "columns":
        inputs = (values + random.uniform(-2, 2)) * 10 ** random.uniform(-1, 1.3, values.shape[-1])
        return inputs, (normalization(inputs),)
    if units == "large":
        inputs = (values + between(random, 1, 300)) * between(random, 100, 1e5)
        # These values do not fit half precision until they are normalized.
        return inputs, (normalization(inputs, "float32"),)
    return values * between(random, 0.3, 2), ()


def noisy_score(random: Generator, latent: np.ndarray) -> np.ndarray:
    direction = random.normal(size=(FACTORS, 1))
    return latent @ direction / np.linalg.norm(direction) + random.normal(0, 0.25, (len(latent), 1))


def head_stage(random: Generator, name: str, units: int, activation: str | None = None) -> Stage:
    return Stage(name, part(layers.Dense, units=units, activation=activation, dtype=pick(random, ("float32", None))))


def regression(random: Generator, name: str, latent: np.ndarray) -> Head:
    columns = [noisy_score(random, latent) for _ in range(random.integers(1, 3))]
    targets = np.concatenate(columns, axis=1) * between(random, 0.5, 2)
    loss = pick(random, (losses.MeanSquaredError, losses.MeanAbsoluteError, losses.Huber, losses.LogCosh))
    metric = pick(random, (metrics.MeanAbsoluteError, metrics.RootMeanSquaredError))
    measured = pick(random, ((), (part(metric),)))
    return Head(head_stage(random, name, len(columns)), part(loss), measured, targets.astype("float32"))


def binary(random: Generator, name: str, latent: np.ndarray) -> Head:
    targets = (noisy_score(random, latent) > 0).astype("float32")
    logits = chance(random, 0.5)
    accuracy = part(metrics.BinaryAccuracy, threshold=0.0 if logits else 0.5)
    measured = pick(random, ((), (accuracy,), (part(metrics.AUC, from_logits=logits),)))
    stage = head_stage(random, name, 1, None if logits else "sigmoid")
    return Head(stage, part(losses.BinaryCrossentropy, from_logits=logits), measured, targets)


def multiclass(random: Generator, name: str, latent: np.ndarray) -> Head:
    classes = pick(random, (3, 4, 6))
    scores = np.concatenate([latent, -latent], axis=1)[:, :classes]
    labels = np.argmax(scores + random.normal(0, 0.2, scores.shape), axis=1)
    logits = chance(random, 0.5)
    stage = head_stage(random, name, classes, None if logits else "softmax")
    if chance(random, 0.5):
        loss = part(losses.SparseCategoricalCrossentropy, from_logits=logits)
        measured = pick(random, ((), (part(metrics.SparseCategoricalAccuracy),)))
        return Head(stage, loss, measured, labels.astype("int32"))
    loss = part(losses.CategoricalCrossentropy, from_logits=logits, label_smoothing=pick(random, (0.0, 0.05)))
    measured = pick(random, ((), (part(metrics.CategoricalAccuracy),)))
    return Head(stage, loss, measured, np.eye(classes, dtype="float32")[labels])


def draw_optimizer(random: Generator) -> Part:
    rate = between(random, 6e-3, 1.5e-2)
    clipping = pick(random, ({}, {}, {}, {"clipnorm": 1.0}, {"global_clipnorm": 2.0}))
    choices = (
        part(optimizers.Adam, learning_rate=rate, **clipping),
        part(optimizers.AdamW, learning_rate=rate, weight_decay=0.01, **clipping),
        part(optimizers.Nadam, learning_rate=rate, **clipping),
        part(optimizers.Adamax, learning_rate=2 * rate, **clipping),
        part(optimizers.RMSprop, learning_rate=rate / 2, **clipping),
        part(optimizers.Adagrad, learning_rate=8 * rate, initial_accumulator_value=0.01, **clipping),
        part(optimizers.SGD, learning_rate=4 * rate, momentum=0.8, nesterov=chance(random, 0.5), **clipping),
    )
    return pick(random, choices)


def healthy_recipe(random: Generator) -> Recipe:
    family = pick(random, list(BODIES))
    policy = "mixed_float16" if chance(random, 0.6) else "mixed_bfloat16"
    rows = pick(random, (128, 192, 256))
    epochs = pick(random, (40, 48, 64)) * BATCH_SIZE // rows
    width = pick(random, (16, 24))
    latent = random.normal(size=(rows, FACTORS))
    if family == "embedding":
        inputs = tokens(random, latent)
        entry: tuple[Stage, ...] = ()
    else:
        inputs, entry = in_units(random, measurements(random, latent, pick(random, ROW_SHAPES[family])))
        inputs = inputs.astype("float32")
    body = BODIES[family](random, width)
    names = ("head", "second_head") if chance(random, 0.2) else ("head",)
    heads = [pick(random, (regression, binary, multiclass))(random, name, latent) for name in names]
    return Recipe(
        family=family,
        policy=policy,
        epochs=epochs,
        width=width,
        entry=Block(entry, inputs.ndim),
        body=tuple(body),
        heads=tuple(heads),
        optimizer=draw_optimizer(random),
        inputs=inputs,
        latent=latent,
    )
