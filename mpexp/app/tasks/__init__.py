"""One module a task. Those that run as tracked jobs, and so can be swept, are listed here."""

from mpexp.app.tasks import audit, calibrate

JOB_TASKS = {"audit": audit.TASK, "scan": audit.TASK, "calibrate": calibrate.TASK}
