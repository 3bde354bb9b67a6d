"""Stores that are not a local file: TLS, MLflow's retry settings, Databricks and SageMaker. All of it on loopback."""

import datetime
import ipaddress
import json
import os
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import entry_points

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from mpexp.errors import MpexpError
from mpexp.tracking import address
from mpexp.tracking.store import open_store
from tests.tracking.stores import dead_port, empty_store

ARN = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/runs"
without_plugin = pytest.mark.skipif(
    bool(entry_points(group="mlflow.tracking_store", name="arn")), reason="the real plugin would contact AWS"
)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """A copy, without what the user or an earlier store has set."""
    theirs = ("MLFLOW_HTTP_", "MLFLOW_TRACKING_", "DATABRICKS_", "PG")
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if not key.startswith(theirs)})


class Experiments(BaseHTTPRequestHandler):
    """Knows one experiment, and first meets each of the server's `troubles`: a status, or None to hang up."""

    def do_GET(self):
        self.server.requests.append(self.path)
        status = self.server.troubles.pop(0) if self.server.troubles else 200
        if status:
            self.send_response(status)
            self.end_headers()
            experiment = {"experiment_id": "7", "name": "/Shared/runs", "lifecycle_stage": "active"}
            self.wfile.write(json.dumps({"experiment": experiment}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(troubles=(), tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Experiments) as server:
        server.troubles, server.requests = list(troubles), []
        server.uri = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def self_signed(file):
    """A certificate for 127.0.0.1 and its key, in one file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string(f"CN={file.stem}"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate, pem = builder.add_extension(host, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(certificate.public_bytes(pem) + secret)
    return str(file)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
@pytest.mark.parametrize("trust", ["SERVER_CERT_PATH", "INSECURE_TLS"])
def test_a_server_that_asks_for_a_certificate_is_reached_with_mlflows_variables(tmp_path, trust):
    theirs, ours = self_signed(tmp_path / "server.pem"), self_signed(tmp_path / "client.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ours)
    tls.load_cert_chain(theirs)
    tls.verify_mode = ssl.CERT_REQUIRED
    with serving(tls=tls) as server:
        with pytest.raises(MpexpError, match=r"certificate verify failed.*MLFLOW_TRACKING_SERVER_CERT_PATH"):
            open_store(server.uri, "runs")
        os.environ[f"MLFLOW_TRACKING_{trust}"] = theirs if trust == "SERVER_CERT_PATH" else "true"
        with pytest.raises(MpexpError, match="MLFLOW_TRACKING_CLIENT_CERT_PATH"):
            open_store(server.uri, "runs")
        os.environ["MLFLOW_TRACKING_CLIENT_CERT_PATH"] = str(tmp_path / "absent.pem")
        with pytest.raises(MpexpError, match=r"absent\.pem"):
            open_store(server.uri, "runs")
        os.environ["MLFLOW_TRACKING_CLIENT_CERT_PATH"] = ours
        assert open_store(server.uri, "runs").experiment_id == "7"


@pytest.mark.parametrize("troubles", [[None] * 4, [200, 429, 503, 429, 503]], ids=["in the probe", "after it"])
def test_a_users_retries_outlast_what_ours_do_not(troubles):
    os.environ.update(MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR="0", MLFLOW_HTTP_REQUEST_BACKOFF_JITTER="0")
    with serving(troubles) as server, pytest.raises(MpexpError, match=server.uri):
        open_store(server.uri, "runs")
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "4"
    with serving(troubles) as server:
        assert open_store(server.uri, "runs").experiment_id == "7"
    assert os.environ["MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR"] == "0"


def test_the_probe_waits_as_long_as_the_user_says_and_takes_no_default_of_ours_for_theirs():
    address.shorten_waits()
    with serving([None]) as server, pytest.raises(ConnectionError):
        address.probe(server.uri)
    os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "1"
    with dead_port(listening=True) as port, pytest.raises(ConnectionError) as error:
        address.probe(f"http://127.0.0.1:{port}")
    assert "read timeout=1)" in str(error.value.__cause__)


@pytest.mark.parametrize(("name", "value"), [("MAX_RETRIES", "99"), ("TIMEOUT", "soon"), ("BACKOFF_FACTOR", "0.5")])
def test_a_retry_setting_that_mlflow_refuses_is_not_blamed_on_the_server(name, value):
    os.environ[f"MLFLOW_HTTP_REQUEST_{name}"] = value
    with serving() as server, pytest.raises(MpexpError, match=rf"{value}.*MLFLOW_HTTP_REQUEST_") as error:
        open_store(server.uri, "runs")
    assert "unreachable" not in str(error.value)


def test_a_database_is_probed_only_where_its_driver_would_connect():
    with dead_port() as port:
        with pytest.raises(ConnectionRefusedError):
            address.probe(f"mysql://me:a/b@127.0.0.1:{port}/runs")
        assert address.probe(f"mysql://127.0.0.1:{port}/runs?unix_socket=mysql.sock") is None


def test_databricks_needs_a_path_and_keeps_mlflows_own_waits(tmp_path):
    with serving() as server:
        # Databricks's SDK would look for other credentials, in the cloud's metadata too.
        os.environ.update(MLFLOW_ENABLE_DB_SDK="false", HOME=str(tmp_path))
        os.environ.update(DATABRICKS_HOST=server.uri, DATABRICKS_TOKEN="none")
        with pytest.raises(MpexpError, match="such as /Shared/mpexp"):
            open_store("databricks", None)
        assert server.requests == []
        os.environ["MLFLOW_EXPERIMENT_NAME"] = "/Shared/runs"
        store = open_store("databricks", None)
    assert server.requests[-1].endswith("experiment_name=%2FShared%2Fruns")
    assert store.how_to_view() == "your Databricks workspace, at /ml/experiments/7"
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


@without_plugin
@pytest.mark.parametrize(("uri", "words"), [(ARN, "pip install sagemaker-mlflow"), ("other://runs", "MLflow plugin")])
def test_a_missing_plugin_is_named(uri, words):
    with pytest.raises(MpexpError, match=words):
        open_store(uri, "runs")


@without_plugin
def test_an_arn_reaches_its_plugin_as_it_is(tmp_path):
    (package := tmp_path / "plugin-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[mlflow.tracking_store]\narn = plugin:store\n")
    (tmp_path / "plugin.py").write_text(
        "def store(store_uri, artifact_uri):\n"
        "    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore\n"
        f"    return SqlAlchemyStore({{{ARN!r}: {empty_store(tmp_path)!r}}}[store_uri], {tmp_path.as_uri()!r})\n"
    )
    program = f"import sys; sys.path.append({str(tmp_path)!r}); from mpexp.tracking.store import open_store; "
    program += f"print(open_store({ARN!r}, 'runs').how_to_view())"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ, capture_output=True, text=True)
    assert done.stdout.startswith(f"the UI of {ARN}, at /#/experiments/1/runs"), done.stderr
