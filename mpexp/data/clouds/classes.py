"""Maps a survey's class codes to the class numbers that a model predicts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mpexp.data.clouds.cloud import IGNORED, Cloud
from mpexp.errors import DataError, MpexpError

MOST_CLASSES = 256
"""As many as a LAS classification can hold."""


def class_numbers(classes: Mapping[str, Sequence[int]]) -> dict[int, int]:
    """From `{name: codes}` to `{code: number}`, numbering the classes in order."""
    numbers: dict[int, int] = {}
    names = list(classes)
    for number, (name, codes) in enumerate(classes.items()):
        if not isinstance(codes, Sequence) or not codes or not all(isinstance(code, int) for code in codes):
            raise MpexpError(f"dataset.classes.{name}={codes!r} is not valid. Give a list of codes, such as [3,4,5].")
        for code in codes:
            if numbers.setdefault(code, number) != number:
                raise MpexpError(
                    f"dataset.classes puts code {code} in both {names[numbers[code]]} and {name}. Keep it in one."
                )
    if not 2 <= len(names) <= MOST_CLASSES:
        raise MpexpError(f"dataset.classes names {len(names)} classes. Give from 2 to {MOST_CLASSES}.")
    return numbers


def relabel(
    clouds: Sequence[Cloud], numbers: Mapping[int, int] | None, ignore: Collection[int]
) -> tuple[list[Cloud], int]:
    """The clouds with class numbers for codes, and the number of classes.

    Without `numbers`, each code that occurs and is not in `ignore` is a class. With them, other codes are ignored.
    """
    found = [set(np.unique(cloud.labels).tolist()) for cloud in clouds]
    everywhere = set().union(*found)
    subject = clouds[0].name + (f" with its {len(clouds) - 1} other tiles" if len(clouds) > 1 else "")
    if numbers is None:
        numbers = {code: number for number, code in enumerate(sorted(everywhere - set(ignore)))}
        if len(numbers) > MOST_CLASSES:
            raise DataError(
                f"{subject} has {len(numbers):,} different labels, and the limit is {MOST_CLASSES}. "
                "Set dataset.label to class codes, or merge codes in dataset.classes."
            )
    for cloud, codes in zip(clouds, found, strict=True):
        if not codes & numbers.keys():
            raise DataError(
                f"{cloud.name} is unlabelled: it has no classified points (all are class {_listed(codes)}). "
                "Use a labelled tile, name its codes in dataset.classes, or set dataset.label to another dimension."
            )
    used = everywhere & numbers.keys()
    if len({numbers[code] for code in used}) < 2:
        raise DataError(
            f"{subject} has only one class (code {_listed(used)}), and a classifier needs two. "
            "Use a tile with more classes, or change dataset.classes or dataset.label."
        )

    relabelled = []
    for cloud in clouds:
        labels = np.full(len(cloud.labels), IGNORED, np.int16)
        for code in used:
            labels[cloud.labels == code] = numbers[code]
        relabelled.append(replace(cloud, labels=labels))
    return relabelled, max(numbers.values()) + 1


def _listed(codes: set[int]) -> str:
    return ", ".join(map(str, sorted(codes)[:12])) + (", ..." if len(codes) > 12 else "")
