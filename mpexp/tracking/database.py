"""The local SQLite store, and all that mpexp does to it past MLflow's client. Its tests fail when MLflow changes.

The client cannot create a store safely or follow a moved folder, and it writes per-step values seven times slower.
"""

import math
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from mpexp.tracking.address import sqlite_uri

LOCATIONS = {"runs": "artifact_uri", "logged_models": "artifact_location", "model_versions": "storage_location"}
"""The column of each table that holds a path under `mlruns`."""


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int


def artifact_location(database: Path) -> str:
    return (database.parent / "mlruns").as_uri()


def create(database: Path) -> None:
    """Makes the store if there is none. A migration that is interrupted or run twice at once breaks it for good,
    so the schema is built under a lock and another name, and appears whole."""

    def exists() -> bool:
        return database.exists() and database.stat().st_size > 0

    if exists():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock"):
        if exists():
            return
        partial = database.with_name(f"{database.name}.partial")
        for leftover in (partial, Path(f"{partial}-journal")):
            leftover.unlink(missing_ok=True)
        SqlAlchemyStore(sqlite_uri(partial), artifact_location(database)).engine.dispose()
        partial.replace(database)


def require_writable(database: Path) -> None:
    """Raises what the first write would. The folder matters as much as the file: SQLite keeps its journal there."""
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        connection.execute("CREATE TABLE mpexp_write_test (value)")
        connection.rollback()


def relocate(database: Path, experiment_id: str, old: str) -> None:
    """Points an experiment's artifact locations, which MLflow stores as absolute, at `mlruns` beside the database."""
    new = artifact_location(database)
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        connection.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (new, experiment_id))
        for table, column in LOCATIONS.items():
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old) + 1) = :old || '/'",
                {"new": new, "old": old},
            )


def last_steps(database: Path, run_id: str) -> dict[str, int]:
    """Gives each key's last step. MLflow's own account lags if a job was killed just after `insert_history`."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(database, timeout=60)) as connection:
        return dict(connection.execute("SELECT key, max(step) FROM metrics WHERE run_uuid = ? GROUP BY key", (run_id,)))
    return {}


def insert_history(database: Path, run_id: str, points: list[Point]) -> list[Point]:
    """Writes metric values straight into the table, many times faster than MLflow's mapper. Returns the rest.

    Each key's latest value is left to MLflow, which keeps its own account of those, and so are NaN and infinity,
    which it encodes. If the table is not as expected, everything is.
    """
    latest = {point.key: point for point in sorted(points, key=lambda point: point.step)}
    history: list[Point] = []
    rest: list[Point] = []
    for point in points:
        (history if math.isfinite(point.value) and latest[point.key] is not point else rest).append(point)
    if not history:
        return rest
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
            connection.executemany(
                "INSERT INTO metrics (key, value, timestamp, step, run_uuid, is_nan) VALUES (?, ?, ?, ?, ?, 0) "
                "ON CONFLICT DO NOTHING",
                ((*point, run_id) for point in history),
            )
    except sqlite3.Error:
        return points
    return rest
