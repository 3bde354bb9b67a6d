"""Users' YAML as people type and paste it."""

import pytest
import yaml

CLEAN = "# @package _global_\ntrain:\n  epochs: 77\ntracking:\n  experiment: two\xa0words\n"
SAME = {
    "document marker": ("long.yaml", f"---\n{CLEAN}"),
    "comment first": ("long.yaml", f"# Nightly.\n# @someone keeps this up\n\n{CLEAN}"),
    "no-break spaces": ("long.yaml", CLEAN.replace(" ", "\xa0")),
    "old line ends": ("long.yaml", CLEAN.replace("\n", "\r")),
    "capitals": ("long.YAML", CLEAN),
}
REFUSED = {
    "tab": (CLEAN.replace("  epochs", "\tepochs"), ["line 3, '\\tepochs: 77'", "Indent with spaces"]),
    "fence": (f"```yaml\n{CLEAN}```\n", ["line 1, '```yaml'"]),
    "repeated key": (f"{CLEAN}train:\n  epochs: 1\n", ["line 6", "duplicate key train"]),
    "late header": ("train:\n  epochs: 1\n# @package _global_\n", ["first line"]),
    "typo": (CLEAN.replace("epochs", "epoch"), ["Did you mean epochs?"]),
}


@pytest.fixture
def use(command, project):
    def use(name, text, *arguments):
        (project.folder / "mine/experiment").mkdir(parents=True)
        (project.folder / "mine/experiment" / name).write_bytes(text.encode())
        return command("--config-dir", "mine", "+experiment=long", *arguments)

    return use


@pytest.mark.parametrize("form", SAME)
def test_the_clean_files_result(use, form):
    shown = yaml.safe_load(use(*SAME[form], "--cfg", "job").out)
    assert (shown["train"]["epochs"], shown["tracking"]["experiment"]) == (77, "two\xa0words")


@pytest.mark.parametrize("arguments", [[], ["--cfg", "job"]], ids=["run", "cfg"])
@pytest.mark.parametrize("form", REFUSED)
def test_one_line_that_names_the_file_and_the_cause(use, form, arguments):
    text, words = REFUSED[form]
    result = use("long.yaml", text, *arguments)
    (line,) = result.err.splitlines()
    assert result.status == 1
    assert all(word in line for word in ["long.yaml", *words]), line
