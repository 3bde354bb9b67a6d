"""The names, arguments and keys that were released. surface.json came from commit 50e84e9: only ever add to it.

The one exception is a break that CHANGELOG.md gives an upgrade step for.
"""

import json
import pkgutil
import re
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import mpexp
from mpexp.app.config import composer
from tests.released.surface import arguments, flat_keys

RELEASED = json.loads((Path(__file__).parent / "surface.json").read_text())
# These held a copy of loss_curve's default. None takes the same value from there.
FOLLOW_THE_MARGIN = {f"mpexp.checks.{name}" for name in ("ExecutionModes", "GradientUnderflow", "StalledUpdates")}


def accepts(now, released):
    """Whether every call that `released` took means the same to `now`."""

    def positional(words):
        return words[: words.index("*")] if "*" in words else words

    kept = set(released) - {"*"} <= set(now) and positional(now)[: len(positional(released))] == positional(released)
    return kept and all("=" in word or word.startswith("*") for word in set(now) - set(released))


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_keeps_its_path_and_arguments(name):
    now, released = arguments(pkgutil.resolve_name(name)), RELEASED["names"][name]
    if name in FOLLOW_THE_MARGIN:
        released = [word.replace("margin=0.25", "margin=None") for word in released]
    assert now == released or accepts(now, released), (now, released)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (["a", "b=1", "new=0", "*", "c=2", "more=0"], True),
        (["a", "new=0", "b=1", "*", "c=2"], False),
        (["a", "*", "b=1", "c=2"], False),
        (["a", "b=2", "*", "c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*", "c=2", "required"], False),
    ],
)
def test_a_break_is_told_from_an_addition(now, expected):
    assert accepts(now, ["a", "b=1", "*", "c=2"]) == expected


@pytest.mark.parametrize("option", RELEASED["keys"])
def test_a_released_option_keeps_its_keys(option):
    config = composer.Composer(composer.parse_arguments([])).compose([option], sweep=False)
    assert set(RELEASED["keys"][option]) <= set(flat_keys(OmegaConf.to_container(config)))


def test_each_name_that_the_architecture_page_lists_exists():
    page = (Path(mpexp.__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(mpexp[\w.]*)` \| (.*) \|$", page.partition("## What is released")[2], re.MULTILINE)
    listed = {f"{module}.{name}" for module, cell in rows for name in re.findall(r"`(\w+)`", cell)}
    assert "mpexp.checks.LayerError" in listed
    assert all(pkgutil.resolve_name(name) for name in listed)
    assert listed <= {*RELEASED["names"], *(name.rpartition(".")[0] for name in RELEASED["names"])}
