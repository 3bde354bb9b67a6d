"""Where the tracking store is, and whether anything answers there."""

import http.client
import os
import re
import socket
import ssl
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from mpexp.errors import MpexpError

PROBE_SECONDS = 4
DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}


def resolve(configured: str | None) -> str:
    """The store's URI, with an absolute path for SQLite so that every worker opens the same file."""
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    if uri.startswith("file:") or ("://" not in uri and uri != "databricks"):
        raise MpexpError(
            f"The tracking URI {uri!r} is a plain path, and MLflow no longer keeps runs in folders. Set tracking.uri "
            "(or MLFLOW_TRACKING_URI) to sqlite:///path/to/mlflow.db or http://host:port, or unset it."
        )
    file = sqlite_file(uri)
    return sqlite_uri(file) if file else uri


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


def redacted(text: str) -> str:
    """`text` without the user names and passwords of any URI in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def probe(uri: str) -> None:
    """Raises `OSError` within seconds if a server does not answer. MLflow would retry for minutes."""
    parts = urlsplit(redacted(uri))
    default_port = DATABASE_PORTS.get(parts.scheme.partition("+")[0])
    try:
        if parts.scheme in ("http", "https"):
            urllib.request.urlopen(f"{parts.geturl().rstrip('/')}/health", timeout=PROBE_SECONDS).close()
        elif default_port and parts.hostname:
            socket.create_connection((parts.hostname, parts.port or default_port), PROBE_SECONDS).close()
    except urllib.error.HTTPError:
        # Any status is an answer. Credentials and certificates are MLflow's business.
        pass
    except urllib.error.URLError as error:
        if not isinstance(error.reason, ssl.SSLError):
            raise ConnectionError(str(error.reason)) from None
    except (http.client.HTTPException, ValueError) as error:
        raise ConnectionError(str(error)) from None
