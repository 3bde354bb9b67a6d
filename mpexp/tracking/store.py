"""An MLflow experiment that is known to be usable."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mpexp.errors import MpexpError
from mpexp.tracking import address, database, links
from mpexp.tracking.redaction import redacted

BESIDE_DATABASE = "mpexp.artifacts_beside_database"
"""Tags an experiment whose artifacts move with the project folder."""
DEFAULT_EXPERIMENT = "mpexp"


@dataclass(frozen=True)
class Store:
    """A store names an MLflow experiment. It is small and picklable, so that a launcher can hand it to its workers."""

    uri: str
    experiment_id: str
    notes: tuple[str, ...] = ()
    """What the user should know about how it was opened."""
    experiment_name: str = DEFAULT_EXPERIMENT
    given_run_id: str | None = None
    """The run that MLFLOW_RUN_ID named. It is meant for the command's top run alone."""

    @property
    def client(self) -> Any:
        return _client(self.uri)

    @property
    def name(self) -> str:
        return _name(self.uri)

    def how_to_view(self, sweep_id: str | None = None, run_ids: Sequence[str | None] = ()) -> str:
        """Gives a link to the experiment's runs, or to charts that compare a sweep's runs or the given ones."""
        view = links.comparison(sweep_id, [run_id for run_id in run_ids if run_id])
        return links.how_to_view(self.uri, self.experiment_id, view.query(tagged=self._share(view)) if view else {})

    def how_to_view_run(self, run_id: str | None) -> str:
        return links.how_to_view(self.uri, self.experiment_id, {}, run_id)

    def _share(self, view: links.View) -> bool:
        """Saves the view as a tag of the experiment, and tells whether that worked.

        It fails if the store has gone, or does not let this user tag the experiment.
        """
        with suppress(Exception):
            if not address.is_databricks(self.uri):
                address.probe(self.uri)
                self.client.set_experiment_tag(self.experiment_id, *view.tag())
                return True
        return False


def open_run(configured_uri: str | None, run_id: str) -> tuple[Store, Any]:
    """Opens the experiment that holds a run, and gives the run too."""
    uri = address.resolve(configured_uri)
    try:
        address.probe(uri)
        run = find_run(_client(uri), run_id)
        name = run and _client(uri).get_experiment(run.info.experiment_id).name
    except MpexpError:
        raise
    except Exception as error:
        raise MpexpError(
            f"The tracking store {_name(uri)} cannot be read: {reason(error)}. Set tracking.uri."
        ) from None
    if run is None:
        raise MpexpError(
            f"{_name(uri)} has no run {run_id!r}. Give the whole id, which is run_id in the result's JSON, or name "
            "the store that holds it with tracking.uri."
        )
    store = _open(uri, name, create=False)
    return store, _client(uri).get_run(run_id)  # Opening follows a folder that has moved.


def open_store(configured_uri: str | None, experiment_name: str | None, *, create: bool = True) -> Store:
    """Opens an experiment. Without a name, the experiment is the one that MLflow's variables name, else `mpexp`.

    `create=False` is for reading: a store or an experiment that does not exist is then an error.
    """
    uri = address.resolve(configured_uri)
    try:
        address.probe(uri)
    except OSError as error:
        raise MpexpError(
            f"The tracking server {_name(uri)} is unreachable: {reason(error)}. {_ways_to_reach(uri, reason(error))}"
        ) from None
    try:
        store = _open(uri, experiment_name, create)
    except MpexpError:
        raise
    except Exception as error:
        raise MpexpError(
            f"The tracking store {_name(uri)} cannot be used: {reason(error)}. "
            "Put that right, or name another store with tracking.uri=sqlite:///path/to/mlflow.db."
        ) from None
    # As `mlflow.start_run` does, so that neither a user's code nor a worker takes the same run.
    return replace(store, given_run_id=os.environ.pop("MLFLOW_RUN_ID", None) or None)


def _ways_to_reach(uri: str, cause: str) -> str:
    ways = (
        "Start it, correct tracking.uri or MLFLOW_TRACKING_URI, or log locally with tracking.uri=sqlite:///mlflow.db."
    )
    if "timed out" in cause and address.is_http(uri):
        return f"{ways} If it is only slow, set MLFLOW_HTTP_REQUEST_TIMEOUT to the seconds that it may take."
    if uri.startswith("https") and "refused" not in cause:
        return (
            f"{ways} Name a private authority's certificate with MLFLOW_TRACKING_SERVER_CERT_PATH, and your own, "
            "with its key, with MLFLOW_TRACKING_CLIENT_CERT_PATH."
        )
    return ways


def reason(error: BaseException) -> str:
    """Gives the first line of the innermost cause, without the SQL and retry histories that get wrapped around it."""
    seen = {id(error)}
    cause = error.__cause__ or error.__context__
    while cause and id(cause) not in seen:
        error = cause
        seen.add(id(error))
        cause = error.__cause__ or error.__context__
    line = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if "disk I/O error" in line or "unable to open database" in line:
        line += " (the disk may be full or read-only)"
    return redacted(line)[:400]


def find_run(client: Any, run_id: str) -> Any:
    """Gives the run, deleted or not, or None if the store says that it has none. Any other failure is raised."""
    return _find(client.get_run, run_id)


def _find(get: Any, identifier: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return get(identifier)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        return None


def _name(uri: str) -> str:
    return str(address.sqlite_file(uri) or redacted(uri))


@cache
def _client(uri: str) -> Any:
    file = address.sqlite_file(uri)
    if file and not file.exists():
        # MLflow would make an empty store here, unguarded, on a worker that does not share the launcher's disk.
        raise FileNotFoundError(f"{file} does not exist on this machine")
    from mlflow.tracking import MlflowClient
    from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException

    # Hosted stores limit the rate of requests for a minute and more, which is what MLflow's own waits are for.
    if not (address.is_databricks(uri) or address.is_sagemaker(uri)):
        address.shorten_waits()
    try:
        return MlflowClient(uri)
    except UnsupportedModelRegistryStoreURIException:
        # Despite its name, this is also what MLflow raises for a tracking store.
        if address.is_sagemaker(uri):
            problem = "is a SageMaker ARN, which MLflow opens through a plugin. Run: pip install sagemaker-mlflow"
        else:
            problem = (
                "has a scheme that MLflow does not know. Install the MLflow plugin that provides it, or use sqlite, "
                "http, https, postgresql, mysql, mssql or databricks."
            )
        raise MpexpError(f"The tracking URI {redacted(uri)} {problem}") from None


def _open(uri: str, name: str | None, create: bool) -> Store:
    file = address.sqlite_file(uri)
    if file and create:
        database.create(file)
        database.require_writable(file)
    elif file and not file.exists():
        raise MpexpError(f"There are no stored runs: {file} does not exist. Run an audit first, or set tracking.uri.")
    given = _given_run(uri)
    name = name or _conventional_name(uri, given)
    if address.is_databricks(uri) and not name.startswith("/"):
        raise MpexpError(
            f"On Databricks an experiment's name is an absolute path in the workspace, which {name!r} is not. Set "
            f"tracking.experiment or MLFLOW_EXPERIMENT_NAME to one such as /Shared/{name} or /Users/YOU/{name}."
        )
    client = _client(uri)
    experiment = client.get_experiment_by_name(name)
    if given and (experiment is None or experiment.experiment_id != given.info.experiment_id):
        own = client.get_experiment(given.info.experiment_id).name
        raise MpexpError(
            f"MLFLOW_RUN_ID={given.info.run_id} is a run of the experiment {own!r}, so it cannot be logged to in "
            f"{name!r}. Set tracking.experiment={shlex.quote(own)}, or unset MLFLOW_RUN_ID."
        )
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
            f"  MLFLOW_TRACKING_URI={shlex.quote(redacted(uri))} {restore}"
        )
    notes = _follow_move(file, experiment) if file else ()
    return Store(uri, experiment.experiment_id, notes, experiment.name)


def _given_run(uri: str) -> Any:
    run_id = os.environ.get("MLFLOW_RUN_ID")
    if not run_id:
        return None
    run = find_run(_client(uri), run_id)
    if run is None:
        raise MpexpError(
            f"MLFLOW_RUN_ID={run_id} is not a run in {_name(uri)}. Name the store that holds it with tracking.uri or "
            "MLFLOW_TRACKING_URI, or unset MLFLOW_RUN_ID."
        )
    if run.info.lifecycle_stage != "active":
        raise MpexpError(
            f"MLFLOW_RUN_ID={run_id} is a deleted run, which takes no more values. Unset MLFLOW_RUN_ID, or restore "
            f"the run with: mlflow runs restore --run-id {run_id}"
        )
    return run


def _conventional_name(uri: str, given_run: Any) -> str:
    """Gives the experiment that `mlflow.start_run` would choose, with mpexp's default in place of MLflow's."""
    name, experiment_id = os.environ.get("MLFLOW_EXPERIMENT_NAME"), os.environ.get("MLFLOW_EXPERIMENT_ID")
    if not experiment_id:
        if given_run and not name:
            name = _client(uri).get_experiment(given_run.info.experiment_id).name
        return name or DEFAULT_EXPERIMENT
    experiment = _find(_client(uri).get_experiment, experiment_id)
    if experiment is None:
        raise MpexpError(
            f"MLFLOW_EXPERIMENT_ID={experiment_id} is not an experiment in {_name(uri)}. Correct it, unset it, or "
            "name one with tracking.experiment=NAME."
        )
    if name and name != experiment.name:
        raise MpexpError(
            f"MLFLOW_EXPERIMENT_NAME is {name!r}, but MLFLOW_EXPERIMENT_ID={experiment_id} is {experiment.name!r}. "
            "They must name the same experiment. Unset one of them."
        )
    return str(experiment.name)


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
