"""Which arrays of a file are the features, labels and weights, from their names and shapes alone."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mpexp.data.npz import Header
from mpexp.errors import DataError, MpexpError

WORDS = {
    "features": ("x", "features", "inputs", "input", "data", "images", "arr0"),
    "labels": ("y", "labels", "label", "targets", "target", "arr1"),
    "weights": ("sampleweight", "sampleweights"),
}
TRAIN = ("train", "training", "")
HELD_OUT = ("val", "valid", "validation", "test")
VALIDATION = "validation_"
"""What the options for the held-out arrays start with."""

Names = str | Sequence[str] | None
Roles = dict[str, list[str]]
"""The arrays of one split under `features`, `labels` and perhaps `weights`, in that order. Several are columns."""


def listed(key: str, names: Names) -> list[str]:
    """Gives the value of the option `key` as a list, which is empty for None."""
    if names is None:
        return []
    found = list(names) if isinstance(names, Sequence) and not isinstance(names, str) else [names]
    several = not key.endswith("weights")
    # Hydra reads the name 0 as a number.
    if not found or not all(type(name) in (str, int) for name in found) or (len(found) > 1 and not several):
        rule = "the name of an array"
        if several:
            rule += ", or a list of names such as [x,y,z]"
        raise MpexpError(f"dataset.{key}={names!r} is not valid. Give {rule}.")
    return [str(name) for name in found]


def assign_roles(file: Path, headers: Mapping[str, Header], options: Mapping[str, Names]) -> list[Roles]:
    """Gives the training arrays, then the held-out ones if there are any. A guess with a rival is refused."""
    given = {key: listed(key, names) for key, names in options.items()}
    arrays = _Arrays(file, headers, given)
    named = [name for role in WORDS for name in given[role]]
    splits = (_split_of(named[0], TRAIN + HELD_OUT), "") if named else TRAIN
    train = arrays.find("", splits, {role: [words] for role, words in WORDS.items()})
    if not train and arrays.is_unlabelled():
        return [{"features": given["features"] or list(headers)}]
    if not train:
        raise arrays.refusal(
            "but no features and labels among them. Name them x and y, or set dataset.features and dataset.labels."
        )
    # Where the user chose fine_train over y_train, the held-out labels are fine_test and never y_test.
    taken = {stem for name in named for stem in _stems(name)}
    twins = {
        role: [_stems(name) for name in given[role]] or [tuple(word for word in words if word not in taken)]
        for role, words in WORDS.items()
    }
    held_out = arrays.find(VALIDATION, HELD_OUT, twins)
    if not held_out and any(given[VALIDATION + role] for role in WORDS):
        raise arrays.refusal(
            "but the held-out features and labels are not both known. "
            "Set dataset.validation_features and dataset.validation_labels."
        )
    arrays.require_no_lookalike(train)
    return [train, held_out] if held_out else [train]


class _Arrays:
    """A file's arrays, and those that have no role yet."""

    def __init__(self, file: Path, headers: Mapping[str, Header], given: Mapping[str, list[str]]) -> None:
        self.file, self.headers, self.given = file, headers, given
        for key, names in given.items():
            missing = [name for name in names if name not in headers]
            if missing:
                raise self.refusal(f"but no {missing[0]!r}. Set dataset.{key} to one of them.")
        self.free = [name for name in headers if not any(name in names for names in given.values())]

    def find(self, prefix: str, splits: Sequence[str], words: Mapping[str, list[tuple[str, ...]]]) -> Roles:
        """Finds the roles in the first of `splits` with features and labels. `words` spell each array of each role."""
        for split in splits:
            readings = {
                role: [tuple(self.given[prefix + role])]
                if self.given[prefix + role]
                else list(itertools.product(*(self._called(spellings, split) for spellings in words[role])))
                for role in WORDS
            }
            if readings["features"] and readings["labels"]:
                roles = self._only(prefix, {role: found for role, found in readings.items() if found})
                self.free = [name for name in self.free if not any(name in names for names in roles.values())]
                return roles
        return {}

    def is_unlabelled(self) -> bool:
        """Tells whether the file holds nothing that could be labels."""
        others = [key for key, names in self.given.items() if names and key != "features"]
        return not others and len(self.free) == (0 if self.given["features"] else 1)

    def require_no_lookalike(self, train: Roles) -> None:
        """Two guesses rest on too little: the order of unnamed arrays, and a column x that may be a coordinate."""
        guessed = [train[role][0] for role in ("features", "labels") if not self.given[role]]
        shape = self.headers[train["features"][0]].shape
        alike = [name for name in self.free if self.headers[name].shape[:1] == shape[:1]]
        if any(map(_is_unnamed, guessed)) and any(map(_is_unnamed, alike)):
            raise self.refusal(
                f"of shapes {', '.join(str(header.shape) for header in self.headers.values())}, and their order does "
                "not say which is which. Set dataset.features and dataset.labels. For the order of train_test_split: "
                "dataset.features=arr_0 dataset.validation_features=arr_1 dataset.labels=arr_2 "
                "dataset.validation_labels=arr_3."
            )
        columns = [name for name in alike if len(self.headers[name].shape) == 1 and _split_of(name, HELD_OUT) == ""]
        if len(shape) == 1 and columns and not self.given["features"] and "x" in _stems(guessed[0]):
            raise self.refusal(
                f"and {guessed[0]} may be one column of several. Set dataset.features to one array or a list of "
                "columns, and dataset.labels, as in 'dataset.features=[x,y,z]' dataset.labels=labels."
            )

    def refusal(self, problem: str) -> DataError:
        return DataError(f"{self.file} has the arrays {', '.join(self.headers) or '(none)'}, {problem}")

    def _called(self, words: Sequence[str], split: str) -> list[str]:
        spellings = {spelling for word in words for spelling in (word + split, split + word)}
        return [name for name in self.free if _plain(name) in spellings]

    def _only(self, prefix: str, readings: Mapping[str, list[tuple[str, ...]]]) -> Roles:
        """Text and arrays of another length, such as the names of the classes, are no rivals."""
        every = list(itertools.product(*readings.values()))
        usable = [reading for reading in every if self._usable([name for names in reading for name in names])]
        if len(usable) > 1:
            rivals = {
                role: list(dict.fromkeys("+".join(reading[index]) for reading in usable))
                for index, role in enumerate(readings)
            }
            the = "the held-out" if prefix else "the"
            doubts = [f"{the} {role} could be {' or '.join(names)}" for role, names in rivals.items() if len(names) > 1]
            keys = [f"dataset.{prefix}{role}" for role in rivals if role != "weights" or len(rivals[role]) > 1]
            raise self.refusal(
                f"so {', and '.join(doubts)}. Say which is which with {' and '.join(keys)}. "
                f"A list, as in 'dataset.{prefix}features=[x,y,z]', joins arrays as columns."
            )
        # With no usable reading, loading the first one says what is wrong with it.
        return {role: list(names) for role, names in zip(readings, (usable or every)[0], strict=True)}

    def _usable(self, names: list[str]) -> bool:
        headers = [self.headers[name] for name in names]
        return all(header.numeric for header in headers) and len({header.shape[:1] for header in headers}) == 1


def _plain(name: str) -> str:
    return re.sub(r"[_\-. ]", "", name.lower())


def _is_unnamed(name: str) -> bool:
    """Tells whether this is what `numpy.savez` calls an array that it was given without a name."""
    return re.fullmatch(r"arr\d+", _plain(name)) is not None


def _split_of(name: str, splits: Sequence[str]) -> str:
    plain = _plain(name)
    return max((split for split in splits if plain.startswith(split) or plain.endswith(split)), key=len, default="")


def _stems(name: str) -> tuple[str, ...]:
    """Gives the name with and without its training split, since `strain` only seems to have one."""
    plain, split = _plain(name), _split_of(name, TRAIN)
    return plain, plain.removeprefix(split), plain.removesuffix(split)
