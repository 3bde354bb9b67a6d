"""Users' YAML files, read as their editors wrote them."""

import pickle
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from mpexp.errors import MpexpError
from mpexp.formats.recipes import RECIPE_KEYS

SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")


class FileConfigSource(ConfigSource):
    """Hydra's own source drops the `# @package` header after a byte-order mark, and reads neither UTF-16 nor .yml.

    This one reads each file once and travels with what it read, so a worker sees the files as the sweep checked them.
    It keeps the name because Hydra lets only a class of the same name hold the `file` scheme.
    """

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path if "://" in path else f"file://{path}")
        self._read: dict[str, tuple[Path, bytes] | None] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FileConfigSource":
        return self  # Hydra copies its sources for each job.

    @staticmethod
    def scheme() -> str:
        return "file"

    def file(self, config_path: str) -> tuple[Path, bytes] | None:
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")
        if stem not in self._read:
            files = (Path(self.path, stem + suffix) for suffix in SUFFIXES)
            self._read[stem] = next(((file, file.read_bytes()) for file in files if file.is_file()), None)
        return self._read[stem]

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        holds_file = any(found and stem.startswith(f"{config_path}/") for stem, found in self._read.items())
        return holds_file or Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [*Path(self.path, config_path).glob("*")]
        groups = {entry.name for entry in entries if entry.is_dir()} - {"__pycache__"}
        configs = {entry.stem for entry in entries if entry.is_file() and entry.suffix in SUFFIXES}
        return sorted({ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}[results_filter])

    def load_config(self, config_path: str) -> ConfigResult:
        header, config = pickle.loads(_parse(*self.file(config_path) or ()))
        if config_path.startswith("policy/") and isinstance(config, DictConfig) and not header["package"]:
            _complete_policy(config, Path(config_path).name.removesuffix(".yaml"))
        return ConfigResult(self.provider, self.full_path(), config, header)


def _complete_policy(config: DictConfig, stem: str) -> None:
    """A policy's file need not list its schema, and a recipe without a name has that of its file."""
    is_recipe = any(key in config for key in RECIPE_KEYS)
    if "defaults" not in config:
        config.defaults = ["/recipe_schema" if is_recipe else "/policy_schema", "_self_"]
    if is_recipe and "name" not in config:
        config.name = stem


@lru_cache(maxsize=256)
def _parse(file: Path, content: bytes) -> bytes:
    """Gives the file's header and keys, pickled.

    Hydra changes what it is given, and unpickling is the fastest way to a fresh copy.
    """
    try:
        text = yaml.reader.Reader(content).prefix(len(content)).strip("\ufeff\0")
    except yaml.YAMLError:
        raise MpexpError(f"{file} is not UTF-8 text, or UTF-16 with a byte-order mark. Save it as UTF-8.") from None
    # Text copied from a web page is indented with no-break spaces, which YAML would take for part of the key.
    layout = re.compile(r"^[ \xa0]*(?:-[ \xa0]+)*(?:[\w./@ ]+:[ \xa0]+)?")
    text = "".join(layout.sub(lambda match: match[0].replace("\xa0", " "), line) for line in text.splitlines(True))
    try:
        return pickle.dumps(({"package": _package(text)}, OmegaConf.create(text)))
    except (yaml.YAMLError, ValueError, AssertionError) as error:
        raise MpexpError(f"{file} is not a valid configuration file: {_problem(error, text)}") from None


def _package(text: str) -> str | None:
    """Reads the package from a `# @package` line anywhere above the first key.

    Hydra gives up on it after a comment or a `---`.
    """
    for line in map(str.strip, text.splitlines()):
        header = re.match(r"#\s*@package\b(.*)", line)
        if header:
            if len(header[1].split()) != 1:
                raise ValueError(f"{line!r} must name one package, as in '# @package _global_'.")
            return header[1].strip()
        if line and not line.startswith(("#", "---", "%")):
            break
    return None


def _problem(error: Exception, text: str) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        mark = error.problem_mark
        line = "".join(text.splitlines()[mark.line : mark.line + 1])
        advice = " Indent with spaces." if "\t" in line else ""
        return f"line {mark.line + 1}, {line!r}: {error.problem}.{advice}"
    return str(error) or "it holds no keys."


@lru_cache(maxsize=8)
def shadowed(folders: tuple[Path, ...], built_in: Path) -> dict[str, str]:
    """Gives a complaint for each of the user's files that an earlier, different one of the same name hides."""
    sources = [FileConfigSource("", str(folder)) for folder in folders]
    complaints = {}
    for folder in set(folders) - {built_in}:
        # Only the groups' folders, since the user's may be a whole project.
        groups = {Path(), *(group.relative_to(built_in) for group in built_in.rglob("*") if group.is_dir())}
        for file in sorted(
            file for group in groups for suffix in SUFFIXES for file in (folder / group).glob(f"*{suffix}")
        ):
            name = file.relative_to(folder).with_suffix("").as_posix()
            first, content = next(filter(None, (source.file(name) for source in sources)), (file, b""))
            if first != file and content != file.read_bytes():
                complaints[name] = (
                    f"{file} is ignored, because {first} has the same name and comes first. "
                    f"Rename yours, for example to my_{file.name}."
                )
    return complaints
