import keras
import pytest
from keras import ops


@pytest.fixture(autouse=True)
def float32_policy():
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    yield
    keras.config.set_dtype_policy(before)


@pytest.fixture
def differentiate():
    """Runs a layer eagerly with the given weights, and returns its output and its gradients in float32."""

    def run(layer, features, others, weights, incoming, **options):
        others = [ops.convert_to_tensor(other) for other in others]
        values = [ops.convert_to_tensor(value) for value in (features, *weights)]
        if not layer.built:
            layer.build([features.shape, *(tuple(other.shape) for other in others)] if others else features.shape)
        state = [ops.convert_to_tensor(variable) for variable in layer.non_trainable_variables]

        def forward(features, *weights):
            inputs = [features, *others] if others else features
            return ops.cast(layer.stateless_call(list(weights), state, inputs, **options)[0], "float32")

        if keras.backend.backend() == "jax":
            import jax

            output, pull_back = jax.vjp(forward, *values)
            gradients = pull_back(incoming)
        elif keras.backend.backend() == "torch":
            import torch

            output = forward(*(value.requires_grad_() for value in values))
            gradients = torch.autograd.grad(output, values, torch.tensor(incoming))
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                tape.watch(values)
                output = forward(*values)
            gradients = tape.gradient(output, values, tf.constant(incoming))
        return [ops.convert_to_numpy(ops.cast(value, "float32")) for value in (output, *gradients)]

    return run
