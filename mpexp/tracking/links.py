"""Makes the links by which a person finds runs in MLflow's UI."""

import hashlib
import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from mpexp.tracking import address
from mpexp.tracking.redaction import is_database_server, redacted

MOST_RUNS = 100
"""Their ids must fit in a tag of 5,000 characters."""
COLOUR = "mlflow.runColor"
FIRST_CURVES = ("loss", "grad_norm")
LINE = {"xAxisKey": "step", "scaleType": "linear", "xAxisScaleType": "linear", "lineSmoothness": 0, "range": {}}
DIFFERENCES = {
    "chartName": "Settings and dtypes that differ",
    "compareGroups": ["Parameters"],
    "showDifferencesOnly": True,
}


def _section(name: str, columns: int) -> dict[str, Any]:
    return {"uuid": name, "name": name, "columns": columns, "display": True, "isReordered": True}


def _chart(section: str, name: str, **options: Any) -> dict[str, Any]:
    return {"uuid": f"mpexp-{name}", "metricSectionId": section, "deleted": False, "isGenerated": False, **options}


@dataclass(frozen=True)
class View:
    """The charts of the runs that meet a condition. These are the UI's own words, which a browser test holds it to."""

    condition: str

    @property
    def _selection(self) -> dict[str, Any]:
        # In order of date, which is the default, the UI folds a sweep's runs into their parent's row and draws none.
        return {"searchFilter": self.condition, "orderByKey": "tags.`mlflow.runName`", "orderByAsc": True}

    @property
    def _key(self) -> str:
        return hashlib.sha256(self.condition.encode()).hexdigest()[:12]

    def tag(self) -> tuple[str, str]:
        """Gives the experiment tag in which the UI's Share button would keep the view."""
        # Otherwise only ten runs are drawn, and the charts are in the order of the alphabet.
        layout = {
            "runsHiddenMode": "SHOW_ALL",
            "isAccordionReordered": True,
            "compareRunSections": [_section("Training", columns=2), _section("Settings", columns=1)],
            "compareRunCharts": [
                *(_chart("Training", name, type="LINE", metricKey=name, **LINE) for name in FIRST_CURVES),
                _chart("Settings", "differences", type="DIFFERENCE", **DIFFERENCES),
            ],
        }
        return f"mlflow.sharedViewState.{self._key}", json.dumps(self._selection | layout)

    def query(self, *, tagged: bool) -> dict[str, str]:
        """Gives the query of a link to the view. Without the tag, a link can say which runs to draw, but not how."""
        state = {"viewStateShareKey": self._key} if tagged else {**self._selection, "orderByAsc": "true"}
        return {**state, "compareRunsMode": "CHART"}


def how_to_view(uri: str, experiment_id: str, query: dict[str, str], run_id: str | None = None) -> str:
    """Gives the link to an experiment's runs or to one of them, after whatever must be done before it opens."""
    # Without this the UI opens on its GenAI page, which lists no runs.
    query = {**query, "workflowType": "machine_learning"}
    run = f"/{run_id}" if run_id else ""
    page, uri = f"/#/experiments/{experiment_id}/runs{run}?{urlencode(query, quote_via=quote)}", redacted(uri)
    if address.is_http(uri):
        return uri.rstrip("/") + page
    if address.is_databricks(uri):
        return f"your Databricks workspace, at /ml/experiments/{experiment_id}{run and f'/runs{run}'}"
    if not (address.sqlite_file(uri) or is_database_server(uri)):
        return f"the UI of {uri}, at {page}"
    # A bare `mlflow ui` prefers an old-style folder store to the database, and then refuses it.
    bare = address.sqlite_file(uri) == Path.cwd() / "mlflow.db" and not any(Path("mlruns").glob("*/meta.yaml"))
    command = "mlflow ui" if bare else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
    return f"{command}, then http://127.0.0.1:5000{page}"


def comparison(sweep_id: str | None, run_ids: list[str]) -> View | None:
    """Gives a view of a sweep's runs with their baselines, or else of the given runs.

    Gives None if there are no runs, or too many.
    """
    if sweep_id:
        return View(f"tags.`mlflow.parentRunId` = '{sweep_id}'")
    return View(f"run_id IN ({', '.join(map(repr, run_ids))})") if 0 < len(run_ids) <= MOST_RUNS else None
