"""Real MLflow stores for tests: a copy of one empty database, and a server on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from mpexp.tracking import address, database


@cache
def _empty_database():
    with tempfile.TemporaryDirectory() as folder:
        database.create(Path(folder, "mlflow.db"))
        return Path(folder, "mlflow.db").read_bytes()


def empty_store(folder):
    """Saves each test the seconds that MLflow's migrations take."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mlflow.db").write_bytes(_empty_database())
    return address.sqlite_uri(folder / "mlflow.db")


@contextmanager
def dead_port(listening=False):
    """A port of our own that refuses connections, or that accepts them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        yield held.getsockname()[1]


class Server:
    def __init__(self, folder):
        self.folder, self.store = folder, empty_store(folder)
        with dead_port() as self.port:
            self.uri = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--workers", "1", "--backend-store-uri", self.store, "--artifacts-destination", "served"]
        quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
        environment = {**os.environ, **quiet, "MLFLOW_DISABLE_TELEMETRY": "true"}
        with (self.folder / "server.log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                address.probe(self.uri)
                return self
            time.sleep(0.3)
        self.stop()
        raise AssertionError((self.folder / "server.log").read_text())

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
