"""Buffered writes to MLflow. A store that fails delays or loses the logging, and never stops the job."""

import hashlib
import json
import math
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from mpexp.errors import MpexpError
from mpexp.tracking import address
from mpexp.tracking.database import Point, insert_history, last_steps
from mpexp.tracking.models import TrainedModel
from mpexp.tracking.redaction import redacted
from mpexp.tracking.store import Store, find_run, reason

FLUSH_SECONDS = 5.0
RETRY_SECONDS = 30.0
BATCH = 1000
"""The most metric values that MLflow takes at once."""
LONGEST_VALUE = 5000
LONGEST = 250
LONGEST_DIGEST = 36
UNSAFE = re.compile(r"[^/\w.\- ]")
RUN_NAME, FAILED = "mlflow.runName", "FAIL "
ORIGIN = ("mlflow.source.", "mlflow.user", RUN_NAME)
"""The tags that a run keeps when it is continued."""
CHANGED = "changed."
"""Begins the tag that holds a param's new value, since MLflow refuses to change a param."""


@dataclass(frozen=True)
class Artifact:
    name: str
    source: Path | bytes
    folder: str | None = None
    """The folder among the run's artifacts that the file goes to."""


class TrackedRun:
    """One MLflow run. Nothing is sent until its tracker flushes, and what fails to go is kept for the next time."""

    def __init__(
        self,
        store: Store,
        name: str,
        params: Mapping[str, str],
        tags: Mapping[str, str],
        run_id: str | None = None,
    ) -> None:
        self.name = name[:250]
        self.id: str | None = None
        """The run's id in MLflow, which is None until the store has answered."""
        self.status: str | None = None
        self._store = store
        self._wanted_id = run_id
        self._resumed = False
        self._outdated_tags: tuple[str, ...] = ()
        self._started = _now()
        self._params = dict(params)
        self._tags = dict(tags)
        self._metrics: list[Point] = []
        self._datasets: list[tuple[str, str, str, str]] = []
        self._files: list[Artifact] = []
        self._model: TrainedModel | None = None
        self._is_given = False
        self._has_failed = False
        self._stored_params: dict[str, str] = {}
        self._stored_steps: dict[str, int] = {}
        self._changed: set[str] = set()
        self._latest: dict[str, Point] = {}
        self._results: dict[str, float] = {}
        self._closed = False

    def resume(self, run_id: str, without_tags: Iterable[str] = ()) -> None:
        """Call while the tracker is held. It goes on in that run, and drops the points of a curve that the run has."""
        self._wanted_id, self._resumed, self._outdated_tags = run_id, True, tuple(without_tags)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Logs the metrics at `step`.

        Without a step they are results: they supersede a resumed run's, and end a curve of the same name.
        """
        if step is None:
            self._results.update({safe_key(name): float(value) for name, value in metrics.items()})
            return
        # A NumPy integer step would be stored as a blob.
        now, step = _now(), int(step)
        self._metrics.extend(Point(safe_key(name), float(value), now, step) for name, value in metrics.items())

    def set_params(self, params: Mapping[str, str]) -> None:
        """A param that the store holds with another value keeps it, and the new one becomes the tag `changed.NAME`."""
        self._params.update(params)

    def log_dataset(self, name: str, digest: str, source: str, context: str) -> None:
        """`source` is a path or `file.py:function`, and `context` is `training` or `validation`.

        A run holds each pair of name and digest once, so two contexts must differ in one of them.
        """
        self._datasets.append((name, digest, source, context))

    def set_tags(self, tags: Mapping[str, str | None]) -> None:
        self._tags.update({name: value for name, value in tags.items() if value is not None})

    def attach(self, file: Path, folder: str | None = None) -> None:
        self._files.append(Artifact(file.name, file, folder))

    def attach_content(self, name: str, content: bytes) -> None:
        self._files.append(Artifact(name, content))

    def log_model(self, file: Path, step: int, backend: str) -> None:
        self._model = TrainedModel(file, step, backend)

    def mark_failed(self) -> None:
        """The list of runs then shows the verdict in the run's name. A run that the user gave keeps its name."""
        self._has_failed = True

    def unsent_points(self) -> list[Point]:
        return list(self._metrics)

    def end(self, status: str) -> None:
        """Ends the run as `FINISHED`, `FAILED` or `KILLED`. The first call decides."""
        self.status = self.status or status

    def unsent(self) -> list[str]:
        parts = {
            "the run itself": self.id is None,
            f"{len(self._metrics) + len(self._results):,} metric values": self._metrics or self._results,
            "params and tags": self._params or self._tags,
            "datasets": self._datasets,
            ", ".join(file.name for file in self._files): self._files,
            "the logged model": self._model,
            "the final status": self.status and not self._closed,
        }
        return [name for name, pending in parts.items() if pending]

    def sends(self) -> list[Callable[[], None]]:
        """Gives the writes, in order.

        Each fails alone. The status is last, so that a finished run is a complete one.
        """
        return [
            self._open,
            self._send_metrics,
            self._send_results,
            self._send_datasets,
            *(partial(self._send_file, file) for file in self._files),
            self._send_model,
            self._send_labels,
            self._send_status,
        ]

    def _open(self) -> None:
        if self.id is not None:
            return
        run = find_run(self._store.client, self._wanted_id) if self._wanted_id else None
        if run and run.info.lifecycle_stage == "active" and run.info.experiment_id == self._store.experiment_id:
            self._continue(run)
        else:
            tags = {safe_key(name): _text(value) for name, value in self._tags.items()}
            run = self._store.client.create_run(self._store.experiment_id, self._started, tags, _text(self.name))
            self.id, self._tags = run.info.run_id, {}

    def _continue(self, run: Any) -> None:
        self._store.client.update_run(run.info.run_id, "RUNNING")
        if self._resumed:
            self._stored_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
            file = address.sqlite_file(self._store.uri)
            if file:
                self._stored_steps |= last_steps(file, run.info.run_id)
        for name in run.data.tags.keys() & self._outdated_tags:
            self._store.client.delete_tag(run.info.run_id, name)
        kept = {name for name in run.data.tags if name.startswith(ORIGIN)}
        self._tags = {name: value for name, value in self._tags.items() if name not in kept}
        self._changed = {name for name in run.data.tags if name.startswith(CHANGED)}
        self._is_given = run.info.run_name.removeprefix(FAILED) != _text(self.name)
        if not self._is_given:
            self._tags[RUN_NAME] = self.name  # An earlier verdict no longer holds.
        self.id, self._stored_params = run.info.run_id, dict(run.data.params)

    def _send_metrics(self) -> None:
        from mlflow.entities import Metric

        stored = self._stored_steps
        self._latest.update({one.key: one for one in self._metrics if one.step >= stored.get(one.key, -math.inf)})
        if stored:
            self._metrics = [one for one in self._metrics if one.step > stored.get(one.key, -math.inf)]
        if self.id and self._metrics:
            file = address.sqlite_file(self._store.uri)
            if file:
                self._metrics = insert_history(file, self.id, self._metrics)
        while self.id and self._metrics:
            self._store.client.log_batch(self.id, metrics=[Metric(*point) for point in self._metrics[:BATCH]])
            del self._metrics[:BATCH]

    def _send_results(self) -> None:
        from mlflow.entities import Metric

        if not (self.id and self._results):
            return
        points = []
        for key, value in self._results.items():
            # MLflow shows the value at the highest step, and of several there the one with the latest time.
            last = self._latest.get(key, Point(key, math.nan, 0, self._stored_steps.get(key, 0)))
            if value != last.value:
                points.append(Point(key, value, max(_now(), last.timestamp + 1), last.step))
        self._store.client.log_batch(self.id, metrics=[Metric(*point) for point in points])
        self._latest.update({point.key: point for point in points})
        self._results = {}

    def _send_datasets(self) -> None:
        if self.id and self._datasets:
            self._store.client.log_inputs(self.id, [_dataset_input(*dataset) for dataset in self._datasets])
            self._datasets = []

    def _send_file(self, file: Artifact) -> None:
        if self.id is None:
            return
        if isinstance(file.source, Path):
            self._store.client.log_artifact(self.id, str(file.source), file.folder)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                copy = Path(scratch, file.name)
                copy.write_bytes(file.source)
                self._store.client.log_artifact(self.id, str(copy), file.folder)
        self._files.remove(file)

    def _send_model(self) -> None:
        if self.id and self._model:
            self._model.log(self._store, self.id)
            self._model = None

    def _send_labels(self) -> None:
        from mlflow.entities import Param, RunTag

        if self.id and self._has_failed and not self._is_given:
            self._tags[RUN_NAME], self._has_failed = (FAILED + self.name)[:LONGEST], False
        if self.id and (self._params or self._tags):
            params = {safe_key(name): _text(value) for name, value in self._params.items()}
            new = {key: value for key, value in params.items() if key not in self._stored_params}
            changed = {
                CHANGED + key: value
                for key, value in params.items()
                if self._stored_params.get(key, value) != value or CHANGED + key in self._changed
            }
            tags = [RunTag(safe_key(name), _text(value)) for name, value in (self._tags | changed).items()]
            self._store.client.log_batch(self.id, params=[Param(*param) for param in new.items()], tags=tags)
            self._stored_params |= new
            self._changed.update(changed)
            self._params, self._tags = {}, {}

    def _send_status(self) -> None:
        if self.id and self.status and not self._closed:
            self._store.client.set_terminated(self.id, self.status)
            self._closed = True


class Tracker:
    """The runs of one job. A tracker that is `held` sends nothing until it is released."""

    def __init__(self, store: Store, tags: Mapping[str, str], *, held: bool = False) -> None:
        self.store = store
        self._held = held
        self._tags = tags
        self._runs: list[TrackedRun] = []
        self._due = 0.0
        self._failure: Exception | None = None

    def start(
        self,
        name: str,
        params: Mapping[str, str],
        tags: Mapping[str, str],
        run_id: str | None = None,
    ) -> TrackedRun:
        """Starts a run.

        With `run_id` it goes on in that run, which keeps its name and origin. If the experiment has no such run, or it
        was deleted, a new one is made.
        """
        run = TrackedRun(self.store, name, params, {**self._tags, **tags}, run_id)
        self._runs.append(run)
        self.flush()
        return run

    def release(self) -> None:
        self._held = False

    def tick(self) -> None:
        """Flushes if it is time to. Cheap enough to call at every step."""
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        """Sends everything, unless the store failed a moment ago."""
        if self._failure is None or time.monotonic() >= self._due:
            self._send()

    def close(self, status: str) -> str | None:
        """Ends the open runs with `status` and makes a last attempt. Returns what was not logged, in words."""
        for run in self._runs:
            run.end(status)
        try:
            self._send()
        except KeyboardInterrupt:
            # A signal that lands in the last flush must not leave the runs open.
            self._send()
            raise
        lost = [f"  {run.name}: {'; '.join(run.unsent())}" for run in self._runs if run.unsent()]
        if not lost or self._failure is None:
            return None
        return "\n".join([f"The tracking store {self.store.name} failed: {reason(self._failure)}. Not logged:", *lost])

    def _send(self) -> None:
        if self._held:
            return
        doubtful, self._failure = self._failure is not None, None
        for send in [send for run in self._runs for send in run.sends()]:
            if doubtful and not self._answers():
                break
            try:
                doubtful = False
                send()
            except Exception as error:
                # One refused write, such as an artifact on a full disk, must not cost the run its status.
                doubtful, self._failure = True, error
        self._due = time.monotonic() + (RETRY_SECONDS if self._failure else FLUSH_SECONDS)

    def _answers(self) -> bool:
        try:
            address.probe(self.store.uri)
        except (OSError, MpexpError) as error:
            self._failure = error
            return False
        return True


def _now() -> int:
    return int(time.time() * 1000)


def _text(value: Any) -> str:
    return redacted(str(value)).encode(errors="backslashreplace").decode()[:LONGEST_VALUE]


def _dataset_input(name: str, digest: str, source: str, context: str) -> Any:
    from mlflow.entities import Dataset, DatasetInput, InputTag

    # The UI parses the source as JSON. This is the form of MLflow's own local source.
    dataset = Dataset(_text(name)[:500], digest[:LONGEST_DIGEST], "local", json.dumps({"uri": _text(source)}))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])


@lru_cache(maxsize=16384)
def safe_key(name: str) -> str:
    """Gives `name` if MLflow takes it, else a readable likeness that ends in its hash, so that no two names collide."""
    parts = UNSAFE.sub("_", name).split("/")
    # A key must also be a normalised relative path.
    key = "/".join(part if part.strip(".") else "_" for part in parts)
    if key.startswith(".."):
        key = f"_{key}"
    if key == name and len(key) <= LONGEST:
        return key
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    if len(key) > LONGEST - 13:
        key = f"{key[:140]}---{key[-90:]}"
    return f"{key}-{digest}"
