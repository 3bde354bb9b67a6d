"""A script runs up to its call, and no further."""

import atexit
import os
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from mpexp.errors import ModelError
from mpexp.keras_support.building import Construction
from mpexp.parts.edits import Patch
from mpexp.script import arguments
from mpexp.script.programs import ScriptProgram
from mpexp.script.running import Script
from mpexp.settings import Policy

START = """\
import keras
import numpy as np

def network():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="hidden")])
    model.compile("sgd", "mse")
    return model

x = np.arange(20.0).reshape(10, 2)
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def program(code, argv=(), call=1, methods=("fit",), seed=0, start=START):
        Path("train.py").write_text(start + code)
        found = ScriptProgram(Script("train.py", argv, call), methods, seed)
        found.run_first()
        return found

    yield program
    sys.modules.pop("neighbour", None)


def files_here():
    return sorted(file.name for file in Path().iterdir())


def built(found, policy="mixed_float16"):
    return Construction(Policy(policy)).run(found.build)


def test_nothing_after_the_call_runs_and_the_process_is_as_it_was(program, capsys):
    hooks, argv = atexit._ncallbacks(), list(sys.argv)
    code = """
import atexit, os, sys
atexit.register(open, "at_exit", "w")
os.environ["OF_THE_SCRIPT"] = "1"
print("noise")
if __name__ == "__main__":
    try:
        os.chdir("..")
        network().fit(x, x, int(sys.argv[1]))
    except:
        open(__file__ + ".caught", "w")
    finally:
        open(__file__ + ".finally", "w")
    open(__file__ + ".after", "w")
"""
    assert program(code, [5]).call.arguments["batch_size"] == 5
    assert files_here() == ["train.py"]
    assert (atexit._ncallbacks(), sys.argv, os.environ.get("OF_THE_SCRIPT")) == (hooks, argv, None)
    assert capsys.readouterr().out == ""


def test_its_own_errors_are_still_caught_by_its_own_handlers(program):
    code = (
        "try:\n    1 / 0\nexcept ZeroDivisionError:\n    size = 3\nfinally:\n    size += 1\nnetwork().fit(x, x, size)"
    )
    assert program(code).call.arguments["batch_size"] == 4


def test_a_neighbour_that_makes_the_model_at_import_runs_again(program):
    Path("neighbour.py").write_text(f"{START}model = network()")
    found = program("from neighbour import model\nmodel.fit(x, x)")
    assert built(found).layers[0].compute_dtype == "float16"
    assert found.call.model.layers[0].compute_dtype == "float32"
    assert files_here() == ["neighbour.py", "train.py"]


def test_a_fit_of_the_models_own_is_the_one_that_stops(program):
    code = """
class Own(keras.Sequential):
    def fit(self, rows, *args, **kwargs):
        return super().fit(2 * rows, *args, **kwargs)

Own([keras.layers.Dense(2)]).fit(x, x, 5, epochs=3)
"""
    given = program(code).call.arguments
    assert (given["x"].max(), given["batch_size"], given["epochs"]) == (19, 5, 3)


def test_a_later_call_is_reached_by_running_the_earlier_ones(program):
    code = "model = network()\nmodel.fit(x, x, validation_data=(x, x))\nmodel.predict(x[:3])\nmodel.evaluate(x, x)"
    found = program(code, call=2, methods=("fit", "evaluate", "predict"))
    assert (found.place, int(found.call.model.optimizer.iterations)) == ("call 2, of predict at train.py:12", 1)


@pytest.mark.parametrize(
    ("code", "call", "message"),
    [
        ("network()", 1, r"(?s)never called a model's fit.*def train_step"),
        (
            "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('data')\nparser.parse_args()",
            1,
            "(?s)status 2.*required: data",
        ),
        ("raise SystemExit('no data here')", 1, "exited with 'no data here'"),
        ("open('missing.csv')", 1, r"(?s)raised in float32.*FileNotFoundError"),
        ("def (", 1, "SyntaxError"),
        ("network().fit(x, x)", 2, "makes only 1 of the calls"),
    ],
)
def test_a_script_that_does_not_get_there_is_explained(program, code, call, message):
    with pytest.raises(ModelError, match=message):
        program(code, call=call)


def test_each_seed_has_its_own_weights_although_the_script_sets_one(program):
    code = "keras.utils.set_random_seed(42)\nnetwork().fit(x, x)"
    kernels = [program(code, seed=seed).call.model.get_weights()[0] for seed in (0, 0, 1)]
    assert np.array_equal(kernels[0], kernels[1]) and not np.array_equal(kernels[0], kernels[2])


SWITCHES = {
    "none": ("", None),
    "its own": ("keras.mixed_precision.set_global_policy('mixed_bfloat16')", "mixed_bfloat16"),
    "by keyword": ("from keras.config import set_dtype_policy as use\nuse(policy='bfloat16')", "bfloat16"),
    "float32": ("keras.config.set_dtype_policy('float32')", None),
    "a cleared session": ("keras.layers.Dense(1)\nkeras.backend.clear_session()", None),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_the_audited_policy_holds_and_the_patch_switches_it_on(program, name):
    code, own = SWITCHES[name]
    found = program(f"{code}\nnetwork().fit(x, x)\n")
    assert (found.policy, found.call.model.layers[0].compute_dtype) == (own, "float32")
    assert built(found).layers[0].compute_dtype == "float16"
    with found.patched(Patch.of(found.switch_to("mixed_float16"))):
        assert built(found, "mixed_bfloat16").layers[0].compute_dtype == "float16"
    assert keras.config.dtype_policy().name == "float32"


def test_what_a_script_makes_before_its_own_switch_stays_float32(program):
    code = """early = keras.layers.Dense(2)
keras.config.set_dtype_policy("mixed_bfloat16")
keras.Sequential([early, keras.layers.Dense(2)]).fit(x, x)"""
    assert [layer.compute_dtype for layer in built(program(code)).layers] == ["float32", "float16"]


def test_validation_split_holds_out_the_rows_that_fit_does(program):
    call = program("network().fit({'a': x}, x[:, 0], sample_weight=x[:, 1], validation_split=0.25)").call
    dataset = arguments.dataset_of(call)
    assert [part[1].tolist() for part in (dataset.train, dataset.validation)] == [[*range(0, 14, 2)], [14, 16, 18]]
    assert dataset.validation[2].tolist() == [15, 17, 19]


def test_a_part_of_a_large_dataset_keeps_its_extremes_and_is_named(program):
    call = program("x = np.zeros((1000, 2))\nx[777] = 9\nnetwork().fit(x, x)").call
    part = arguments.bounded(arguments.dataset_of(call), call, 2)
    assert (len(part.train[0]), part.train[0].max()) == (128, 9)
    assert part.unexamined[0].reason.startswith("128 of the 1,000 rows")


def test_only_callbacks_that_write_nothing_run_in_an_audit(program):
    code = """
class Uploading(keras.callbacks.EarlyStopping): ...
network().fit(x, x, callbacks=[keras.callbacks.CSVLogger("log.csv"), keras.callbacks.EarlyStopping(), Uploading()])
"""
    call = program(code).call
    assert list(map(type, arguments.steering_callbacks(call))) == [keras.callbacks.EarlyStopping]
    assert [one.where for one in arguments.unrun_callbacks(call)] == ["Uploading"]
