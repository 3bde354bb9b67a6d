import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from mpexp.errors import MpexpError
from mpexp.tracking import address, history
from mpexp.tracking.store import open_store
from mpexp.tracking.tracker import Tracker
from tests.sweeps.samples import outcome
from tests.tracking.stores import dead_port, empty_store


def log_outcome(store, folder, one, status="FINISHED", tags=None):
    tracker = Tracker(store, tags or {})
    run = tracker.start(one.name, {}, {history.ROLE: "audit"})
    (folder / history.OUTCOME_FILE).write_text(one.to_json())
    run.attach(folder / history.OUTCOME_FILE)
    assert tracker.close(status) is None
    return run


def test_the_default_is_mlflows_own_layout_and_the_setting_beats_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert address.resolve(None) == f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///from_environment.db")
    assert address.resolve(None).endswith("/from_environment.db")
    assert address.resolve("sqlite:///configured.db").endswith("/configured.db")


@pytest.mark.parametrize("name", ["with space", "données", "what?", "100%25", "a#b", "it's"])
def test_an_awkward_folder_holds_its_own_store_and_artifacts(tmp_path, monkeypatch, name):
    empty_store(tmp_path / name)
    monkeypatch.chdir(tmp_path / name)
    store, one = open_store(None, "o'brien `x`"), outcome()
    log_outcome(store, tmp_path / name, one)
    assert history.read_outcomes(store, "audit") == ([one], [])
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert len(list(Path("mlruns").rglob(history.OUTCOME_FILE))) == 1


def test_what_a_killed_first_use_leaves_does_not_stop_the_next(tmp_path, monkeypatch):
    (tmp_path / "100%25?").mkdir()
    monkeypatch.chdir(tmp_path / "100%25?")
    Path("mlflow.db.partial").write_bytes(b"half a schema")
    Path("mlflow.db").touch()
    assert open_store(None, "mpexp").client.get_experiment_by_name("mpexp")
    assert not Path("mlflow.db.partial").exists()


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_project_keeps_its_artifacts(tmp_path, transfer):
    old, new, one = tmp_path / "old", tmp_path / "new", outcome()
    log_outcome(open_store(empty_store(old), "mpexp"), tmp_path, one)
    transfer(old, new)
    store = open_store(address.sqlite_uri(new / "mlflow.db"), "mpexp")
    log_outcome(store, tmp_path, one)
    assert "has moved" in store.notes[0]
    assert history.read_outcomes(store, "audit") == ([one, one], [])
    assert len(list(new.rglob(history.OUTCOME_FILE))) == 2


def test_a_deleted_experiment_comes_with_the_command_that_restores_it(tmp_path):
    store = open_store(empty_store(tmp_path), "mpexp")
    store.client.delete_experiment(store.experiment_id)
    with pytest.raises(MpexpError, match=f"mlflow experiments restore --experiment-id {store.experiment_id}"):
        open_store(store.uri, "mpexp")


def test_a_file_that_is_no_database_is_named_and_left_alone(tmp_path):
    (tmp_path / "mlflow.db").write_text("notes " * 100)
    with pytest.raises(MpexpError, match=r"mlflow\.db cannot be used: file is not a database"):
        open_store(address.sqlite_uri(tmp_path / "mlflow.db"), "mpexp")
    assert (tmp_path / "mlflow.db").read_text() == "notes " * 100


@pytest.mark.parametrize("uri", ["./mlruns", "file:///somewhere/mlruns"])
def test_a_folder_store_is_refused_with_the_way_out(uri):
    with pytest.raises(MpexpError, match="sqlite:///path/to/mlflow"):
        open_store(uri, "mpexp")


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "listening"), [("http", False), ("http", True), ("postgresql", False)])
def test_an_unreachable_server_is_named_without_its_password(scheme, listening):
    with dead_port(listening) as port, pytest.raises(MpexpError, match=rf"127\.0\.0\.1:{port} is unreachable") as error:
        open_store(f"{scheme}://me:hunter2@127.0.0.1:{port}", "mpexp")
    assert "hunter2" not in str(error.value)


def test_reading_makes_no_store_and_lists_the_experiments(tmp_path):
    with pytest.raises(MpexpError, match="no stored runs"):
        open_store(address.sqlite_uri(tmp_path / "mlflow.db"), "mpexp", create=False)
    assert not list(tmp_path.iterdir())
    with pytest.raises(MpexpError, match="one of: Default"):
        open_store(empty_store(tmp_path), "mpexp", create=False)


def test_a_failure_whose_outcome_is_lost_is_never_left_out(tmp_path):
    store = open_store(empty_store(tmp_path), "mpexp")
    log_outcome(store, tmp_path, outcome(0), tags={"verdict": "pass"})
    failed = log_outcome(store, tmp_path, outcome(1, verdict="fail"), tags={"verdict": "fail"})
    shutil.rmtree(tmp_path / "mlruns" / failed.id)
    with pytest.raises(MpexpError, match=f"{failed.id}.* failed its audit"):
        history.read_outcomes(store, "audit")


def test_history_follows_pages_selects_sweeps_and_explains_what_it_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "PAGE", 2)
    store = open_store(empty_store(tmp_path), "mpexp")
    for seed in range(5):
        log_outcome(store, tmp_path, outcome(seed), tags={history.PARENT: "abc" if seed < 2 else "def"})
    log_outcome(store, tmp_path, outcome(5), "KILLED")
    store.client.delete_run(log_outcome(store, tmp_path, outcome(6)).id)
    shutil.rmtree(tmp_path / "mlruns" / log_outcome(store, tmp_path, outcome(7)).id)
    outcomes, notes = history.read_outcomes(store, "audit")
    assert sorted(one.report.seed for one in outcomes) == [0, 1, 2, 3, 4]
    assert ["interrupted" in notes[0], "cannot be read" in notes[1]] == [True, True]
    assert len(history.read_outcomes(store, "audit", ["ab"])[0]) == 2
    assert len(history.read_outcomes(store, "audit", ["ab", "de"])[0]) == 5
    with pytest.raises(MpexpError, match="no job of a sweep"):
        history.read_sweeps(store, ["ab", "' OR"])
    assert history.read_sweeps(store, ["ab"]) == []


def test_mlflows_tables_have_the_columns_that_database_py_writes(tmp_path):
    empty_store(tmp_path)
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        columns = {name: {row[1] for row in connection.execute(f"PRAGMA table_info('{name}')")} for name in tables}
    assert columns["metrics"] == {"key", "value", "timestamp", "step", "run_uuid", "is_nan"}
    assert {"experiment_id", "artifact_location"} <= columns["experiments"]
    assert {"experiment_id", "artifact_uri"} <= columns["runs"]
