"""Keys that have no effect: setting one warns, and sweeping one is an error."""

from collections.abc import Collection, Iterable, Mapping

from mpexp.errors import MpexpError
from mpexp.reports import messages

_CALIBRATION = ("operator", "trials", "rtol", "atol", "etol", "replay")
_UPDATES = ("optimizer", "schedule", "callbacks", "train.epochs")
_FITTING = ("train.shuffle", "train.distribute", "checkpoint", "monitor")
_TRAINING = (*_UPDATES, *_FITTING)
_SUBJECT = ("model", "dataset", "train.batch_size", "train.steps_per_epoch", "train.metrics")
_PINS = ("policy.loss_scale", "policy.keep_float32", "policy.keep_bfloat16")
_JUDGING = ("checks", "margin", "strict", "compare")
NOT_READ = {
    "audit": (*_CALIBRATION, *_FITTING, "compare", "incident"),
    "scan": (*_CALIBRATION, *_TRAINING, "memory", "rank", "compare", "incident"),
    "train": (*_CALIBRATION, *_JUDGING, "memory", "repair", "incident"),
    "diagnose": (
        *_CALIBRATION,
        *_FITTING,
        *_JUDGING,
        "memory",
        "rank",
        "policy",
        "callbacks",
        "train.epochs",
        "train.execution",
    ),
    "calibrate": (*_SUBJECT, *_TRAINING, *_PINS, *_JUDGING, "memory", "repair", "rank", "incident"),
    "compare": (
        *_CALIBRATION,
        *_SUBJECT,
        *_TRAINING,
        "train",
        "policy",
        "checks",
        "memory",
        "repair",
        "seed",
        "resume",
        "incident",
    ),
}
"""By task."""


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def unread_by(task: str, sweep: bool) -> dict[str, str]:
    """The keys, each with the reason."""
    alone = () if sweep or task == "compare" else ("margin", "strict", "rank", *["resume"] * (task != "train"))
    return dict.fromkeys(alone, "only a sweep reads it") | dict.fromkeys(
        NOT_READ[task], f"task={task} does not read it"
    )


def object_to(
    unused: Mapping[str, str], given: Iterable[str], swept: Collection[str], written: Mapping[str, str]
) -> None:
    """`given` are the keys that the user set. One that another key's value quotes has its effect through that."""
    quoting = [value for key, value in written.items() if not is_under(key, unused)]
    for key in dict.fromkeys([*swept, *given]):
        reason = next((reason for prefix, reason in unused.items() if is_under(key, [prefix])), None)
        if reason is None or any(f"${{{key}{end}" in value for value in quoting for end in "}."):
            continue
        if key in swept:
            raise MpexpError(f"{key} cannot be swept, because it has no effect: {reason}.")
        messages.warn_once(f"{key} has no effect: {reason}.")
