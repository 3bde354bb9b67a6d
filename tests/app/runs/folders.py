"""Commands for the model in net.py, and what a user can see of the folder and the store that they leave."""

import json
from pathlib import Path

import keras

from tests.app.project import curve

NET = "tests.app.runs.net"
MODEL = ["model=custom", f"model.source={NET}:build", "train.epochs=3"]
AUDIT = [*MODEL, f"dataset.source={NET}:data", "train.execution=graph"]
TRAIN = ["task=train", *MODEL, f"dataset.source={NET}:data"]
UNSCANNED = [*TRAIN, "monitor.scan=false"]
"""For a test that is not about the final scan, which is most of so short a training's time."""
RESUMED = ["hydra.run.dir=run", "resume=true"]
STOP = [f"+callbacks.stop._target_={NET}.Stop"]
CSV = [
    "+callbacks.csv._target_=keras.callbacks.CSVLogger",
    "+callbacks.csv.filename=${hydra:runtime.output_dir}/log.csv",
]
IN_THE_PROJECT = ["model.source=net.py:build", "dataset.source=net.py:data"]


def spiked(front, step):
    return [f"+model.args.fronts=[{front}]", f"dataset.source={NET}:stream", f"+dataset.args.spike={step}"]


def copy_net(project, *replacements):
    """For a test that edits the user's file. It needs real processes, since one imports a module only once."""
    code = Path(__file__).with_name("net.py").read_text()
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    (project.folder / "net.py").write_text(code)


def training(project, folder="run"):
    return json.loads((project.folder / folder / "training.json").read_text())


def weights(file):
    return keras.saving.load_model(file, compile=False).get_weights()


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def stored(project):
    """Each run of the store, with all its curves."""
    return [
        (run.to_dictionary(), {name: curve(project, run, name) for name in run.data.metrics}) for run in project.runs()
    ]
