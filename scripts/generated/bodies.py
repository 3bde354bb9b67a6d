"""Healthy bodies are drawn from Keras's stock layers. Each ends in `width` features a row."""

from collections.abc import Callable

from keras import layers
from numpy.random import Generator

from .draws import chance, pick
from .recipes import Block, Part, Stage, part

ACTIVATIONS = ("relu", "relu", "gelu", "silu", "tanh", "elu", "selu", "leaky_relu", "softplus", "mish", "hard_silu")
VOCABULARY = 18


def weighted(random: Generator, kind: type, **options: object) -> Part:
    """Draws an initializer and a regularizer for a layer that has a kernel."""
    initializer = pick(random, ("glorot_uniform", "glorot_uniform", "he_normal", "lecun_normal"))
    regularizer = None
    if chance(random, 0.25):
        name, argument = pick(random, (("L1", "l1"), ("L2", "l2")))
        regularizer = {"class_name": name, "config": {argument: pick(random, (1e-5, 1e-4))}}
    return part(kind, kernel_initializer=initializer, kernel_regularizer=regularizer, **options)


def finish(random: Generator, name: str) -> list[Stage]:
    """Draws an activation, with or without a normalization before it and noise after it."""
    stages = []
    if chance(random, 0.5):
        norms = (
            part(layers.BatchNormalization, momentum=pick(random, (0.8, 0.9))),
            part(layers.LayerNormalization, epsilon=pick(random, (1e-3, 1e-5, 1e-6))),
            part(layers.GroupNormalization, groups=pick(random, (1, 2, 4))),
        )
        stages.append(Stage(f"{name}_norm", pick(random, norms)))
    stages.append(Stage(f"{name}_activation", part(layers.Activation, activation=pick(random, ACTIVATIONS))))
    if chance(random, 0.25):
        noises = (
            part(layers.Dropout, rate=pick(random, (0.05, 0.1, 0.2))),
            part(layers.GaussianNoise, stddev=0.05),
            part(layers.GaussianDropout, rate=0.05),
        )
        stages.append(Stage(f"{name}_noise", pick(random, noises)))
    return stages


def dense_block(random: Generator, name: str, width: int, rank: int = 2) -> Block:
    return Block((Stage(name, weighted(random, layers.Dense, units=width)), *finish(random, name)), rank)


def residual_block(random: Generator, name: str, width: int) -> Block:
    inner = dense_block(random, f"{name}_inner", width)
    outer = Stage(f"{name}_outer", weighted(random, layers.Dense, units=width))
    return Block((*inner.stages, outer, Stage(f"{name}_add", part(layers.Add), "skip")), 2)


def convolution_block(random: Generator, name: str, width: int, rank: int) -> Block:
    kind = layers.Conv1D if rank == 3 else layers.Conv2D
    layer = weighted(random, kind, filters=width, kernel_size=3, padding=pick(random, ("same", "valid")))
    return Block((Stage(name, layer), *finish(random, name)), rank)


def attention_block(random: Generator, width: int) -> Block:
    dropout = pick(random, (0.0, 0.0, 0.1))
    layer = part(layers.MultiHeadAttention, num_heads=pick(random, (1, 2)), key_dim=width // 2, dropout=dropout)
    stages = [Stage("attention", layer, "self"), Stage("attention_add", part(layers.Add), "skip")]
    if chance(random, 0.7):
        stages.append(Stage("attention_norm", part(layers.LayerNormalization)))
    return Block(tuple(stages), 3)


def pooling_block(random: Generator, width: int, rank: int) -> Block:
    if rank == 3:
        whole = (layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D)
        local = (layers.AveragePooling1D, layers.MaxPooling1D)
    else:
        whole = (layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D)
        local = (layers.AveragePooling2D, layers.MaxPooling2D)
    if chance(random, 0.65):
        return Block((Stage("pool", part(pick(random, whole))),), 2)
    pool = Stage("pool", part(pick(random, local), pool_size=2))
    flatten = Stage("flatten", part(layers.Flatten))
    return Block((pool, flatten, *dense_block(random, "summary", width).stages), 2)


def dense(random: Generator, width: int) -> list[Block]:
    return [dense_block(random, f"hidden{index}", width) for index in range(random.integers(1, 4))]


def residual(random: Generator, width: int) -> list[Block]:
    blocks = [residual_block(random, f"residual{index}", width) for index in range(random.integers(1, 3))]
    return [dense_block(random, "stem", width), *blocks]


def convolutional(random: Generator, width: int, rank: int) -> list[Block]:
    blocks = [convolution_block(random, f"convolution{index}", width, rank) for index in range(random.integers(1, 3))]
    return [*blocks, pooling_block(random, width, rank)]


def convolution_1d(random: Generator, width: int) -> list[Block]:
    return convolutional(random, width, 3)


def convolution_2d(random: Generator, width: int) -> list[Block]:
    return convolutional(random, width, 4)


def recurrent(random: Generator, width: int) -> list[Block]:
    layer = part(pick(random, (layers.SimpleRNN, layers.GRU, layers.LSTM)), units=width)
    return [dense_block(random, "stem", width, 3), Block((Stage("recurrent", layer),), 2)]


def attention(random: Generator, width: int) -> list[Block]:
    return [dense_block(random, "stem", width, 3), attention_block(random, width), pooling_block(random, width, 3)]


def embedding(random: Generator, width: int) -> list[Block]:
    initializer = pick(random, ("uniform", "glorot_uniform", "he_normal"))
    table = part(layers.Embedding, input_dim=VOCABULARY, output_dim=width, embeddings_initializer=initializer)
    mixers = (
        attention_block(random, width),
        convolution_block(random, "mixer", width, 3),
        dense_block(random, "mixer", width, 3),
    )
    return [Block((Stage("embedding", table),), 3), pick(random, mixers), pooling_block(random, width, 3)]


BODIES: dict[str, Callable[[Generator, int], list[Block]]] = {
    body.__name__: body for body in (dense, residual, convolution_1d, convolution_2d, recurrent, attention, embedding)
}
