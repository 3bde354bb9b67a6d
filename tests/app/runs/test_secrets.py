"""Text from the environment, and text under a key such as `token`, is stored nowhere."""

import zipfile

import pytest
import yaml

from tests.app.project import roles
from tests.app.runs.folders import AUDIT, RESUMED, UNSCANNED

SECRET, OTHER = "not-a-real-token-123", "another-token-456"
FROM_THE_ENVIRONMENT = "+model.args.token=${oc.env:HUB_TOKEN}"


def files_with(text, folder):
    """Also inside archives, and in the wide characters of a NumPy string."""

    def parts(file):
        if not zipfile.is_zipfile(file):
            return [file.read_bytes()]
        with zipfile.ZipFile(file) as archive:
            return [archive.read(name) for name in archive.namelist()]

    forms = text.encode(), text.encode("utf-32-le")
    files = [file for file in folder.rglob("*") if file.is_file()]
    return [file.name for file in files if any(form in part for part in parts(file) for form in forms)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (FROM_THE_ENVIRONMENT, "${oc.env:HUB_TOKEN}"),
        (f"+model.args.token={SECRET}", "<redacted>"),
        (f"+model.args={{token:{SECRET}}}", "<redacted>"),
    ],
)
def test_a_secret_is_in_no_file_and_not_in_the_store(command, project, monkeypatch, given, stored):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    monkeypatch.setenv("PRIVATE", SECRET)
    assert command("-m", *UNSCANNED, given, "seed=0,1", "hydra.job.env_copy=[HUB_TOKEN,PRIVATE]").status == 0
    monkeypatch.setenv("REFUSE_TOKEN", "1")
    refused = command(*AUDIT, given)
    assert (refused.status, f"The hub refused {stored}" in refused.err) == (1, True), refused
    assert files_with(SECRET, project.folder) == []
    assert {"checkpoint.npz", "mlflow.db", "multirun.yaml"} <= set(files_with("runs.net:build", project.folder))
    assert {run.data.params["model.args.token"] for run in roles(project.runs(), "train")} == {stored}


def test_swept_secrets_are_told_apart_without_being_shown(command, project):
    result = command("-m", *UNSCANNED, f"+model.args.token={SECRET},{OTHER}")
    assert (result.status, len(project.read("summary.json")[0]["comparisons"])) == (0, 2), result
    assert files_with(SECRET, project.folder) == files_with(OTHER, project.folder) == []


@pytest.mark.slow
def test_runs_whose_secrets_differ_neither_pool_nor_resume_as_equal(command, project, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    assert command(*UNSCANNED, FROM_THE_ENVIRONMENT, *RESUMED).status == 0
    assert command(*UNSCANNED, FROM_THE_ENVIRONMENT, "seed=1").status == 0
    monkeypatch.setenv("HUB_TOKEN", OTHER)
    refused = command(*UNSCANNED, FROM_THE_ENVIRONMENT, *RESUMED, "train.epochs=4")
    assert (refused.status, "model.args.token" in refused.err, "token-" in refused.err) == (1, True, False), refused
    assert command(*UNSCANNED, FROM_THE_ENVIRONMENT, "seed=2").status == command("task=compare").status == 0
    assert sorted(one["seeds"] for one in project.read("summary.json")[-1]["comparisons"]) == [[0, 1], [2]]


def test_numbers_and_own_choices_from_the_environment_are_stored_as_they_ran(command, project, monkeypatch):
    monkeypatch.setenv("EPOCHS", "2")
    monkeypatch.setenv("DEVICE", "cpu")
    assert command(*UNSCANNED, "train.epochs=${oc.env:EPOCHS}", "device=${oc.env:DEVICE}", *RESUMED).status == 0
    (run,), config = project.runs(), yaml.safe_load((project.folder / "run/config.yaml").read_text())
    assert (run.data.params["train.epochs"], run.data.params["device"], config["train"]["epochs"]) == ("2", "cpu", 2)
    assert "$" not in run.data.params["backend"]
