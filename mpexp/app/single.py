"""A command without `--multirun`: one job."""

from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from mpexp.app.compare import compare
from mpexp.app.composer import Composer
from mpexp.app.job import Launch, clear_results
from mpexp.app.request import read_request
from mpexp.app.runner import run_job
from mpexp.app.tasks import RESULT_FILES
from mpexp.reports import messages
from mpexp.sweeps.outcome import EXIT_STATUS
from mpexp.tracking.provenance import provenance
from mpexp.tracking.store import open_store


def run_single(composer: Composer, composed: DictConfig) -> int:
    composer.refuse_shadowed(composed)
    config = read_request(composed, composed.hydra.runtime.choices).config
    folder = Path(composed.hydra.run.dir).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    clear_results(folder, RESULT_FILES[config.task])
    store = open_store(config.tracking.uri, config.tracking.experiment, create=config.task != "compare")
    for note in store.notes:
        messages.warn(note)
    if config.task == "compare":
        return composer.run(composed, partial(compare, store))
    report = composer.run(composed, partial(run_job, Launch(store, provenance()))).report
    if report.verdict != "error":
        messages.say_where(folder, "report.html", store.how_to_view())
    return EXIT_STATUS[report.verdict]
