"""What the command costs from start to exit: on ten times the layers, and with the defaults beside another checkout.

    python scripts/benchmark_command.py depth [--layers 50]
    python scripts/benchmark_command.py default --beside FOLDER [--repeats 3]

Each run is a whole process in an empty folder. The plain side of `depth` is this file run with `fit`: one training
under the same policy with Keras's defaults, and so without XLA on TensorFlow on a CPU.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from processes import SCRIPTS, Cost, measure

HERE = Path(__file__).resolve()
POLICY, EPOCHS = "mixed_float16", 2


def build(depth):
    import keras
    from keras import layers

    inputs = hidden = keras.Input((8,))
    for _ in range(depth // 2):
        branch = layers.Dense(8, "tanh", kernel_initializer=keras.initializers.RandomNormal(0, 0.02))
        hidden = layers.Add()([hidden, branch(hidden)])
    model = keras.Model(inputs, layers.Dense(3, "softmax", dtype="float32")(hidden))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def data():
    import numpy as np

    x = np.random.default_rng(0).normal(0, 1, (448, 8))
    y = np.abs(x[:, :3]).argmax(axis=1)
    return {"train": (x[:320], y[:320]), "validation": (x[320:], y[320:])}


def fit(depth):
    import keras

    keras.config.set_dtype_policy(POLICY)
    model, parts = build(depth), data()
    model.fit(*parts["train"], validation_data=parts["validation"], epochs=EPOCHS, verbose=0)


def in_a_new_folder(*command, **options) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        return measure(folder, *command, **options)


def show_depth(layers):
    sources = ["model=custom", f"model.source={HERE}:build", f"dataset.source={HERE}:data"]
    audits = []
    for depth in (layers, 10 * layers):
        overrides = [*sources, f"policy={POLICY}", f"train.epochs={EPOCHS}", f"+model.args.depth={depth}"]
        audit = in_a_new_folder("-m", "mpexp", *overrides)
        plain = in_a_new_folder(str(HERE), "fit", f"--layers={depth}")
        for name, cost in (("an audit", audit), ("a fit", plain)):
            print(f"{depth} layers, {name}: {cost.cpu_seconds:.0f} CPU s and {cost.mebibytes:,.0f} MiB", flush=True)
        audits.append(audit)
    print(f"Ten times the layers take {audits[1].cpu_seconds / audits[0].cpu_seconds:.1f}x the CPU time.")
    print(f"The deep audit takes {audit.mebibytes / plain.mebibytes:.2f}x the memory of its fit.")


def show_default(beside, repeats):
    command, ratios = ("-m", "mpexp", "policy=mixed_bfloat16"), []
    for _ in range(repeats):
        theirs, ours = (in_a_new_folder(*command, checkout=one).cpu_seconds for one in (beside, SCRIPTS.parent))
        print(f"{ours:.1f} CPU s against {theirs:.1f}", flush=True)
        ratios.append(ours / theirs)
    print(f"This checkout takes {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["depth", "default", "fit"])
    parser.add_argument("--layers", type=int, default=50)
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.what == "fit":
        fit(arguments.layers)
    elif arguments.what == "depth":
        show_depth(arguments.layers)
    elif arguments.beside and (arguments.beside / "mpexp").is_dir():
        show_default(arguments.beside.resolve(), arguments.repeats)
    else:
        parser.error("--beside must name another checkout of mpexp")


if __name__ == "__main__":
    main()
