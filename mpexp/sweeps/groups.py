"""Which outcomes are samples of the same thing, and the fewest overrides that tell the groups apart."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from mpexp.formats.precisions import PRECISIONS
from mpexp.formats.recipes import is_of_the_recipe
from mpexp.settings import policy_names
from mpexp.sweeps.matching import pooled_settings
from mpexp.sweeps.outcome import Outcome

Item = TypeVar("Item")
Settings = dict[str, str]

TELLING = ("experiment", "operator", "model", "dataset")
"""The choices that best name a group, best first."""


@dataclass(frozen=True)
class Group:
    policy: str
    overrides: tuple[str, ...]
    outcomes: tuple[Outcome, ...]
    """One outcome for each seed, in the order of the seeds."""

    @property
    def name(self) -> str:
        return name_of(self.policy, self.overrides)


def group(outcomes: Iterable[Outcome]) -> list[Group]:
    outcomes = list(outcomes)
    all_settings = pooled_settings(outcomes)
    outcomes = [replace(one, settings=settings) for one, settings in zip(outcomes, all_settings, strict=True)]
    alike = _split(outcomes, lambda one: frozenset(one.settings.items()))
    members = [part for same in alike for part in _by_conditions(same)]
    labels = _labels([part[0].settings for part in members])
    groups = []
    for part, label in zip(members, labels, strict=True):
        rivals = [other[0].conditions for other in members if other[0].settings == part[0].settings]
        label += [_condition(key, part) for key in part[0].conditions if key in _varying(rivals)]
        groups.append(Group(part[0].report.policy, tuple(label), _one_a_seed(part)))
    return sorted(groups, key=lambda group: (group.overrides, _place_of(group.policy)))


def _place_of(policy: str) -> tuple[int, str]:
    """The user's own recipes come last."""
    names = policy_names()
    return names.index(policy) if policy in names else len(names), policy


def is_emulated(policy: str) -> bool:
    return policy not in PRECISIONS


def name_of(policy: str, overrides: tuple[str, ...]) -> str:
    name = " ".join((policy, *overrides))
    return f"{name} (emulated)" if is_emulated(policy) else name


def _condition(key: str, outcomes: list[Outcome]) -> str:
    """A version of the files is told by when it first ran, and from which commit."""
    text = f"{key}={outcomes[0].conditions[key]}"
    if key != "files":
        return text
    first = min((one for one in outcomes if one.conditions), key=lambda one: one.finished)
    date = time.strftime("%Y-%m-%d %H:%M", time.localtime(first.finished))
    return f"{text} ({date}, commit {first.commit})" if first.commit else f"{text} ({date})"


def _split(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())


def _by_conditions(outcomes: list[Outcome]) -> list[list[Outcome]]:
    """A job that died before it learnt its conditions counts against every group it might have joined."""
    unknown = [outcome for outcome in outcomes if not outcome.conditions]
    known = _split((one for one in outcomes if one.conditions), lambda one: frozenset(one.conditions.items()))
    return [part + unknown for part in known] or [unknown]


def _one_a_seed(outcomes: list[Outcome]) -> tuple[Outcome, ...]:
    """A repeated seed is one sample. A rerun replaces an error, but no rerun erases a failure."""

    def weight(outcome: Outcome) -> tuple[int, float]:
        return ("error", "pass", "fail").index(outcome.report.verdict), outcome.finished

    repeats = _split(outcomes, lambda outcome: outcome.report.seed)
    return tuple(sorted((max(same, key=weight) for same in repeats), key=lambda outcome: outcome.report.seed))


def _varying(all_settings: list[Settings]) -> list[str]:
    keys = sorted({key for settings in all_settings for key in settings})
    return [key for key in keys if len({settings.get(key) for settings in all_settings}) > 1]


def _labels(all_settings: list[Settings]) -> list[list[str]]:
    """Choices such as `model=cnn` first, then the values that differ among groups which made the same choices.

    The policy's name stands before the label, and tells its recipe from those of other names.
    """

    def values(settings: Settings, keys: list[str]) -> tuple[str | None, ...]:
        return tuple(settings.get(key) for key in keys)

    def distinct(keys: list[str]) -> int:
        return len({values(settings, keys) for settings in all_settings})

    choices = [key for key in _varying(all_settings) if "." not in key and key != "policy"]
    choices.sort(key=lambda key: TELLING.index(key) if key in TELLING else len(TELLING))
    for key in reversed(list(choices)):
        rest = [other for other in choices if other != key]
        if distinct(rest) == distinct(choices):
            choices = rest
    labels = []
    for settings in all_settings:
        peers = [other for other in all_settings if values(other, choices) == values(settings, choices)]
        of_the_name = _varying([other for other in peers if other.get("policy") == settings.get("policy")])
        keys = [key for key in _varying(peers) if key != "policy" and (key in of_the_name or not is_of_the_recipe(key))]
        labels.append([f"{key}={settings[key]}" for key in choices + keys if key in settings])
    return labels
