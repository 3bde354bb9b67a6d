"""`task=diagnose`: the configured model through an incident, with an audit's result files."""

from dataclasses import replace
from pathlib import Path

from mpexp.app.config.request import key_of
from mpexp.app.tasks import audit
from mpexp.app.tasks.job import Job
from mpexp.data.dataset import Dataset
from mpexp.report import Report
from mpexp.watching.incident import Incident


def _diagnose(job: Job) -> Report:
    from mpexp.app.tasks import data
    from mpexp.app.tasks.parts import CUSTOM, Parts
    from mpexp.auditing.incidents import diagnose_incident

    config = job.request.config
    incident = Incident.load(Path(str(config.incident)).expanduser())
    # A built-in model takes its sizes from the dataset.
    is_custom = job.request.resolved["model"]["_target_"] == CUSTOM
    parts = Parts(job, Dataset(incident.batch) if is_custom else data.load_dataset(job))
    parts.steps, job.params = incident.planned_steps, job.params | {"policy": incident.policy.name}
    repair = config.repair or "repair" not in map(key_of, job.overrides)
    return diagnose_incident(parts.model, incident, job.device, repair, job, config.search_seconds)


TASK = replace(audit.TASK, run=_diagnose)
