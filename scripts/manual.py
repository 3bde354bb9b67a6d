"""Fills the parts of the manual that come from the code: python scripts/manual.py

Each lies between a comment that names it, such as <!-- keys -->, and <!-- end -->.
"""

import ast
import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from omegaconf import OmegaConf

from mpexp.app.config.composer import Composer, parse_arguments
from mpexp.app.config.keys import GROUPS, KEYS
from mpexp.formats.recipes import is_of_the_recipe
from mpexp.parts import catalogue
from mpexp.report import Coverage, Culprit, Finding, Repair, Report
from mpexp.worth import Cost

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
REGION = re.compile(r"(<!-- (\w+):?([^\n]*) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def groups() -> str:
    rows = []
    for group, default in GROUPS.items():
        names = catalogue.options(group) if group != "checks" else ("standard", "smoke")
        options = [f"**`{name}`**" if name == default else f"`{name}`" for name in names]
        listed = "[see calibration](calibration.md#operators)" if group == "operator" else ", ".join(options)
        rows.append([f"`{group}`", listed, KEYS[group].meaning])
    return table(["Group", "Options", "What it does"], rows)


def keys() -> str:
    config = OmegaConf.to_container(Composer(parse_arguments([])).compose(["model=mlp"], sweep=False))
    rows = []
    for name, declaration in KEYS.items():
        if is_of_the_recipe(name):
            continue  # They have their own page.
        value = config
        for part in name.split("."):
            value = value[part] if isinstance(value, dict) else None
        if not declaration.is_group and not isinstance(value, dict):
            rows.append(
                [f"`{name}`", f"`{value if isinstance(value, str) else json.dumps(value)}`", declaration.meaning]
            )
    return table(["Key", "Default", "What it does"], rows)


def checks() -> str:
    """A check's file opens with a comment on the check, and has one above each limit."""
    entries = []
    for file in sorted((ROOT / "conf/checks").glob("*.yaml")):
        text = file.read_text(encoding="utf-8")
        for comment, indent, name, value in re.findall(r"((?: *#.*\n)+)( *)(\w+):(.*)", text):
            words = " ".join(comment.replace("#", " ").split())
            if indent:
                entries.append(f"  - `{name}={value.strip()}`: {words}")
            elif name == file.stem:
                entries.append(f"- **`{name}`**: {words}")
    return "\n".join(entries)


def report() -> str:
    parts = {"": Report, "findings": Finding, "culprits": Culprit, "repair": Repair, "coverage": Coverage, "cost": Cost}
    stored = Report("pass", "float32", 0, "cpu").to_dict()
    rows = []
    for part, kind in parts.items():
        described = {name: text for name, text in _fields(kind) if part or name in stored}
        plain = ", ".join(f"`{name}`" for name, text in described.items() if not text)
        rows.append([f"**`{part}`**" if part else "**The report**", f"Has {plain}, and:" if plain else "Has:"])
        rows += [[f"`{name}`", text] for name, text in described.items() if text]
    return table(["Key", "Value"], rows)


def _fields(kind: type) -> Iterator[tuple[str, str]]:
    """Gives each field of a dataclass with the docstring under it."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    for statement, following in itertools.pairwise([*ast.iter_child_nodes(definition), None]):
        if isinstance(statement, ast.AnnAssign):
            text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            yield ast.unparse(statement.target), text


def example(case: str, *names: str) -> str:
    """Quotes functions of a fault case. Those before the arrow are faulty, and those after it are the fix."""
    source = (ROOT / "scripts/faults/cases" / f"{case}.py").read_text(encoding="utf-8")
    truth = json.loads((ROOT / "scripts/faults/truth.json").read_text(encoding="utf-8"))
    policy = next(one["policy"] for one in truth if one["name"] == case)
    arrow = names.index("->")
    faulty, fixed = ([_quoted(source, name) for name in side] for side in (names[:arrow], names[arrow + 1 :]))
    return "\n".join(
        ["```py", f"# Fails under {policy}", "\n\n".join(faulty), "", "# Passes", "\n\n".join(fixed), "```"]
    )


def _quoted(source: str, name: str) -> str:
    node: ast.AST = ast.parse(source)
    for part in name.split("."):
        node = next(child for child in ast.iter_child_nodes(node) if getattr(child, "name", None) == part)
    match node:
        # Of a builder that only hands its layers to the case's model, those layers are all that matters.
        case ast.FunctionDef(body=[ast.Return(value=ast.Call(func=ast.Name(id="_model")) as call)]):
            return "\n".join(ast.get_source_segment(source, one) or "" for one in (*call.args, *call.keywords))
    return textwrap.dedent(ast.get_source_segment(source, node, padded=True) or "")


WRITERS: dict[str, Callable[..., str]] = {one.__name__: one for one in (groups, keys, checks, report, example)}


def filled(text: str) -> str:
    return REGION.sub(lambda region: f"{region[1]}{WRITERS[region[2]](*region[3].split())}\n{region[4]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
