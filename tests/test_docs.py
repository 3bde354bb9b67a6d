"""The README's commands do what it says, and the manual's links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


LINES = [line for block in blocks("sh") for line in block.splitlines()]
# scripts/test is what runs this.
COMMANDS = [line for line in LINES if not line.startswith(("scripts/test", "git "))]


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_of_the_readme(line, tmp_path):
    (tmp_path / "examples").mkdir()
    for example in (ROOT / "examples").glob("*.py"):
        (tmp_path / "examples" / example.name).write_bytes(example.read_bytes())
    program, *arguments = shlex.split(line, comments=True)
    start = [sys.executable, "-m", "mpexp"] if program == "mpexp" else [ROOT / program]
    done = subprocess.run([*start, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=1800)
    faulty = "train.py" in line
    assert done.returncode == (3 if faulty else 0), done.stdout + done.stderr
    if faulty:
        # The figures depend on the CPU's kernels, and the line breaks on the terminal.
        shown, printed = (re.sub(r"[\d,.]+|\s", "", text) for text in (blocks("text")[0], done.stdout))
        assert shown in printed, done.stdout
        subprocess.run(LINES[LINES.index(line) + 1], shell=True, cwd=tmp_path, check=True)
        assert 'RmsNorm(dtype="float32")' in (tmp_path / "examples/train.py").read_text()


@pytest.mark.slow
def test_the_way_from_an_audit_to_a_trained_model(project):
    (project.folder / "net.py").write_text(next(block for block in blocks("python") if "def data" in block))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = 'mpexp() { python -m mpexp "$@"; echo "status $?"; }\n' + blocks("bash")[0]
    done = subprocess.run(["bash", "-c", script], cwd=project.folder, env=environment, capture_output=True, text=True)
    assert (done.returncode, re.findall(r"^status (.*)", done.stdout, re.MULTILINE)) == (0, ["3", "0", "0"]), done
    assert "policy.keep_float32=['norm']" in done.stdout
    assert re.search(r"^1 +mixed_float16 model.args.width=64 ", done.stdout, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], name
