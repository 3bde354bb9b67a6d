"""What a sweep needs of Hydra's submitit launchers, beyond what they do by themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import OmegaConf

REQUEUES_OF_A_TRAINING = 100
REQUEUES_OF_OTHER_JOBS = 3
"""They keep no checkpoint, so one that is longer than the limit would never end."""


def requeue_by_default() -> None:
    """Hydra's default for SLURM gives up at the first time limit. Call this before composing."""
    if find_spec("submitit") is None or find_spec("hydra_plugins.hydra_submitit_launcher") is None:
        return
    from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

    OmegaConf.register_new_resolver("mpexp.requeues", _requeues, replace=True)
    node = OmegaConf.structured(SlurmQueueConf)
    node.max_num_timeout = "${mpexp.requeues:${task}}"
    ConfigStore.instance().store("submitit_slurm", node, "hydra/launcher", provider="submitit_launcher")


def _requeues(task: str) -> int:
    return REQUEUES_OF_A_TRAINING if task == "train" else REQUEUES_OF_OTHER_JOBS


@contextmanager
def waiting_for_every_job(launcher: str) -> Iterator[None]:
    """The launcher gives up at the first dead worker, while others still run. Inside, that job fails alone."""
    if "submitit" not in launcher:
        yield
        return
    from submitit import Job

    results = Job.results

    def results_or_failure(job: Any) -> list[Any]:
        try:
            return results(job)
        except Exception as error:
            return [JobReturn(status=JobStatus.FAILED, _return_value=error)]

    Job.results = results_or_failure  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Job.results = results  # type: ignore[method-assign]
