"""Audits ResNet50 and MobileNetV2 under both mixed policies, and each with a fault planted deep inside.

    python scripts/applications.py MNIST.npz [--rows 256] [--epochs 4] [NAME ...]

The networks have no pretrained weights, and learn digits padded to 32 x 32. Exits 1 on any wrong answer.
"""

import argparse
import os
import sys
import time
from functools import partial

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from keras import ops

import mpexp
from mpexp.data.mnist import mnist

PLANTED_IN = {"ResNet50": "conv4_block3_2_relu", "MobileNetV2": "block_9_expand_relu"}


class ShiftedRelu(keras.layers.Layer):
    """ReLU in exact arithmetic. Half precision keeps few of its digits beside the shift, and nothing turns to NaN."""

    def call(self, x):
        return ops.maximum(x + 200.0, 200.0) - 200.0


def digits(path: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = mnist(path=path, rows=rows).train
    return np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, axis=-1), labels


def application(name: str, planted: bool = False) -> keras.Model:
    """As Keras makes it, with its half-precision softmax head."""
    model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=10)
    if planted:
        faulty = PLANTED_IN[name]
        model = keras.models.clone_model(
            model, clone_function=lambda layer: ShiftedRelu(name=faulty) if layer.name == faulty else layer
        )
    model.compile(keras.optimizers.Adam(), "sparse_categorical_crossentropy")
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist")
    parser.add_argument("names", nargs="*", default=list(PLANTED_IN))
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    data, wrong = digits(args.mnist, args.rows), 0
    for name in args.names:
        for policy, planted in (("mixed_float16", False), ("mixed_bfloat16", False), ("mixed_bfloat16", True)):
            start = time.perf_counter()
            report = mpexp.audit(partial(application, name, planted), data, policy, epochs=args.epochs)
            blamed = [culprit.where for culprit in report.culprits]
            right = blamed == [PLANTED_IN[name]] if planted else report.passed
            wrong += not right
            title = f"{name}{' with a planted fault' * planted}: {'right' if right else 'WRONG'}"
            print(f"{title} [{time.perf_counter() - start:.0f} s]", report, "", sep="\n")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
