"""Finds where the tracking store is, and whether anything answers there."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from mpexp.errors import MpexpError
from mpexp.tracking.redaction import is_database_server, redacted

PROBE_SECONDS = 4
SHORT_WAITS = {"MAX_RETRIES": "+2", "BACKOFF_FACTOR": "+1", "TIMEOUT": "+30"}
"""These values shorten the waits that the variables `MLFLOW_HTTP_REQUEST_*` set.

The plus sign tells them from a user's values, also in a worker that inherits them.
"""
REDIRECTING_OPTIONS = {"host", "hostaddr", "port", "service", "unix_socket", "odbc_connect"}
"""With one of these, a database's driver connects elsewhere than to the URI's host and port."""


def resolve(configured: str | None) -> str:
    """Gives the store's URI, with an absolute path for SQLite so that every worker opens the same file."""
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    if uri.startswith("file:") or not ("://" in uri or is_databricks(uri) or is_sagemaker(uri)):
        raise MpexpError(
            f"The tracking URI {uri!r} is a plain path, and MLflow no longer keeps runs in folders. Set tracking.uri "
            "(or MLFLOW_TRACKING_URI) to sqlite:///path/to/mlflow.db or http://host:port, or unset it."
        )
    if is_database_server(uri):
        _require_database_url(uri)
    elif is_http(uri):
        _require_http_url(uri)
    file = sqlite_file(uri)
    return sqlite_uri(file) if file else uri


def is_http(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks://")


def is_sagemaker(uri: str) -> bool:
    return uri.startswith("arn:")


def _require_http_url(uri: str) -> None:
    """A `/`, `?` or `#` in a password ends the host early, and errors would then quote the password as a port."""
    with suppress(ValueError):
        parts = urlsplit(uri)
        if parts.hostname and parts.port != 0:
            return
    raise MpexpError(
        "The tracking URI has no valid host and port. Give http://host:port or https://host, and any credentials in "
        "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
    )


def _require_database_url(uri: str) -> None:
    """The error does not quote the URI, because nobody can tell which part of a malformed one is the password."""
    from sqlalchemy.engine import make_url

    with suppress(ValueError):
        url = make_url(uri)
        if "@" not in f"{url.host}{url.database}" and "password=" not in (url.password or ""):
            return
    raise MpexpError(
        f"The tracking URI is not a valid database address. Give {uri.partition('://')[0]}://user:password@host:port/"
        "database, with %40 for an @ in the password."
    )


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith("sqlite"):
        return None
    from sqlalchemy.engine import make_url

    url = make_url(uri)
    if url.database in (None, "", ":memory:") or "?" in uri:
        raise MpexpError(f"The tracking URI {uri!r} is not valid. Give sqlite:///path/to/mlflow.db, with %3F for a ?.")
    return Path(str(url.database)).expanduser().absolute()


def sqlite_uri(file: Path) -> str:
    from sqlalchemy.engine import URL

    # Pasted into a URI as it is, a `?` or `%25` in the path would name another file.
    return URL.create("sqlite", database=str(file)).render_as_string()


def shorten_waits() -> None:
    """Shortens MLflow's waits.

    By default it waits four minutes, in silence, for a server that has gone. The user's own values win.
    """
    for name, value in SHORT_WAITS.items():
        os.environ.setdefault(f"MLFLOW_HTTP_REQUEST_{name}", value)


def _is_users(name: str) -> bool:
    return os.environ.get(f"MLFLOW_HTTP_REQUEST_{name}", SHORT_WAITS[name]) != SHORT_WAITS[name]


def probe(uri: str) -> None:
    """Raises `OSError` if a server does not answer: within seconds, unless the user has told MLflow to wait longer."""
    if is_http(uri):
        _probe_http(uri)
    elif is_database_server(uri):
        place = _database_socket(uri)
        if place:
            socket.create_connection(place, PROBE_SECONDS).close()


def _probe_http(uri: str) -> None:
    """Asks the server through MLflow's own request, and so with its certificates, credentials and proxies.

    Any status is an answer.
    """
    from mlflow.exceptions import MlflowException
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    # None leaves it to the user's variable.
    retries = None if _is_users("MAX_RETRIES") else 0
    seconds = None if _is_users("TIMEOUT") else PROBE_SECONDS
    try:
        host = get_default_host_creds(uri)
        http_request(host, "/health", "GET", retries, timeout=seconds, retry_codes=(), raise_on_status=False).close()
    except (MlflowException, ValueError) as error:
        # MLflow wraps what the network raised. Anything else is its refusal to make the request.
        if not isinstance(error.__context__, OSError):
            raise MpexpError(
                f"MLflow refuses its settings: {redacted(str(error)).rstrip('.')}. Correct the MLFLOW_HTTP_REQUEST_* "
                "or MLFLOW_TRACKING_* variable."
            ) from None
        raise ConnectionError("no answer") from error


def _database_socket(uri: str) -> tuple[str, int] | None:
    """Gives a database's host and port, or None where only the driver knows them.

    That is so for a Unix socket, an ODBC source, a named instance and a list of hosts.
    """
    from sqlalchemy.engine import make_url

    url = make_url(uri)
    kind, port = url.get_backend_name(), url.port
    if not url.host or "," in url.host or REDIRECTING_OPTIONS & set(url.query):
        return None
    if kind == "postgresql" and not {"PGPORT", "PGHOSTADDR", "PGSERVICE"} & set(os.environ):
        port = port or 5432
    elif kind == "mysql":
        port = None if url.host == "localhost" else port or 3306
    return (url.host, port) if port else None
