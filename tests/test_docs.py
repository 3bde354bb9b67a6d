"""The manual's commands and programs do what it says, its generated parts are current, and its links lead somewhere.

A page is run from top to bottom in one folder. A block that opens with a file's name is that file, and a command that
is not to exit 0 says so in a comment. Blocks of `py` are quotations from the fault cases, which the gate audits.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mpexp.report import Culprit
from tests.engine.stored import key
from tests.engine.test_stored import FAULTY, diagnosis

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}
MANUAL = runpy.run_path(str(ROOT / "scripts/manual.py"))
FIRST_PAGES = ("README", "tutorial")
RUN_ELSEWHERE = ("pip install .", "scripts/run", "scripts/test", "mlflow ui")
"""tests/app/test_install.py installs, CI begins with the two scripts, and tests/tracking/test_links.py opens the UI."""
CALLING_TESTS = "\n[test() for name, test in list(globals().items()) if name.startswith('test_')]"


def text_of(name):
    return PAGES[name].read_text(encoding="utf-8")


def blocks(name):
    return re.findall(r"^```(\w*)\n(.*?)^```", text_of(name), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def without_figures(text):
    """The figures depend on the CPU's kernels, and the line breaks on the terminal."""
    return re.sub(r"[\d,.]+|\s", "", text)


class Reader:
    def __init__(self, project):
        self.project, self.printed = project, ""

    def follow(self, language, text):
        file = re.match(r"# (\S+\.(?:py|yaml))\n", text)
        if file:
            (self.project.folder / file[1]).parent.mkdir(parents=True, exist_ok=True)
            (self.project.folder / file[1]).write_text(text)
        elif language == "python":
            self.run([sys.executable, "-c", text + CALLING_TESTS], 0)
        elif language == "sh":
            for line in text.splitlines():
                self.type(line)

    def type(self, line):
        if "RUN_ID" in line:
            line = line.replace("RUN_ID", self.project.runs()[-1].info.run_id)
        status = re.search(r"# exits (\d)", line)
        if not line.startswith(RUN_ELSEWHERE):
            self.run(["bash", "-c", line], int(status[1]) if status else 0)

    def run(self, command, status):
        environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(command, cwd=self.project.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, f"{command[-1]}\n{done.stdout}{done.stderr}"
        self.printed += done.stdout


# tests/test_adding_a_part.py runs the architecture page.
WITH_CODE = [name for name in PAGES if name != "architecture" and {"sh", "python"} & dict(blocks(name)).keys()]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in FIRST_PAGES else pytest.mark.exhaustive)
        for name in WITH_CODE
    ],
)
def test_a_page_works_as_it_is_written(name, new_project, request):
    reader, folder = Reader(new_project), new_project.folder
    shutil.copytree(ROOT / "examples", folder / "examples")
    if name not in FIRST_PAGES:
        shutil.copy(ROOT / "examples/train.py", folder)
        reader.follow(*blocks("own-model")[0])
    if name == "spconv":
        (folder / "tiles").mkdir()
        for tile in request.getfixturevalue("real_data").rglob("test_data_*_LA93_IGN69.laz"):
            shutil.copy(tile, folder / "tiles")
            shutil.copy(tile, folder / "new.laz")
    for language, text in blocks(name):
        reader.follow(language, text)
        if language == "text" and name in FIRST_PAGES:
            for part in text.split("...\n"):
                assert without_figures(part) in without_figures(reader.printed), reader.printed


@pytest.mark.parametrize("name", PAGES)
def test_the_generated_parts_are_current(name):
    assert MANUAL["filled"](text_of(name)) == text_of(name), "Run python scripts/manual.py"


def test_each_example_has_the_cause_that_it_stands_under():
    examples = re.findall(r"^## ([^\n]*)\n[^#]*?<!-- example: (\w+)", text_of("causes"), re.MULTILINE)
    causes = {case["name"]: diagnosis(key(case, "build")).culprits[0].cause for case in FAULTY}
    assert len(examples) == text_of("causes").count("<!-- example") > 0
    assert [causes[case] for _, case in examples] == [heading.lower() for heading, _ in examples]
    sections = {Culprit("", cause, "").section for cause in (*causes.values(), "crash", "cause not found")}
    assert sections <= set(anchors(PAGES["causes"]))


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(name):
    page = PAGES[name]
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(name)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_script_that_the_benchmarks_name_exists():
    named = set(re.findall(r"`(\w+\.py)", text_of("benchmarks")))
    assert named and named <= {script.name for script in (ROOT / "scripts").iterdir()}
