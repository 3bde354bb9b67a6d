import sys

import pytest

from mpexp.app.main import main
from tests.app.project import Project, Result
from tests.tracking.stores import empty_store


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
