"""Which layers a pin names, and the fewest pins that name the same ones."""

import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

Kinds = Mapping[str, str]
"""Each layer's class name, by its path."""

OUTSIDE_LAYERS = ("input", "loss", "data")
FEW = 3
"""Up to this many pins are listed by path."""


def named_by(pin: str, kinds: Kinds) -> list[str]:
    """Gives the paths of the layers that a pin names.

    A pin is a path or a glob. One that matches no path is a class name.
    """
    paths = [path for path in kinds if path == pin or fnmatchcase(path, pin)]
    return paths or [path for path, kind in kinds.items() if kind == pin]


def covered_by(pins: Iterable[str], kinds: Kinds) -> set[str]:
    """Gives the layers that the pins name, and those inside them."""
    named = tuple(f"{path}/" for pin in pins for path in named_by(pin, kinds))
    return {path for path in kinds if f"{path}/".startswith(named)}


def shortest(paths: Sequence[str], kinds: Kinds) -> list[str]:
    """Puts globs and class names in the place of paths, wherever they cover no further layer."""
    pins, allowed = list(paths), covered_by(paths, kinds)
    if len(pins) <= FEW:
        return pins
    layers = [path for path in paths if path in kinds]
    patterns = dict.fromkeys([*_globs(layers), *(kinds[path] for path in layers)])
    covered = {pattern: covered_by([pattern], kinds) for pattern in patterns}
    covers = {pattern: found for pattern, found in covered.items() if found <= allowed}
    while True:
        counts = {pattern: len(found & set(pins)) for pattern, found in covers.items()}
        gains = {pattern: count for pattern, count in counts.items() if count > 1}
        if not gains:
            return pins
        best = max(gains, key=gains.__getitem__)
        pins = list(dict.fromkeys(best if pin in covers[best] else pin for pin in pins))


def _globs(paths: list[str]) -> list[str]:
    """Gives globs for paths that differ in their numbers: with any number, or with just these last digits."""
    wild, digits = [], dict[tuple[str, str], list[str]]()
    for path in map(glob.escape, paths):
        wild.append(re.sub(r"\d+", "*", path))
        for last in re.finditer(r"\d(?!\d)", path):
            digits.setdefault((path[: last.start()], path[last.end() :]), []).append(last[0])
    return [*wild, *(f"{head}[{''.join(sorted(found))}]{tail}" for (head, tail), found in digits.items())]
