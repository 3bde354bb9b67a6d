import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.engine import make_url

from mpexp.errors import MpexpError
from mpexp.tracking.redaction import redacted
from mpexp.tracking.store import Store, open_store
from tests.tracking.stores import dead_port

SECRET = [
    ("postgresql://me:hun/ter@db:5432/runs", "postgresql://db:5432/runs"),
    ("postgresql+psycopg://me:12/hun?ter#@db/runs?sslmode=require", "postgresql+psycopg://db/runs?sslmode=require"),
    ("mysql+pymysql://me:hun%40ter@[::1]/runs", "mysql+pymysql://[::1]/runs"),
    ("postgresql://me:hun@t/er@db/runs", "postgresql://db/runs"),
    (f"postgresql://me:{'hun ter ' * 15}@db/runs", "postgresql://db/runs"),
    ("postgresql://db/runs?password=hun/ter", "postgresql://db/runs"),
    ("postgresql://db:5432/runs?password=hun@ter&sslmode=require", "postgresql://db:5432/runs?sslmode=require"),
    ("postgresql://db/runs?sslmode=require&sslpassword=hunter", "postgresql://db/runs?sslmode=require"),
    ("mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter", "mssql+pyodbc:///"),
    ("https://me:hun@ter@host/mlflow", "https://host/mlflow"),
    ("https://me:hun/ter@host", "https://host"),
    ("https://hunter@host?token=hunter", "https://host"),
]


@pytest.mark.parametrize(("uri", "public"), SECRET)
def test_a_password_leaves_a_uri_a_command_and_a_yaml_file_whole(uri, public):
    assert redacted(uri) == public
    command = shlex.join(["mpexp", f"tracking.uri={uri}", "owner=a@b"])
    assert shlex.split(redacted(command)) == ["mpexp", f"tracking.uri={public}", "owner=a@b"]
    assert yaml.safe_load(redacted(yaml.safe_dump({"a": uri, "b": "a@b"}))) == {"a": public, "b": "a@b"}


@given(st.text("hunter012/?#:&=%+;'\"", min_size=1))
def test_whatever_sqlalchemy_takes_for_the_password_goes(password):
    uri = f"postgresql://me:{password}@db:5432/runs"
    assert make_url(uri).host == "db"
    assert redacted(uri) == "postgresql://db:5432/runs"


@pytest.mark.parametrize(
    "text",
    [
        "https://host:8080/tiles/a@2x.png",
        "s3://bucket/a@b",
        "tracking.uri=databricks://scope:prefix owner=a@b",
        "sqlite:////home/me@work/mlflow.db",
        "postgresql://db:5432/runs, and write to a@b",
        "Try http://[::1]:5000 or a@b",
        "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/runs",
    ],
)
def test_what_is_no_password_stays(text):
    assert redacted(text) == text


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://me:hun/ter@127.0.0.1:{port}/runs",
        "postgresql://127.0.0.1:{port}/runs?password=hunter",
        "postgresql://me:hunter/runs",
        "https://me:hun/ter@127.0.0.1:{port}/runs",
        "postgresql://me:x@hunter@127.0.0.1:{port}/runs",
    ],
)
def test_no_error_holds_the_password(uri):
    with dead_port() as port, pytest.raises(MpexpError, match=f"{port}/runs is unreachable|valid") as error:
        open_store(uri.format(port=port), "mpexp")
    assert "hun" not in str(error.value)


def test_the_printed_link_holds_no_password():
    assert "--backend-store-uri postgresql://db/runs," in Store(SECRET[5][0], "1").how_to_view()
