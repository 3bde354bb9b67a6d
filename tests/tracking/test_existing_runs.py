"""Going on in a run that exists: one that is resumed, and one that MLFLOW_RUN_ID gives."""

import os

import pytest

from mpexp.errors import MpexpError
from mpexp.tracking.address import sqlite_file
from mpexp.tracking.database import Point, insert_history
from mpexp.tracking.provenance import provenance
from mpexp.tracking.store import open_store
from mpexp.tracking.tracker import Tracker
from tests.tracking.stores import empty_store


@pytest.fixture
def store(tmp_path):
    return open_store(empty_store(tmp_path), "theirs")


def train(store, steps, value, params=None, run_id=None, given=None):
    tracker = Tracker(store, provenance("mpexp"), held=True)
    run = tracker.start("ours", params or {}, {"attempt": str(value)}, given)
    if run_id:
        run.resume(run_id)
    tracker.release()
    tracker.flush()
    assert store.client.get_run(run.id).info.status == "RUNNING"
    for step in steps:
        run.log_metrics({"loss": value}, step)
    run.log_metrics({"result": value})
    assert tracker.close("FINISHED") is None
    return store.client.get_run(run.id)


def curve(store, run):
    return sorted((point.step, point.value) for point in store.client.get_metric_history(run.info.run_id, "loss"))


def test_a_resumed_run_has_one_curve_its_first_params_and_its_last_results(store):
    first = train(store, range(3), 1, {"epochs": "3", "seed": "0"})
    second = train(store, range(1, 5), 2, {"epochs": "5", "seed": "0", "new": "x"}, run_id=first.info.run_id)
    assert curve(store, first) == [(0, 1), (1, 1), (2, 1), (3, 2), (4, 2)]
    assert second.data.params == {"epochs": "3", "seed": "0", "new": "x"}
    assert {key: value for key, value in second.data.tags.items() if "changed" in key} == {"changed.epochs": "5"}
    assert (second.data.tags["attempt"], second.data.metrics["result"]) == ("2", 2)
    assert train(store, [], 0, {"epochs": "3"}, run_id=first.info.run_id).data.tags["changed.epochs"] == "3"


def test_a_kill_in_the_middle_of_a_flush_doubles_no_point(store):
    first = train(store, [0], 1)
    insert_history(sqlite_file(store.uri), first.info.run_id, [Point("loss", 1.0, 0, step) for step in (1, 2)])
    train(store, range(3), 2, run_id=first.info.run_id)
    assert curve(store, first) == [(0, 1), (1, 1), (2, 2)]


def test_a_run_that_is_gone_or_elsewhere_is_replaced_by_a_new_one(store):
    deleted, elsewhere = train(store, [0], 1).info.run_id, store.client.create_run("0").info.run_id
    store.client.delete_run(deleted)
    for run_id in (deleted, elsewhere, "0" * 32, "no id"):
        run = train(store, [0], 2, run_id=run_id)
        assert run.info.run_id != run_id
        assert curve(store, run) == [(0, 2)]


def test_a_given_run_keeps_its_name_and_origin_and_gets_all_our_points(store, monkeypatch):
    run_id = store.client.create_run(store.experiment_id, None, {"mlflow.source.name": "project"}, "given").info.run_id
    store.client.log_metric(run_id, "loss", 9, step=7)
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    given = open_store(store.uri, None)
    assert (given.experiment_name, given.given_run_id) == ("theirs", run_id)
    assert "MLFLOW_RUN_ID" not in os.environ
    run = train(given, [0, 1], 1, given=run_id)
    assert (run.info.run_name, run.data.tags["mlflow.source.name"]) == ("given", "project")
    assert train(given, [0], 2).info.run_id != run_id
    train(given, [1, 8], 3, run_id=run_id)
    assert curve(store, run) == [(0, 1), (1, 1), (7, 9), (8, 3)]


def test_a_given_run_must_be_alive_and_in_the_experiment(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    with pytest.raises(MpexpError, match=r"MLFLOW_RUN_ID=0+ is not a run in .*mlflow\.db"):
        open_store(store.uri, None)
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id := store.client.create_run(store.experiment_id).info.run_id)
    with pytest.raises(MpexpError, match=r"Set tracking\.experiment=theirs"):
        open_store(store.uri, "other")
    assert store.client.get_experiment_by_name("other") is None
    store.client.delete_run(run_id)
    with pytest.raises(MpexpError, match=f"mlflow runs restore --run-id {run_id}"):
        open_store(store.uri, None)


def test_the_experiment_is_the_setting_then_mlflows_variables_then_mpexp(store, monkeypatch):
    assert open_store(store.uri, None).experiment_name == "mpexp"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "99")
    with pytest.raises(MpexpError, match="MLFLOW_EXPERIMENT_ID=99 is not an experiment"):
        open_store(store.uri, None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", store.experiment_id)
    assert open_store(store.uri, None).experiment_name == "theirs"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "named")
    with pytest.raises(MpexpError, match="must name the same experiment"):
        open_store(store.uri, None)
    assert open_store(store.uri, "set").experiment_name == "set"
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    assert open_store(store.uri, None).experiment_name == "named"
