"""A pre-norm transformer encoder over a sequence of vectors, or over the lines of an image."""

import keras
from keras import layers

from mpexp.data.dataset import Dataset
from mpexp.models.head import finish, row_shape


@keras.saving.register_keras_serializable("mpexp")
class LearnedPositions(layers.Layer):
    """Adds a trained vector to each step of (batch, steps, width)."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        initializer = keras.initializers.RandomNormal(stddev=0.5)
        self.positions = self.add_weight(shape=input_shape[1:], initializer=initializer, name="positions")

    def call(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return inputs + self.positions


def transformer(
    dataset: Dataset,
    optimizer: keras.Optimizer,
    *,
    width: int = 32,
    heads: int = 4,
    blocks: int = 2,
    dropout: float = 0.1,
) -> keras.Model:
    shape = row_shape(dataset, "transformer", (2, 3), "(rows, steps, features) or (rows, height, width, channels)")
    inputs = keras.Input(shape, name="sequence")
    h = inputs if len(shape) == 2 else layers.Reshape((shape[0], shape[1] * shape[2]), name="lines")(inputs)
    h = LearnedPositions(name="positions")(layers.Dense(width, name="project")(h))
    for block in range(1, blocks + 1):
        a = layers.LayerNormalization(name=f"attention_norm_{block}")(h)
        a = layers.MultiHeadAttention(heads, max(width // heads, 1), dropout=dropout, name=f"attention_{block}")(a, a)
        h = layers.Add(name=f"attention_sum_{block}")([h, a])
        f = layers.LayerNormalization(name=f"feed_norm_{block}")(h)
        f = layers.Dense(2 * width, activation="gelu", name=f"feed_up_{block}")(f)
        f = layers.Dropout(dropout, name=f"feed_dropout_{block}")(layers.Dense(width, name=f"feed_down_{block}")(f))
        h = layers.Add(name=f"feed_sum_{block}")([h, f])
    h = layers.GlobalAveragePooling1D(name="pool")(layers.LayerNormalization(name="norm")(h))
    return finish(inputs, h, dataset, optimizer, "transformer")
