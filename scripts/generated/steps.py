"""A correct `train_step` is written by hand for each backend, as Keras's guides do it, with `scale_loss`."""

from typing import Any

import keras


class OwnStep(keras.Model):
    def record(self, loss: Any, x: Any, y: Any, predictions: Any) -> dict[str, Any]:
        """Updates the mean loss and the compiled metrics, and returns their values."""
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(loss, sample_weight=keras.ops.shape(x)[0])
        return self.compute_metrics(x, y, predictions)


class TensorFlowStep(OwnStep):
    def train_step(self, data: Any) -> dict[str, Any]:
        import tensorflow as tf

        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            predictions = self(x, training=True)
            loss = self.compute_loss(x, y, predictions, sample_weight)
            scaled_loss = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled_loss, self.trainable_variables)
        self.optimizer.apply(gradients, self.trainable_variables)
        return self.record(loss, x, y, predictions)


class TorchStep(OwnStep):
    def train_step(self, data: Any) -> dict[str, Any]:
        import torch

        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        self.zero_grad()
        predictions = self(x, training=True)
        loss = self.compute_loss(x, y, predictions, sample_weight)
        self.optimizer.scale_loss(loss).backward()
        gradients = [variable.value.grad for variable in self.trainable_variables]
        with torch.no_grad():
            self.optimizer.apply(gradients, self.trainable_variables)
            return self.record(loss, x, y, predictions)


class JaxStep(OwnStep):
    def train_step(self, state: tuple, data: Any) -> tuple[dict[str, Any], tuple]:
        import jax

        trainable, non_trainable, optimizer_state, metric_state = state
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def objective(weights: list) -> tuple[Any, tuple]:
            # Given the optimizer's state, Keras passes the loss through `scale_loss` at the live scale.
            return self.compute_loss_and_updates(
                weights,
                non_trainable,
                metric_state,
                x,
                y,
                sample_weight,
                training=True,
                optimizer_variables=optimizer_state,
            )

        gradients, (loss, predictions, new_non_trainable, new_metrics) = jax.grad(objective, has_aux=True)(trainable)
        new_trainable, new_optimizer_state = self.optimizer.stateless_apply(optimizer_state, gradients, trainable)
        with keras.StatelessScope(list(zip(self.metrics_variables, new_metrics, strict=True))) as scope:
            logs = self.record(loss, x, y, predictions)
        new_metrics = [scope.get_current_value(variable) for variable in self.metrics_variables]
        return logs, (new_trainable, new_non_trainable, new_optimizer_state, new_metrics)


STEPS = {"tensorflow": TensorFlowStep, "jax": JaxStep, "torch": TorchStep}
