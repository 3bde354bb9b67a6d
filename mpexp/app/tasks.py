"""The tasks that run as tracked jobs, and so can be swept."""

JOB_TASKS = {
    "audit": "mpexp.app.audit:audit",
    "calibrate": "mpexp.app.calibrate:calibrate",
}
"""Functions from a `Job` to a `Report`, imported once Keras has started. They raise `MpexpError` if they cannot run."""

TASKS = (*JOB_TASKS, "compare")

RESULT_FILES = {"audit": "report", "calibrate": "calibration", "compare": "summary"}
"""Without their suffixes."""
