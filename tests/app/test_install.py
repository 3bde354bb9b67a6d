"""mpexp as a user gets it: installed into a new environment, and run in a folder that knows nothing of this one.

pip fetches only the build backend. The dependencies that the installed package declares, and no others, are linked in
from the running environment, which takes seconds and still shows up one that is undeclared. With MPEXP_FRESH_INSTALL=1
pip installs them too, from both the wheel and the git URL, and the jobs run from both.
"""

import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.app.project import NET, SHORT

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FRESH = os.environ.get("MPEXP_FRESH_INSTALL") == "1"
MAIN_JOB = ["policy=mixed_bfloat16", "dataset.count=8", "dataset.depths=2", *SHORT]
CUSTOM_JOB = ["model=custom", "model.source=net:faulty", "dataset.source=net.py:data", *SHORT]
ONLY_IN_EXTRAS = {"keras_hub", "hydra_plugins", "jax", "submitit", "torch"}


def run(*command, folder=None, status=0):
    ours = ("PYTHONPATH", "VIRTUAL_ENV", "KERAS_BACKEND", "TF_CPP_MIN_LOG_LEVEL")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder, target):
        venv.create(folder, symlinks=True)
        self.python, self.script = folder / "bin/python", folder / "bin/mpexp"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        pip = (sys.executable, "-m", "pip", "--python", self.python)
        run(*pip, "install", *([] if FRESH else ["--no-deps"]), target, folder=folder)
        if not FRESH:
            # Only now, so that pip can never write through a link.
            (installed,) = metadata.distributions(name="mpexp", path=[str(self.packages)])
            link(needed_by(installed), self.packages)
        run(*pip, "check", folder=folder)


def needed_by(package):
    """The names of everything that `pip install` would bring with it."""
    seen, pending = set(), [(package, "")]
    while pending:
        distribution, extra = pending.pop()
        for one in map(Requirement, distribution.requires or ()):
            if one.marker is None or one.marker.evaluate({"extra": extra}):
                new = {(canonicalize_name(one.name), part) for part in ("", *one.extras)} - seen
                seen |= new
                pending += [(metadata.distribution(name), part) for name, part in new]
    return {name for name, _ in seen}


def link(names, packages):
    """Links each of their files, or the outermost folder above it that no other distribution has a file in."""
    own, shared = [], {Path(), Path("__pycache__")}
    for distribution in metadata.distributions():
        files = [file for file in distribution.files or () if file.parts[0] != ".."]
        if canonicalize_name(distribution.name) in names:
            own += files
        else:
            shared.update(parent for file in files for parent in file.parents)
    places = {}
    for file in own:
        if place := next((one for one in (*reversed(file.parents), file) if one not in shared), None):
            places[place] = file.dist
    for place, distribution in places.items():
        (packages / place).parent.mkdir(parents=True, exist_ok=True)
        (packages / place).symlink_to(distribution.locate_file(place))


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that a change is tested before it is committed and an ignored file is missed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("mpexp", "conf", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", ROOT / ".gitignore", *ROOT.glob("README*"), *ROOT.glob("LICENSE*")):
        shutil.copy(file, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "Install"]):
        run(*git, *command, folder=folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels, repository)
    (wheel,) = wheels.glob("*.whl")
    return Environment(tmp_path_factory.mktemp("from_wheel"), wheel)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("from_git"), f"git+{repository.as_uri()}")


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_every_file_is_installed(request, repository, source, tmp_path):
    environment = request.getfixturevalue(source)
    configuration = {f"conf/{name}": content for name, content in contents(repository / "conf").items()}
    manual = {"docs/causes.md": contents(repository / "docs")["causes.md"]}
    assert contents(environment.packages / "mpexp") == contents(repository / "mpexp") | configuration | manual
    assert "mixed_bfloat16" in run(environment.script, "--help", folder=tmp_path)


def test_every_import_is_installed_even_where_no_job_below_reaches_it(from_wheel, tmp_path):
    imported = set()
    for file in (from_wheel.packages / "mpexp").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    missing = (
        "import importlib.util, sys; print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))"
    )
    assert set(run(from_wheel.python, "-c", missing, *imported, folder=tmp_path).split()) == ONLY_IN_EXTRAS


@pytest.mark.parametrize("source", ["from_wheel", "from_git"] if FRESH else ["from_wheel"])
def test_both_commands_run_the_main_job_and_a_model_beside_them(request, source, tmp_path):
    environment = request.getfixturevalue(source)
    (tmp_path / "net.py").write_text(NET)

    def report(command, job, status):
        run(*command, *job, "hydra.run.dir=out", folder=tmp_path, status=status)
        assert "<svg" in (tmp_path / "out/report.html").read_text()
        return json.loads((tmp_path / "out/report.json").read_text())

    losses = []
    for command in ([environment.python, "-m", "mpexp"], [environment.script]):
        assert report(command, CUSTOM_JOB, 3)["culprits"][0]["where"] == "loud"
        main = report(command, MAIN_JOB, 0)
        assert (main["verdict"], main["policy"]) == ("pass", "mixed_bfloat16")
        losses.append([main["metrics"][side]["final_loss"] for side in ("baseline", "candidate")])
    assert losses[0] == losses[1]
