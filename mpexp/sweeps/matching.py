"""The rule by which two runs have the same settings, whichever releases stored them.

A key that both runs have must have the same value. A key that only one of them has is newer than the other run, and
tells them apart only if one of them overrode it: set it to something other than its default, added it or removed it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mpexp.formats.recipes import is_of_the_recipe
from mpexp.parts.digests import comparable

VERSION_1_CHECKS = (
    "baseline_learns",
    "device_kernels",
    "dtypes",
    "execution_modes",
    "finite_forward",
    "finite_loss",
    "first_epoch",
    "gradient_scale",
    "gradient_underflow",
    "head_dtype",
    "layer_error",
    "live_kernels",
    "loss_curve",
    "loss_ratio",
    "skipped_steps",
    "stalled_updates",
)
"""Every release that wrote version 1 had these, so a run that lacks one removed it. The list never grows."""
VERSION_1_NULL_MARGIN = "0.25"
"""Version 1 spells a check's null margin so."""


class Configured(Protocol):
    """A request, an outcome and a roster's entry are each of this type."""

    @property
    def settings(self) -> dict[str, str]: ...

    @property
    def overridden(self) -> Sequence[str] | None:
        """These settings are not at their defaults. It is None in version 1, which did not record them."""


@dataclass(frozen=True)
class Stored:
    """This holds settings that belong to none of those, such as a checkpoint's."""

    settings: dict[str, str]
    overridden: Sequence[str] | None


@dataclass(frozen=True)
class _Form:
    """These are a run's settings, spelt as those of the runs that it is compared with."""

    values: dict[str, str]
    overridden: frozenset[str]

    def differing_keys(self, other: "_Form") -> set[str]:
        unequal = {key for key, _ in self.values.items() ^ other.values.items()}
        shared = self.values.keys() & other.values.keys()
        return unequal & (shared | self.overridden | other.overridden)


def differing_keys(one: Configured, other: Configured) -> list[str]:
    first, second = _forms([one, other])
    return sorted(first.differing_keys(second))


def pooled_settings(runs: Sequence[Configured]) -> list[dict[str, str]]:
    """Returns each run's settings, with the defaults of the keys that it predates. Runs that pool get equal ones."""
    forms = _forms(runs)
    pools = _pools(forms)
    merged = [_merged(pool) for pool in pools]
    completed = [_with_later_defaults(one, merged) for one in merged]
    return [next(values for pool, values in zip(pools, completed, strict=True) if form in pool) for form in forms]


def _forms(runs: Sequence[Configured]) -> list[_Form]:
    all_values = comparable([run.settings for run in runs])
    if any(run.overridden is None for run in runs):
        all_values = list(map(_with_version_1_margins, all_values))
    return [_Form(values, _overridden(run)) for run, values in zip(runs, all_values, strict=True)]


def _with_version_1_margins(values: dict[str, str]) -> dict[str, str]:
    margins = [key for key in values if key.startswith("checks.") and key.endswith(".margin")]
    return values | {key: VERSION_1_NULL_MARGIN for key in margins if values[key] == "null"}


def _overridden(run: Configured) -> frozenset[str]:
    if run.overridden is not None:
        return frozenset(run.overridden)
    # Version 1 does not tell, so it is held to every key that it has or could have had.
    return frozenset([*run.settings, *(f"checks.{name}._target_" for name in VERSION_1_CHECKS)])


def _pools(forms: list[_Form]) -> list[list[_Form]]:
    """Every two members of a pool match. An old run that matches several pools joins the one with the most keys."""

    def order(form: _Form) -> tuple[int, int, list[tuple[str, str]]]:
        return -len(form.values), len(form.overridden), sorted(form.values.items())

    distinct = {(frozenset(form.values.items()), form.overridden): form for form in forms}
    pools: list[list[_Form]] = []
    for form in sorted(distinct.values(), key=order):
        for pool in pools:
            if not any(map(form.differing_keys, pool)):
                pool.append(form)
                break
        else:
            pools.append([form])
    return pools


def _merged(pool: list[_Form]) -> _Form:
    values = {key: value for form in pool for key, value in form.values.items()}
    return _Form(values, frozenset(key for form in pool for key in form.overridden))


def _with_later_defaults(form: _Form, others: list[_Form]) -> dict[str, str]:
    """A summary names its rows by the keys in which they differ, and a key that a row predates is not one of them."""
    values = dict(form.values)
    # Filling in a key that any run overrode could make two pools equal.
    overridden = {key for other in others for key in other.overridden}
    for other in sorted(others, key=lambda other: len(form.differing_keys(other))):
        for key in other.values.keys() - overridden:
            if not is_of_the_recipe(key):
                values.setdefault(key, other.values[key])
    return values
