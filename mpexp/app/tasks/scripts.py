"""A job whose model and data come from a script."""

from dataclasses import replace
from typing import Any

import keras

from mpexp.app.config.fingerprint import digest, files_digest
from mpexp.app.config.request import Request
from mpexp.app.tasks.metrics import adding_metrics
from mpexp.backend import Device, select_device
from mpexp.data.dataset import Dataset
from mpexp.data.splits import is_stream
from mpexp.reports import messages
from mpexp.script import arguments
from mpexp.script.calls import Call
from mpexp.script.programs import ScriptProgram
from mpexp.script.running import Script
from mpexp.settings import Policy
from mpexp.subject.isolation import isolated
from mpexp.subject.scripted import layers_in_the_pipeline

_SETTINGS: dict[str, dict[str, Any]] = {}
_UNUSED_RUN: dict[str, ScriptProgram] = {}
"""The latest run that was made to learn the settings. A job in this process takes it for its first."""


def settings_of(request: Request, is_sweep: bool) -> dict[str, Any]:
    """Gives the values that the script has for mpexp's keys."""
    config = request.config
    key = digest(request.section("model", "task", "scan"), files_digest(request))
    if not is_sweep or key not in _SETTINGS:
        # A sweep's jobs may run on other machines than the one that plans it.
        device = select_device("auto" if is_sweep and config.device == "gpu" else config.device)
        program = first_run(request, device)
        _UNUSED_RUN.clear()
        _UNUSED_RUN[_key_of_a_run(request, device)] = program
        _SETTINGS[key] = _settings(program, config.task)
    return _SETTINGS[key]


def first_run(request: Request, device: Device) -> ScriptProgram:
    program = _UNUSED_RUN.pop(_key_of_a_run(request, device), None)
    if program is None:
        config = request.config
        of_a_scan = dict.fromkeys(("fit", "evaluate", "predict", config.scan.method))
        # Hydra would take a `${` in an argument for an interpolation of its own.
        script = Script(**{key: value for key, value in request.resolved["model"].items() if key != "_target_"})
        program = ScriptProgram(script, [*of_a_scan] if config.task == "scan" else ["fit"], config.seed)
        # This loads TensorFlow, whose tf.data a script may use on any backend, so that each run can seed it.
        keras.utils.set_random_seed(config.seed)
        with isolated(device, lambda: "float32"), adding_metrics(request, weighted=False):
            program.run_first()
    for name in arguments.ignored_arguments(program.call):
        messages.warn_once(f"The script's argument {name} has no effect: mpexp makes its own call.")
    return program


def data_of(request: Request, call: Call) -> Dataset:
    """A training takes all of it."""
    dataset, train = request.call("dataset", call), request.config.train
    if request.config.task == "train":
        return dataset
    dataset = arguments.bounded(dataset, call, train.batch_size, train.steps_per_epoch or arguments.MOST_BATCHES)
    unrun = arguments.unrun_callbacks(call) if request.config.task == "audit" else []
    return replace(dataset, unexamined=(*dataset.unexamined, *unrun))


def announce_training(program: ScriptProgram, policy: Policy) -> None:
    """A training has no baseline, so it could not tell if the policy ruined its data."""
    messages.say(f"Training as in {program.place}.")
    kinds = dict.fromkeys(type(layer).__name__ for layer in layers_in_the_pipeline(program.first.model, program.called))
    if kinds and policy.name != "float32":
        messages.warn_once(
            f"The layers of the input pipeline ({', '.join(kinds)}) run in float32 here, and not as {policy.name} "
            "would have them. An audit tells whether that matters."
        )


def _settings(program: ScriptProgram, task: str) -> dict[str, Any]:
    given = program.call.arguments
    settings: dict[str, Any] = {}
    is_in_rows = not is_stream(given.get("x"))
    if program.policy and task != "diagnose":
        settings["policy"] = program.policy
    if "batch_size" in given and is_in_rows:
        settings["train.batch_size"] = int(given["batch_size"])
    if task == "train":
        settings["train.epochs"] = int(given.get("epochs", 1) - given.get("initial_epoch", 0))
    if task == "train" and not given.get("shuffle", True) and is_in_rows:
        settings["train.shuffle"] = False
    return settings


def _key_of_a_run(request: Request, device: Device) -> str:
    metrics = {key: value for key, value in request.compared.items() if key.startswith("train.metrics")}
    return digest(request.section("model", "task", "scan", "seed"), metrics, files_digest(request), device.name)
