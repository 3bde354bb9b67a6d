"""Keys that have no effect: setting one warns, and sweeping one is an error."""

from collections.abc import Collection, Iterable, Mapping

from mpexp.app.config.keys import KEYS, is_read
from mpexp.errors import MpexpError
from mpexp.reports import messages


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def unread_by(task: str, sweep: bool) -> dict[str, str]:
    """Returns each key that the command does not read, with the reason."""
    reasons = {}
    for key, declaration in KEYS.items():
        if not is_read(key, task):
            reasons[key] = f"task={task} does not read it"
        elif not sweep and task in declaration.sweep_only_for:
            reasons[key] = "only a sweep reads it"
    return reasons


def warn_unused_keys(
    unused: Mapping[str, str], given: Iterable[str], swept: Collection[str], written: Mapping[str, str]
) -> None:
    """Warns of each given key that has no effect, and refuses one that is swept.

    `given` are the keys that the user set. One that another key's value quotes has its effect through that.
    """
    quoting = [value for key, value in written.items() if not is_under(key, unused)]
    for key in dict.fromkeys([*swept, *given]):
        reason = next((reason for prefix, reason in unused.items() if is_under(key, [prefix])), None)
        if reason is None or any(f"${{{key}{end}" in value for value in quoting for end in "}."):
            continue
        if key in swept:
            raise MpexpError(f"{key} cannot be swept, because it has no effect: {reason}.")
        messages.warn_once(f"{key} has no effect: {reason}.")
