import math
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from mlflow.data import get_source
from mlflow.entities import Metric

from mpexp.tracking import tracker as tracking
from mpexp.tracking.address import sqlite_file
from mpexp.tracking.database import Point, insert_history
from mpexp.tracking.store import open_store
from mpexp.tracking.tracker import Tracker
from tests.tracking.stores import Server, empty_store


@pytest.fixture
def store(tmp_path):
    return open_store(empty_store(tmp_path), "mpexp")


def steps(store, run, key="loss"):
    return sorted(point.step for point in store.client.get_metric_history(run.id, key))


def test_more_than_a_batch_arrives_whole(store):
    tracker = Tracker(store, {})
    run = tracker.start("run", {f"key{index}": "x" * 7000 for index in range(150)}, {})
    for step in np.arange(1200):
        run.log_metrics({"loss": np.float16(1), "grad_norm/a[0]🙂": math.nan}, step)
    assert tracker.close("FINISHED") is None
    stored = store.client.get_run(run.id)
    assert steps(store, run) == list(range(1200))
    assert (stored.info.status, len(stored.data.params), len(stored.data.metrics)) == ("FINISHED", 150, 2)


def test_the_fast_path_stores_what_mlflow_itself_would(store):
    values = [0.1, math.nan, math.inf, -math.inf, -0.0, 1e-300, 2.5]
    points = [Point(key, value, 1000 + step, step) for step, value in enumerate(values) for key in ("a", "b/c")]
    ours, theirs = (store.client.create_run(store.experiment_id).info.run_id for _ in range(2))
    file = sqlite_file(store.uri)
    insert_history(file, ours, points)
    # The second time is a flush that was interrupted and sent again.
    rest = insert_history(file, ours, points)
    assert len(rest) == 8
    store.client.log_batch(ours, [Metric(*point) for point in rest])
    store.client.log_batch(theirs, [Metric(*point) for point in points])
    with closing(sqlite3.connect(file)) as connection:
        for table in ("metrics", "latest_metrics"):
            rows = connection.execute(f"SELECT * FROM {table}").fetchall()
            stored = [
                {tuple(cell for cell in row if cell != run) for row in rows if run in row} for run in (ours, theirs)
            ]
            assert stored[0] == stored[1] != set()


def test_an_unexpected_table_leaves_every_value_to_mlflow(tmp_path):
    points = [Point("loss", 1.0, 0, step) for step in range(3)]
    assert insert_history(tmp_path / "other.db", "run", points) == points


def test_values_wait_for_their_flush(store, monkeypatch):
    monkeypatch.setattr(tracking, "FLUSH_SECONDS", math.inf)
    tracker = Tracker(store, {})
    run = tracker.start("run", {}, {})
    run.log_metrics({"loss": 1.0}, 0)
    tracker.tick()
    assert steps(store, run) == []
    tracker.flush()
    assert steps(store, run) == [0]


def test_a_refused_artifact_costs_neither_metrics_nor_status_and_is_named(store, tmp_path):
    (tmp_path / "mlruns").write_text("a file where the folder belongs")
    (tmp_path / "report.json").write_text("{}")
    tracker = Tracker(store, {})
    run = tracker.start("run", {}, {})
    run.attach(tmp_path / "report.json")
    run.log_metrics({"loss": 1.0})
    assert tracker.close("FINISHED").endswith("Not logged:\n  run: report.json")
    assert (store.client.get_run(run.id).info.status, steps(store, run)) == ("FINISHED", [0])


def test_later_params_arrive_and_a_changed_one_costs_nothing_else(store):
    tracker = Tracker(store, {})
    run = tracker.start("run", {"rows": "1"}, {})
    run.set_params({"rows": "2", "weights": "3"})
    assert tracker.close("FINISHED") is None
    data = store.client.get_run(run.id).data
    assert (data.params, data.tags["changed.rows"]) == ({"rows": "1", "weights": "3"}, "2")


def test_a_result_ends_the_curve_of_its_name_and_leaves_its_start_alone(store):
    tracker = Tracker(store, {})
    run = tracker.start("run", {}, {})
    for step in range(3):
        run.log_metrics({"loss": 9 - step, "val_loss": 9 - step}, step)
    run.log_metrics({"loss": 7, "val_loss": 5})
    assert tracker.close("FINISHED") is None
    assert steps(store, run) == [0, 1, 2]
    assert store.client.get_run(run.id).data.metrics == {"loss": 7, "val_loss": 5}
    assert [one.value for one in store.client.get_metric_history(run.id, "val_loss") if one.step == 0] == [9]


def test_datasets_are_inputs_whose_source_mlflow_can_read(store):
    tracker = Tracker(store, {})
    run = tracker.start("run", {}, {})
    run.log_dataset("tiles", "a" * 32, "net.py:data", "training")
    run.log_dataset("tiles", "b" * 64, "données/north.laz", "validation")
    assert run.unsent() == ["datasets"]
    assert tracker.close("FINISHED") is None
    inputs = store.client.get_run(run.id).inputs.dataset_inputs
    assert {(one.dataset.digest, get_source(one).uri, one.tags[0].value) for one in inputs} == {
        ("a" * 32, "net.py:data", "training"),
        ("b" * 36, "données/north.laz", "validation"),
    }


def test_passwords_are_not_logged(store):
    tracker = Tracker(store, {"command": "mpexp tracking.uri=https://me:hunter2@host"})
    run = tracker.start("run", {"tracking.uri": "https://me:hunter2@host"}, {})
    data = store.client.get_run(run.id).data
    assert (data.params["tracking.uri"], data.tags["command"]) == ("https://host", "mpexp tracking.uri=https://host")


@pytest.mark.exhaustive
def test_a_server_that_comes_back_gets_what_it_missed(tmp_path):
    with Server(tmp_path) as server:
        store = open_store(server.uri, "mpexp")
        tracker = Tracker(store, {})
        run = tracker.start("run", {}, {})
    run.log_metrics({"loss": 1.0}, 0)
    tracker.flush()
    assert run.unsent() == ["1 metric values"]
    with server:
        assert tracker.close("FINISHED") is None
        assert steps(store, run) == [0]
