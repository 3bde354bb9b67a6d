"""The links that a command prints, in MLflow's own UI."""

import pytest

from mpexp.tracking import history, links
from mpexp.tracking.store import Store, open_store
from mpexp.tracking.tracker import Tracker
from tests.reports.browser import chromium
from tests.tracking.stores import Server, dead_port


def sweep(store, name, jobs):
    tracker = Tracker(store, {})
    parent = tracker.start(f"sweep {name}", {}, {})
    runs = [tracker.start(f"{name} job {number:02}", {}, {history.PARENT: parent.id}) for number in range(jobs)]
    for number, run in enumerate(runs):
        for step in range(3):
            run.log_metrics({"loss": number + 1 / (step + 1), "grad_norm": 1}, step)
        run.log_metrics({"accuracy": number / jobs})
    assert tracker.close("FINISHED") is None
    return parent.id, [run.id for run in runs]


@pytest.mark.slow
def test_a_link_opens_on_the_curves_and_results_of_its_own_runs(tmp_path):
    with Server(tmp_path) as server, chromium() as browser:
        store = open_store(server.uri, "mpexp")
        (wide, ids), (narrow, _) = sweep(store, "wide", 12), sweep(store, "narrow", 2)
        untagged = links.how_to_view(store.uri, store.experiment_id, links.comparison(narrow, []).query(tagged=False))
        for link, name, jobs in (
            (store.how_to_view(wide, ids), "wide", 12),
            (store.how_to_view(None, [*ids[:3], None]), "wide", 3),
            (untagged, "narrow", 2),
        ):
            page = browser.new_page(viewport={"width": 1600, "height": 1400})
            page.set_default_timeout(120_000)
            page.route(lambda url: not url.startswith(server.uri) or "/assistant/" in url, lambda route: route.abort())
            page.goto(link)
            page.get_by_text(f"{jobs} matching runs").wait_for()
            for number in range(jobs):
                page.get_by_text(f"{name} job {number:02} (loss)").wait_for(state="attached")
            page.locator(".barlayer .point").nth(jobs - 1).wait_for(state="attached")
            assert ("Compare by" in page.inner_text("body")) == (link is not untagged)
            page.close()


def test_a_store_that_has_gone_gets_a_link_that_needs_no_tag():
    with dead_port() as port:
        link = Store(f"http://127.0.0.1:{port}", "1").how_to_view("abc")
    assert "parentRunId%60%20%3D%20%27abc%27" in link and "viewStateShareKey" not in link


def test_the_view_of_the_most_runs_fits_in_a_tag():
    _, layout = links.comparison(None, ["0" * 32] * links.MOST_RUNS).tag()
    assert len(layout) <= 5000
