"""The examples of docs/architecture.md work as written, and a built-in part needs no entry in any list."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import mpexp
from tests.app.project import SHORT, SMALL
from tests.small import data, stack, statuses

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"```(?:python|yaml)\n# (\S+\.(?:py|yaml))\n(.*?)```", PAGE, re.DOTALL))
COMMAND, GROWTH, PARTS = [shlex.split(line)[1:] for line in PAGE.splitlines() if line.startswith("mpexp --config-dir")]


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
def test_the_example_with_a_measurement_of_its_own_passes_and_can_fail(command, written):
    assert command(*GROWTH, *SMALL).status == 0
    assert command(*GROWTH, *SMALL, "checks.input_growth.factor=1e5").status == 3
    failed = [one["check"] for one in written.read("report.json")[1]["findings"] if one["status"] == "fail"]
    assert failed == ["input_growth"]


def test_the_example_dataset_and_model(command, written):
    assert command(*PARTS, *SHORT).status == 0
    assert [layer["compute"] for layer in written.read("dtypes.json")[0]] == ["float16", "float32"]


@pytest.mark.parametrize(
    ("name", "text", "arguments", "words"),
    [
        ("checks/flat", "_target_: my_checks.headroom", "checks=[flat]", "must hold its keys under its name"),
        ("checks/odd", "odd:\n  _target_: my_checks.hedroom", "checks=[odd]", "checks.odd cannot be built"),
        ("checks/other", "", "checks=[standard,absent]", "--config-dir"),
        ("checks/dtypes", "dtypes: null", "checks=[smoke,dtypes]", "Error: .*dtypes.yaml is ignored"),
        ("dataset/bare", "_target_: net.data", "model=mlp dataset=bare", r"returned a tuple. Return Dataset"),
    ],
)
def test_a_newcomers_mistake_is_named(command, written, name, text, arguments, words):
    (written.folder / f"my_conf/{name}.yaml").write_text(text)
    result = command("--config-dir", "my_conf", *arguments.split())
    assert (result.status, bool(re.search(words, result.err)), "Traceback" in result.err) == (1, True, False), (
        result.err
    )


def test_a_limit_may_be_negative_if_its_default_is(command, written):
    (written.folder / "signed.py").write_text("def check(evidence, least=-1.0):\n    return []\n")
    (written.folder / "my_conf/checks/signed.yaml").write_text("signed:\n  _target_: signed.check\n  least: -2")
    assert command("-cd", "my_conf", *SMALL, "policy=float32", "checks=[smoke,signed]").status == 0
    assert "Give a number." in command("-cd", "my_conf", "checks=[signed]", "checks.signed.least=nan").err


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
    listing = written.run(python=("-c", "from mpexp.checks import STANDARD; print(STANDARD)"), **extended)
    assert "<function headroom " in listing.out, listing.err
