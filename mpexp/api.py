"""`mpexp.audit`, `mpexp.scan` and `mpexp.diagnose`, without Hydra, MLflow or result files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from mpexp.auditing.incidents import diagnose_incident
from mpexp.auditing.procedure import run_audit
from mpexp.backend import select_device
from mpexp.checks import Check
from mpexp.checks.check import select
from mpexp.data.splits import as_dataset
from mpexp.errors import MpexpError
from mpexp.keras_support.building import Builder, Source, builder_of, require_builder
from mpexp.report import Report
from mpexp.reports.messages import ProgressBar
from mpexp.settings import Policy, PolicySource, Training, chosen_execution, require_seconds
from mpexp.subject.keras_subject import KerasSubject
from mpexp.watching.incident import Incident


def audit(
    build: Source,
    data: Any,
    policy: PolicySource = "mixed_float16",
    *,
    seed: int = 0,
    epochs: int = 8,
    batch_size: int = 32,
    repair: bool = False,
    validation_data: Any = None,
    keep_float32: Sequence[str] = (),
    loss_scale: str | float = "auto",
    checks: str | Sequence[str | Check] = "standard",
    execution: str = "auto",
    device: str = "auto",
    loss: Any = None,
    optimizer: str | keras.Optimizer = "adam",
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    class_weight: dict[int, float] | None = None,
    progress: bool = True,
    keep_bfloat16: Sequence[str] = (),
    memory: bool = False,
    search_seconds: float | None = None,
    module: str | None = None,
) -> Report:
    """Trains `build()` in float32 and under `policy`, and reports whether the policy is safe, and if not, why.

    `build` is a Keras model, which is copied and left as it is; a function that takes no arguments and returns a new
    one; or the path of a `.keras` file, whose custom layers `module` defines. A model that is not compiled gets `loss`
    and a copy of `optimizer`. `data` is what `fit` takes, `(train, validation)`, or a dict with those two keys.
    `policy` is a name, or a recipe of your own as a YAML file or a dict.
    `checks` takes the command line's names, and callables. `progress` shows only in a terminal or a notebook. `memory`
    adds XLA's analysis of the step's memory on TensorFlow, which compiles it once more. `search_seconds` bounds the
    search for a culprit or a repair.
    Raises `MpexpError` for unusable data, and for a model that does not run even in float32.
    """
    builder = builder_of(build, module)
    require_seconds("search_seconds", search_seconds)
    selected = select(checks)
    precision = Policy.of(policy, loss_scale, keep_float32, keep_bfloat16)

    def compiled() -> keras.Model:
        model = builder()
        if isinstance(model, keras.Model) and not model.compiled and loss is not None:
            fresh = optimizer if isinstance(optimizer, str) else type(optimizer).from_config(optimizer.get_config())
            model.compile(fresh, loss)
        return model

    training = Training(seed, epochs, batch_size, chosen_execution("execution", execution))
    dataset = as_dataset(
        data,
        validation=validation_data,
        steps_per_epoch=steps_per_epoch,
        validation_steps=validation_steps,
        class_weight=class_weight,
    )
    trainer = KerasSubject(compiled, dataset, training, select_device(device))
    with ProgressBar(f"audit of {precision.name}", animate=progress, log_stages=False) as bar:
        return run_audit(trainer, precision, selected, repair, bar, memory=memory, search_seconds=search_seconds)


def scan(
    build: Source,
    data: Any,
    policy: PolicySource = "mixed_float16",
    *,
    seed: int = 0,
    batch_size: int = 32,
    repair: bool = False,
    keep_float32: Sequence[str] = (),
    checks: str | Sequence[str | Check] = "standard",
    execution: str = "auto",
    device: str = "auto",
    steps: int | None = None,
    progress: bool = True,
    keep_bfloat16: Sequence[str] = (),
    search_seconds: float | None = None,
    method: str = "predict",
    module: str | None = None,
) -> Report:
    """Reports whether `build()`, with the weights that it comes with, predicts every row under `policy` as in float32.

    Nothing is trained, so it needs no labels and no `compile`. `steps` limits the batches, as in `predict`. `method`
    names another method that takes a batch, such as `generate`. The other arguments are `audit`'s.
    """
    builder = builder_of(build, module, compiled=False)
    require_seconds("search_seconds", search_seconds)
    selected = select(checks)
    precision = Policy.of(policy, "auto", keep_float32, keep_bfloat16)
    training = Training(seed, 1, batch_size, chosen_execution("execution", execution))
    dataset = as_dataset(data, steps_per_epoch=steps)
    trainer = KerasSubject(builder, dataset, training, select_device(device), trains=False, method=method)
    with ProgressBar(f"scan of {precision.name}", animate=progress, log_stages=False) as bar:
        return run_audit(trainer, precision, selected, repair, bar, search_seconds=search_seconds, serving=True)


def diagnose(
    build: Builder,
    incident: str | os.PathLike[str] | None,
    *,
    repair: bool = True,
    device: str = "auto",
    progress: bool = True,
    search_seconds: float | None = None,
) -> Report:
    """Replays the step that a `PrecisionMonitor` saved, in float32 and under the run's policy, and names the cause.

    `build` is the run's builder. The verdict is `fail` with a culprit, or `error` where the precision is not the cause.
    """
    require_builder(build)
    require_seconds("search_seconds", search_seconds)
    if incident is None:
        raise MpexpError("There is no incident to diagnose: no step went wrong, or the monitor had no incident_dir.")
    saved = Incident.load(Path(incident).expanduser())
    with ProgressBar(f"diagnosis of step {saved.step:,}", animate=progress, log_stages=False) as bar:
        return diagnose_incident(build, saved, select_device(device), repair, bar, search_seconds)
