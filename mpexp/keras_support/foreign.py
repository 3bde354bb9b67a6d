"""The lines that bring a module of another framework into Keras."""

from typing import Any

import keras

TORCH = """Wrap a torch.nn.Module in a Keras model, and use the torch backend:
  def build():
      inputs = keras.Input(shape_of_one_row)
      return keras.Model(inputs, keras.layers.TorchModuleWrapper(MyModule())(inputs))"""
FLAX = """Wrap a Flax module in a Keras model, and use the jax backend:
  def build():
      inputs = keras.Input(shape_of_one_row)
      return keras.Model(inputs, keras.layers.FlaxLayer(MyModule())(inputs))"""


def way_in(thing: Any) -> str:
    """Gives no text for anything else."""
    kinds = [] if isinstance(thing, keras.Layer) else type(thing).__mro__
    packages = {kind.__module__.partition(".")[0] for kind in kinds if kind.__name__ == "Module"}
    return TORCH if "torch" in packages else FLAX if "flax" in packages else ""
