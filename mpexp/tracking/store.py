"""An MLflow experiment that is known to be usable."""

import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mpexp.errors import MpexpError
from mpexp.tracking import address, database

BESIDE_DATABASE = "mpexp.artifacts_beside_database"
"""Tags an experiment whose artifacts move with the project folder."""


@dataclass(frozen=True)
class Store:
    """Small and picklable, so that a launcher can hand it to its workers."""

    uri: str
    experiment_id: str
    notes: tuple[str, ...] = ()
    """What the user should know about how it was opened."""

    @property
    def client(self) -> Any:
        return _client(self.uri)

    @property
    def name(self) -> str:
        return _name(self.uri)

    def how_to_view(self) -> str:
        # Without the query the UI opens on its GenAI page, which lists no runs.
        page = f"/#/experiments/{self.experiment_id}/runs?workflowType=machine_learning"
        uri = address.redacted(self.uri)
        if uri.startswith("http"):
            return uri.rstrip("/") + page
        # A bare `mlflow ui` prefers an old-style folder store to the database, and then refuses it.
        bare = address.sqlite_file(uri) == Path.cwd() / "mlflow.db" and not any(Path("mlruns").glob("*/meta.yaml"))
        command = "mlflow ui" if bare else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
        return f"{command}, then http://127.0.0.1:5000{page}"


def open_store(configured_uri: str | None, experiment_name: str, *, create: bool = True) -> Store:
    """`create=False` is for reading: a store or an experiment that does not exist is then an error."""
    uri = address.resolve(configured_uri)
    try:
        address.probe(uri)
    except OSError as error:
        raise MpexpError(
            f"The tracking server {_name(uri)} is unreachable: {error}. Start it, correct tracking.uri or "
            "MLFLOW_TRACKING_URI, or log locally with tracking.uri=sqlite:///mlflow.db."
        ) from None
    try:
        return _open(uri, experiment_name, create)
    except MpexpError:
        raise
    except Exception as error:
        raise MpexpError(
            f"The tracking store {_name(uri)} cannot be used: {reason(error)}. "
            "Put that right, or name another store with tracking.uri=sqlite:///path/to/mlflow.db."
        ) from None


def reason(error: BaseException) -> str:
    """The first line of the innermost cause, without the SQL and retry histories that get wrapped around it."""
    seen = {id(error)}
    while (cause := error.__cause__ or error.__context__) and id(cause) not in seen:
        seen.add(id(error := cause))
    line = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if "disk I/O error" in line or "unable to open database" in line:
        line += " (the disk may be full or read-only)"
    return address.redacted(line)[:400]


def _name(uri: str) -> str:
    return str(address.sqlite_file(uri) or address.redacted(uri))


@cache
def _client(uri: str) -> Any:
    file = address.sqlite_file(uri)
    if file and not file.exists():
        # MLflow would make an empty store here, unguarded, on a worker that does not share the launcher's disk.
        raise FileNotFoundError(f"{file} does not exist on this machine")
    from mlflow.tracking import MlflowClient

    return MlflowClient(uri)


def _open(uri: str, name: str, create: bool) -> Store:
    file = address.sqlite_file(uri)
    if file and create:
        database.create(file)
        database.require_writable(file)
    elif file and not file.exists():
        raise MpexpError(f"There are no stored runs: {file} does not exist. Run an audit first, or set tracking.uri.")
    client = _client(uri)
    experiment = client.get_experiment_by_name(name)
    if experiment is None and not create:
        names = ", ".join(other.name for other in client.search_experiments())
        raise MpexpError(f"{_name(uri)} has no experiment {name!r}. Set tracking.experiment to one of: {names}.")
    if experiment is None:
        experiment = _create_experiment(client, name, file)
    if experiment.lifecycle_stage != "active":
        restore = f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
        raise MpexpError(
            f"The experiment {name!r} was deleted, and MLflow keeps its name taken. Choose another with "
            f"tracking.experiment=NAME, or restore it:\n"
            f"  MLFLOW_TRACKING_URI={shlex.quote(address.redacted(uri))} {restore}"
        )
    return Store(uri, experiment.experiment_id, _follow_move(file, experiment) if file else ())


def _create_experiment(client: Any, name: str, file: Path | None) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        if file:
            client.create_experiment(name, database.artifact_location(file), {BESIDE_DATABASE: "true"})
        else:
            client.create_experiment(name)
    except MlflowException:
        # Another process may have created it in the meantime.
        if client.get_experiment_by_name(name) is None:
            raise
    return client.get_experiment_by_name(name)


def _follow_move(file: Path, experiment: Any) -> tuple[str, ...]:
    location = experiment.artifact_location
    if BESIDE_DATABASE not in experiment.tags or location == database.artifact_location(file):
        return ()
    old, new = Path(url2pathname(urlsplit(location).path)), file.parent / "mlruns"
    if old.is_dir() and not new.is_dir():
        # Only the database moved, and the artifacts are still where it says.
        return ()
    database.relocate(file, experiment.experiment_id, location)
    return (f"The project folder has moved from {old.parent}. The store now looks for its artifacts in {new}.",)
