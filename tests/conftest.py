import os
import sys
from pathlib import Path

import pytest

from mpexp.app.main import main
from tests.app.project import Project, Result
from tests.tracking.stores import empty_store

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for _name in ("TRACKING_URI", "EXPERIMENT_NAME", "EXPERIMENT_ID", "RUN_ID"):
    os.environ.pop(f"MLFLOW_{_name}", None)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow or exhaustive")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow") or item.get_closest_marker("exhaustive"):
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real LiDAR tiles and MNIST."""
    folder = os.environ.get("MPEXP_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set MPEXP_DATA")
    return Path(folder).resolve()


@pytest.fixture
def new_project(tmp_path):
    """A folder in which mpexp has never run."""
    project = Project(tmp_path)
    yield project
    project.stop()


@pytest.fixture
def project(new_project):
    empty_store(new_project.folder)
    return new_project


@pytest.fixture
def command(project, monkeypatch, capsys):
    """The console script's function, in this process, which spares each test the import of Keras."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["mpexp", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return Result(ending.value.code, *capsys.readouterr())

    return command
