"""The README's commands do what it says, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


# scripts/test is what runs this.
COMMANDS = [line for block in blocks("sh") for line in block.splitlines() if not line.startswith("scripts/test")]


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_of_the_readme(line, tmp_path):
    (tmp_path / "examples").mkdir()
    for example in (ROOT / "examples").glob("*.py"):
        (tmp_path / "examples" / example.name).write_bytes(example.read_bytes())
    program, *arguments = shlex.split(line, comments=True)
    start = [sys.executable, "-m", "mpexp"] if program == "mpexp" else [ROOT / program]
    done = subprocess.run([*start, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=1800)
    faulty = "rms_norm" in line
    assert done.returncode == (3 if faulty else 0), done.stdout + done.stderr
    if faulty:
        # The figures depend on the CPU's kernels, and the line breaks on the terminal.
        shown, printed = (re.sub(r"[\d,.]+|\s", "", text) for text in (blocks("text")[0], done.stdout))
        assert shown in printed, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], name
