"""A job's data: loaded alike in every job, and known by its fingerprint."""

import random
from functools import cache
from typing import Any

import keras
import numpy as np
from omegaconf import OmegaConf

from mpexp.app.config.fingerprint import digest
from mpexp.app.config.targets import bind
from mpexp.app.tasks import scripts
from mpexp.app.tasks.job import Job
from mpexp.data.dataset import Dataset
from mpexp.errors import DataError
from mpexp.keras_support import internals
from mpexp.parts.sources import load_function
from mpexp.tracking import history
from mpexp.tracking.tracker import TrackedRun
from mpexp.training.batches import Batch
from mpexp.training.streams import fingerprint

SEED_IT = "Seed the data function, as in np.random.default_rng(0), or have it read files that do not change."


def load_dataset(job: Job) -> Dataset:
    """Python's and NumPy's global generators start from the same state in every job."""
    job.begin("loading data", None)
    request = job.request
    if request.is_of_script:
        job.script = scripts.first_run(request, job.device)
        return scripts.data_of(request, job.script.call)
    options = request.resolved["dataset"]
    python, numpy = _state_after_import(options["_target_"], str(options.get("source", "")))
    make = bind("dataset", request.composed.dataset)
    with internals.sparing_tensorflow():
        keras.utils.set_random_seed(request.config.seed)
    random.setstate(python)
    np.random.set_state(numpy)
    dataset = make()
    if not isinstance(dataset, Dataset):
        raise DataError(f"dataset._target_ returned a {type(dataset).__name__}. Return Dataset(train=(x, y)).")
    return dataset


@cache
def _state_after_import(target: str, source: str) -> tuple[Any, Any]:
    """Gives the states of Python's and NumPy's generators once the dataset's module is imported.

    A module may seed them, or draw its data, when it is imported, which happens once in a process.
    """
    with internals.sparing_tensorflow():
        keras.utils.set_random_seed(0)
    bind("dataset", OmegaConf.create({"_target_": target}))
    if target == "mpexp.data.custom.custom":
        load_function(source)
    return random.getstate(), np.random.get_state()


def fingerprints(dataset: Dataset, train: list[Batch], validation: list[Batch]) -> dict[str, str]:
    """Gives a fingerprint of each part of the data, under MLflow's name for it.

    The batches are those that were read.
    """
    parts = {"training": (dataset.train, train), "validation": (dataset.validation, validation)}
    return {context: fingerprint(data, read) for context, (data, read) in parts.items() if data is not None}


def log_data(job: Job, run: TrackedRun, prints: dict[str, str]) -> None:
    params = job.request.params
    source = params.get("dataset.source") or params.get("dataset.path", "null")
    source = params["model.source"] if job.request.is_of_script else source
    name = params.get("dataset", "custom") if source == "null" else source
    for context, value in prints.items():
        suffix = "" if context == "training" else f" ({context})"
        run.log_dataset(name + suffix, value, params["dataset._target_"] if source == "null" else source, context)


def unlike_others(job: Job, prints: dict[str, str]) -> str | None:
    """Logs the data. Returns a complaint if a job of the same sweep got other data from the same settings."""
    log_data(job, job.run, prints)
    request, whole = job.request, digest(prints)
    job.run.set_tags({history.FINGERPRINT: whole})
    if job.launch.sweep_id is None:
        return None
    sizes = request.config.train.batch_size, request.config.train.steps_per_epoch
    key = digest(job.launch.sweep_id, request.section("dataset", "seed", "backend"), sizes, job.conditions)
    # Written before it is searched for, so that of two jobs that run at once, one sees the other.
    job.run.set_tags({history.DATA_KEY: key})
    job.tracker.flush()
    other = history.other_data(job.launch.store, key, whole)
    if other:
        job.run.set_tags({history.DATA_KEY: ""})  # Its data must not stop a resumed sweep.
        return (
            f"This job's data differs from that of {other}, although their dataset settings and seed are the same, "
            f"so their results cannot be compared. {SEED_IT}"
        )
    return None
