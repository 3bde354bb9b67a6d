"""A patch keeps the user's file as it is, and git applies it."""

import ast
import subprocess

import pytest

from mpexp.parts.edits import Patch, inserting, lines_of, with_keyword

SOURCE = """\
def main():  # café
    if ready:
        pass
    elif other: first = Layer()
    # The head.
    head = Layer(
        3,  # classes
    )
    return Layer(dtype=None)"""
PATCHED = """\
def main():  # café
    before()
    if ready:
        pass
    elif other: first = Layer(dtype="float32")
    between()
    # The head.
    head = Layer(
        3, dtype="float32",  # classes
    )
    return Layer(dtype="float32")"""
FORMS = {
    "plain": lambda text: f"{text}\n".encode(),
    "no last newline": str.encode,
    "windows": lambda text: f"{text}\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "tabs": lambda text: f"{text}\n".replace("    ", "\t").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}\n".encode("latin-1"),
}


def patch_of(file):
    calls = [node for node in ast.walk(ast.parse("".join(lines_of(file)))) if isinstance(node, ast.Call)]
    first, head, _ = sorted(call.lineno for call in calls)
    edits = [with_keyword(file, call, "dtype", '"float32"') for call in calls]
    return Patch.of([*edits, inserting((file, first), ["before()"]), inserting((file, head + 1), ["between()"])])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", ["my net.py", "../beside/net.py"])
def test_git_applies_it_to_a_file_as_people_save_it(form, place, tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    for name in ("here", "beside"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    file = (tmp_path / "here" / place).resolve()
    file.write_bytes(FORMS[form](SOURCE))
    patch = patch_of(str(file))
    assert file.read_bytes() == FORMS[form](SOURCE)
    subprocess.run(["git", "apply"], input=patch.diff(), cwd=patch.folder(), check=True)
    assert file.read_bytes() == FORMS[form](PATCHED)


def test_a_patched_line_keeps_the_number_that_it_has_in_the_users_file(tmp_path):
    file = tmp_path / "net.py"
    file.write_text(SOURCE)
    assert patch_of(str(file)).old_numbers(str(file))[-4:] == [6, 7, 8, 9]
