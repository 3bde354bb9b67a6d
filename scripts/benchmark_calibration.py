"""A whole calibration of the GRU, beside a test that rebuilds the layer for each trial.

    python scripts/benchmark_calibration.py [--trials 3000] [--rebuilds 30]

Both sides draw the same inputs and compare the output and every gradient with the same float64 reference. The
calibration's time also covers its compilation, the trials that set the tolerance and the planted bugs, and is divided
by the validating trials alone. The rebuilding side runs eagerly, which is its fastest mode, and is timed warm.
KERAS_BACKEND picks the backend. Exits 1 under the target.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from keras import ops

from mpexp import backend
from mpexp.calibration.operators.recurrent import Gru
from mpexp.calibration.trials import TrialBatch
from mpexp.formats.floats import format_of
from mpexp.testing import assert_close, calibrate

TARGET = 50
WEIGHTS = ("kernel", "recurrent_kernel", "bias")


def rebuilt_trial(seed: int) -> None:
    operator = Gru()
    trial = TrialBatch(operator, format_of("float32"), [seed])
    names = ("x", "state", *WEIGHTS)
    layer = operator.layer()
    layer.build(operator.shape)

    def forward(values: list) -> tuple:
        x, state, *weights = values
        with keras.StatelessScope(list(zip(layer.weights, weights, strict=True))):
            output = layer(x, initial_state=[state])
        return ops.sum(output * trial.incoming[0].astype(np.float32)), output

    values = [ops.convert_to_tensor(trial.arrays[name][0], "float32") for name in names]
    output, gradients = backend.active().differentiate(forward, values)
    results = {"output": output, **{f"gradient/{name}": one for name, one in zip(names, gradients, strict=True)}}
    assert_close(results, {name: values[0] for name, values in trial.reference.items()}, rtol=1e-5, atol=1e-5)


def timed(work: Callable[[], object], trials: int) -> np.ndarray:
    """Milliseconds a trial, on the clock and on the CPU."""
    start = np.array([time.perf_counter(), time.process_time()])
    work()
    return (np.array([time.perf_counter(), time.process_time()]) - start) * 1000 / trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=3000)
    parser.add_argument("--rebuilds", type=int, default=30)
    arguments = parser.parse_args()

    def calibration() -> None:
        result = calibrate("gru", "float32", trials=arguments.trials)
        assert result.passed, result

    rebuilt_trial(0)
    rebuilding = timed(lambda: [rebuilt_trial(seed) for seed in range(arguments.rebuilds)], arguments.rebuilds)
    ours = timed(calibration, arguments.trials)
    print(f"{keras.backend.backend()}, {backend.select_device().name}, {os.cpu_count()} cores")
    print(f"{'ms a trial':<28}{'clock':>10}{'CPU':>10}")
    rows = {f"rebuilding, {arguments.rebuilds} trials": rebuilding, f"calibrate, {arguments.trials} trials": ours}
    for name, (clock, cpu) in {**rows, f"speed-up (target {TARGET})": rebuilding / ours}.items():
        print(f"{name:<28}{clock:>10.2f}{cpu:>10.2f}")
    return int(rebuilding[0] / ours[0] < TARGET)


if __name__ == "__main__":
    sys.exit(main())
