import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def bounds(lines, operator):
    return {
        one.name: Version(limit.version)
        for one in map(Requirement, lines)
        for limit in one.specifier
        if limit.operator == operator
    }


def test_the_oldest_environment_holds_each_declared_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = bounds([*project["dependencies"], *project["optional-dependencies"]["jax"]], ">=")
    assert bounds((ROOT / "environments/oldest.txt").read_text().splitlines()[1:], "==") == declared
