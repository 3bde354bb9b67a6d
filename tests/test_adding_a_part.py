"""The examples of docs/architecture.md work as written, and a built-in part needs no entry in any list."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import mpexp
from tests.app.project import SMALL
from tests.small import data, stack, statuses

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"```(?:python|yaml)\n# (\S+\.(?:py|yaml))\n(.*?)```", PAGE, re.DOTALL))
(COMMAND,) = [shlex.split(line)[1:] for line in PAGE.splitlines() if line.startswith("mpexp --config-dir")]


@pytest.fixture
def written(project):
    for name, text in FILES.items():
        (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / name).write_text(text)
    return project


def finding(report):
    return next(one for one in report["findings"] if one["check"] == "headroom")


def test_the_example_check_passes_and_can_fail(command, written):
    assert command(*COMMAND, *SMALL).status == 0
    assert command(*COMMAND, *SMALL, "checks.headroom.least=1e9").status == 3
    assert [finding(report)["status"] for report in written.read("report.json")] == ["pass", "fail"]
    assert "Did you mean least?" in command(*COMMAND, "+checks.headroom.lest=1").err


def test_the_example_check_in_python(written):
    headroom = runpy.run_path(str(written.folder / "my_checks.py"))["headroom"]
    assert statuses(mpexp.audit(stack, data(), epochs=1, checks=["smoke", headroom]))["headroom"] == "pass"


@pytest.mark.slow
def test_as_a_built_in_check_it_is_standard_at_once_and_splits_no_sweep(written, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    for name in ("mpexp", "conf"):
        shutil.copytree(ROOT / name, copy / name)
    (copy / "mpexp/checks/headroom.py").write_text(FILES["my_checks.py"])
    options = FILES["my_conf/checks/headroom.yaml"].replace("my_checks.", "mpexp.checks.headroom.")
    (copy / "conf/checks/headroom.yaml").write_text(options)
    extended = {"env": {"PYTHONPATH": str(copy)}}

    assert written.run(*SMALL).status == written.run(*SMALL, "seed=1", **extended).status == 0
    assert finding(written.read("report.json")[1])["status"] == "pass"
    written.run("task=compare", **extended)
    assert [one["seeds"] for one in written.read("summary.json")[0]["comparisons"]] == [[0, 1]]
    last = "from mpexp.checks import STANDARD; import json; print(json.dumps(STANDARD[-1].func.__name__))"
    assert json.loads(written.run(python=("-c", last), **extended).out) == "headroom"
