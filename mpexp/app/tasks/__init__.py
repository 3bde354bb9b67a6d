"""One module a task. Those that run as tracked jobs, and so can be swept, are listed here."""

from mpexp.app.tasks import audit, calibrate, diagnose, train

JOB_TASKS = {
    "audit": audit.TASK,
    "scan": audit.TASK,
    "train": train.TASK,
    "diagnose": diagnose.TASK,
    "calibrate": calibrate.TASK,
}
