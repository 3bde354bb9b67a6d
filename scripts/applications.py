"""Audits ResNet50 and MobileNetV2 under both mixed policies, and MobileNetV2 with a fault planted deep inside.

    python scripts/applications.py MNIST.npz [--rows 128] [--epochs 3] [NAME ...]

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

PLANTED_IN = "block_9_expand_relu"
AUDITS = (
    ("MobileNetV2", "mixed_bfloat16", True),
    *((name, policy, False) for name in ("MobileNetV2", "ResNet50") for policy in ("mixed_float16", "mixed_bfloat16")),
)


class ShiftedRelu(keras.layers.Layer):
    """ReLU in exact arithmetic. Half precision keeps few of its digits beside the shift, and nothing turns to NaN."""

    def call(self, x):
        return ops.maximum(x + 200.0, 200.0) - 200.0


def digits(path: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = mnist(path=path, rows=rows).train
    return np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, axis=-1), labels


def application(name: str, planted: bool = False, float32_head: bool = False) -> keras.Model:
    """Keras makes its softmax head in half precision."""
    model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=10)
    if float32_head:
        model.layers[-1].dtype_policy = "float32"
    if planted:
        model = keras.models.clone_model(
            model, clone_function=lambda layer: ShiftedRelu(name=PLANTED_IN) if layer.name == PLANTED_IN else layer
        )
    model.compile(keras.optimizers.Adam(), "sparse_categorical_crossentropy")
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist")
    parser.add_argument("names", nargs="*", default=["MobileNetV2", "ResNet50"])
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    data, wrong = digits(args.mnist, args.rows), 0
    for name, policy, planted in AUDITS:
        if name in args.names:
            start = time.perf_counter()
            report = mpexp.audit(partial(application, name, planted), data, policy, epochs=args.epochs)
            blamed = [culprit.where for culprit in report.culprits]
            right = blamed == [PLANTED_IN] if planted else report.passed
            wrong += not right
            title = f"{name}{' with a planted fault' * planted}: {'right' if right else 'WRONG'}"
            print(f"{title} [{time.perf_counter() - start:.0f} s]", report, "", sep="\n")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
