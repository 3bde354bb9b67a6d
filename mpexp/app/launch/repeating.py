"""A command that repeats an earlier job: `rerun=<run id>`, or a config.yaml that a job stored."""

import argparse
import copy
import json
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from mpexp.app.config import stored
from mpexp.app.config.composer import FOLDER_FLAGS, Composer
from mpexp.app.config.mistakes import explained, in_quotes
from mpexp.app.config.request import key_of
from mpexp.app.tasks.job import Launch
from mpexp.app.tasks.origin import COMMAND_FILE, CONFIG_FILE, origin_tags
from mpexp.errors import MpexpError
from mpexp.reports import messages
from mpexp.tracking import history
from mpexp.tracking.store import Store

MOST_LISTED = 20


@dataclass(frozen=True)
class Command:
    arguments: argparse.Namespace
    original: argparse.Namespace
    """These arguments name the user's files, where `arguments` may name a configuration that was made for it."""
    repeats: dict[str, str] | None = None
    """The tags of the run that it repeats."""
    fixed: list[str] = field(default_factory=list)
    """A stored job's values of these keys come before those of its script."""

    def launch(self, store: Store) -> Launch:
        return Launch(store, origin_tags(), {flag: vars(self.original)[flag] for flag in FOLDER_FLAGS}, self.repeats)


def spelt_out(arguments: argparse.Namespace) -> Command:
    """Gives a command that repeats a job as the arguments of an ordinary one, and any other as it is."""
    run_ids = [one.partition("=")[2].strip("'\"") for one in arguments.overrides if key_of(one) == "rerun"]
    if run_ids and run_ids[-1] != "null":
        return _rerun(arguments, run_ids[-1])
    values = stored.named_file(arguments)
    if values is None:
        return Command(arguments, arguments)
    base = _from_options(arguments, values)
    restored, _ = stored.restored(base, values, arguments.overrides)
    return Command(restored, base, fixed=_fixed(values, arguments.overrides))


def _rerun(arguments: argparse.Namespace, run_id: str) -> Command:
    further = [one for one in arguments.overrides if key_of(one) != "rerun"]
    of_the_store = [one for one in further if key_of(one).startswith("tracking.")]
    tracking = Composer(arguments).compose(of_the_store, sweep=False).tracking
    job = history.read_job(tracking.uri, run_id, (CONFIG_FILE, COMMAND_FILE))
    if CONFIG_FILE not in job.files:
        lines = [f"The run {run_id} is no single job. Its command was: {job.tags.get('command', 'not recorded')}"]
        if job.children:
            lines.append("To repeat one of its jobs, give that job's id:")
            lines += [f"  rerun={child}  {name}" for child, name in job.children.items()][:MOST_LISTED]
        raise MpexpError("\n".join(lines))
    values = yaml.safe_load(job.files[CONFIG_FILE])
    values["tracking"] = {"uri": tracking.uri, "experiment": job.experiment}
    if job.tags.get(history.ROLE) == "baseline" and "policy" not in map(key_of, further):
        further.insert(0, "policy=float32")
    further.append(f"rerun={in_quotes(run_id)}")
    recorded = _from_record(arguments, job, further)
    base = recorded or _from_options(arguments, values)
    restored, changed = stored.restored(base, values, further)
    changed = [key for key in changed if not key.startswith("tracking.")]
    if recorded and changed:
        messages.warn(f"Its command now gives other values of {', '.join(changed)}. The stored ones are used.")
    return Command(restored, base, job.tags, _fixed(values, further))


def _from_record(
    arguments: argparse.Namespace, job: history.StoredJob, further: list[str]
) -> argparse.Namespace | None:
    """Gives the job's own arguments, or None if it recorded none or their files are gone."""
    if COMMAND_FILE not in job.files:
        return None
    record, base = json.loads(job.files[COMMAND_FILE]), copy.copy(arguments)
    stored.require_given([key for key in record["redacted"] if not key.startswith("tracking.")], further)
    if record["folder"] != str(Path.cwd()):
        messages.warn(f"The run was started in {record['folder']}. Its relative paths now start from this folder.")
    vars(base).update({flag: vars(arguments)[flag] or record[flag] for flag in FOLDER_FLAGS})
    left_out = (*stored.NOT_REPEATED, "tracking")
    base.overrides = [one for one in record["overrides"] if key_of(one).partition(".")[0] not in left_out]
    base.overrides = [
        f"{one.partition('=')[0]}=''" if key_of(one) in record["redacted"] else one for one in base.overrides
    ]
    try:
        with explained():
            Composer(base).compose(base.overrides, sweep=False)
    except MpexpError as error:
        messages.warn(f"Its command no longer composes, so its stored {CONFIG_FILE} is used. {error}")
        return None
    return base


def _from_options(arguments: argparse.Namespace, values: stored.Values) -> argparse.Namespace:
    base = copy.copy(arguments)
    vars(base).update(dict.fromkeys(FOLDER_FLAGS), overrides=stored.closest_options(values))
    return base


def _fixed(values: stored.Values, further: list[str]) -> list[str]:
    """Another task takes other settings from a script."""
    return [] if "task" in map(key_of, further) else ["policy", *(f"train.{name}" for name in values.get("train", ()))]
