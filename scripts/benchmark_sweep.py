"""A sweep of 3 policies x 10 seeds on `mlp`, whole process, beside a plain Hydra, Keras and MLflow script.

    python scripts/benchmark_sweep.py [--seeds 10] [--repeats 3]

The plain script is this file run with `plain`. It trains the same model on the same data, logs the same per-step
values in batches, validates only at the end, and audits nothing. Both start in an empty folder, so both create their
store.
"""

import argparse
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from processes import Cost, measure

POLICIES = "policy=float32,mixed_float16,mixed_bfloat16"


def plain_job(config) -> None:
    import keras
    import mlflow
    import tensorflow as tf
    from mlflow.entities import Metric

    from mpexp.data.synthetic import vectors
    from mpexp.models.mlp import mlp

    class Logged(keras.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                predicted = self(x, training=True)
                loss = self.compute_loss(x, y, predicted)
                scaled = self.optimizer.scale_loss(loss)
            scale = self.optimizer.scale_loss(tf.constant(1.0))
            gradients = tape.gradient(scaled, self.trainable_weights)
            self.optimizer.apply(gradients, self.trainable_weights)
            self.compute_metrics(x, y, predicted)
            norms = [tf.norm(gradient) / scale for gradient in gradients]
            logs = {
                f"grad_norm/{weight.path}": norm for weight, norm in zip(self.trainable_weights, norms, strict=True)
            }
            total = tf.norm(norms)
            skipped = tf.cast(~tf.math.is_finite(total), "float32")
            return {"loss": loss, "grad_norm": total, "loss_scale": scale, "skipped_steps": skipped, **logs}

    keras.backend.clear_session()
    keras.utils.set_random_seed(config.seed)
    keras.config.set_dtype_policy(config.policy)
    data = vectors(seed=0)
    network = mlp(data, keras.optimizers.Adam())
    model = Logged(network.input, network.output)
    model.compile(keras.optimizers.Adam(), network.loss, metrics=["accuracy"])
    points = []

    def record(batch, logs):
        now, step = int(time.time() * 1000), len(points) // len(logs)
        points.extend(Metric(key, float(value), now, step) for key, value in logs.items())

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    with mlflow.start_run() as run:
        mlflow.log_params(dict(config))
        recorder = keras.callbacks.LambdaCallback(on_train_batch_end=record)
        model.fit(*data.train, epochs=8, batch_size=32, verbose=0, callbacks=[recorder])
        mlflow.MlflowClient().log_batch(run.info.run_id, points)
        scores = model.evaluate(*data.validation, batch_size=32, verbose=0, return_dict=True)
        mlflow.log_metrics({f"val_{name}": value for name, value in scores.items()})


def plain() -> None:
    import hydra
    from hydra.core.config_store import ConfigStore

    ConfigStore.instance().store("config", {"policy": "float32", "seed": 0})
    hydra.main(None, "config", "1.3")(plain_job)()


def measure_sweep(command: list[str]) -> tuple[Cost, int]:
    """Gives its cost, and the number of per-step values that reached the store."""
    with tempfile.TemporaryDirectory() as folder:
        cost = measure(folder, *command)
        with closing(sqlite3.connect(Path(folder, "mlflow.db"))) as store:
            of_steps = "key IN ('loss', 'loss_scale', 'skipped_steps') OR key LIKE 'grad_norm%'"
            return cost, store.execute(f"SELECT count(*) FROM metrics WHERE {of_steps}").fetchone()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    grid = ["-m", POLICIES, f"seed=range({arguments.seeds})"]
    commands = {"plain": [str(Path(__file__).resolve()), "plain", *grid], "mpexp": ["-m", "mpexp", *grid, "model=mlp"]}
    ratios = []
    for _ in range(arguments.repeats):
        results = {name: measure_sweep(command) for name, command in commands.items()}
        for name, (cost, values) in results.items():
            times = f"{cost.seconds:6.1f} s  {cost.cpu_seconds:6.1f} s of CPU"
            print(f"{name}  {times}  {values:,} per-step values", flush=True)
        if results["plain"][1] != results["mpexp"][1]:
            sys.exit("The two did not log the same number of values, so their times cannot be compared.")
        ratios.append(results["mpexp"][0].seconds / results["plain"][0].seconds)
    print(f"mpexp takes {statistics.median(ratios):.2f}x the plain script ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    if sys.argv[1:2] == ["plain"]:
        del sys.argv[1]
        plain()
    else:
        main()
