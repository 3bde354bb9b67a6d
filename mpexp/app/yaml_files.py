"""Users' YAML files, read as their editors wrote them."""

import codecs
import copy
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from mpexp.errors import MpexpError

SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own source drops the `# @package` header after a byte-order mark, and reads neither UTF-16 nor .yml.

    It keeps the name because Hydra lets only a class of the same name hold the `file` scheme.
    """

    def file(self, config_path: str) -> Path | None:
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")
        return next((file for suffix in SUFFIXES if (file := Path(self.path, stem + suffix)).is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file(config_path)
        if file is None:
            return super().load_config(config_path)
        text = _read(file)
        try:
            header, config = self._get_header_dict(_header(text)), _parse(text)
        except (yaml.YAMLError, ValueError, AssertionError) as error:
            raise MpexpError(f"{file} is not a valid configuration file: {_problem(error, text)}") from None
        return ConfigResult(self.provider, self.full_path(), copy.deepcopy(config), header)


def _header(text: str) -> str:
    """The `# @package` line from anywhere above the first key. Hydra gives up on it after a comment or a `---`."""
    for line in map(str.strip, text.splitlines()):
        if re.match(r"#\s*@package\b", line):
            return " ".join(line.split())
        if line and not line.startswith(("#", "---", "%")):
            break
    return ""


def _problem(error: Exception, text: str) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        line = "".join(text.split("\n")[mark.line : mark.line + 1])
        advice = " Indent with spaces." if "\t" in line else ""
        return f"line {mark.line + 1}, {line!r}: {error.problem}.{advice}"
    return str(error) or "it holds no keys."


@lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    return OmegaConf.create(text)


def _read(file: Path) -> str:
    content = file.read_bytes()
    encoding = next((name for mark, name in MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise MpexpError(f"{file} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise MpexpError(f"{file} looks like UTF-16 without a byte-order mark. Save it as UTF-8.")
    # Text copied from a web page is indented with no-break spaces, which YAML would take for part of the key.
    layout = r"^[ \xa0]*(?:-[ \xa0]+)*(?:[\w./@ ]+:[ \xa0]+)?"
    return re.sub(layout, lambda match: match[0].replace("\xa0", " "), re.sub(r"\r\n?", "\n", text), flags=re.M)


@lru_cache(maxsize=8)
def shadowed(folders: tuple[Path, ...], built_in: Path) -> dict[str, str]:
    """A complaint for each of the user's files that an earlier, different one of the same name hides."""
    sources = [FileConfigSource("", str(folder)) for folder in folders]
    complaints = {}
    for folder in set(folders) - {built_in}:
        # Only the groups' folders, since the user's may be a whole project.
        groups = {Path(), *(group.relative_to(built_in) for group in built_in.rglob("*") if group.is_dir())}
        for file in sorted(
            file for group in groups for suffix in SUFFIXES for file in (folder / group).glob(f"*{suffix}")
        ):
            name = file.relative_to(folder).with_suffix("").as_posix()
            first = next(filter(None, (source.file(name) for source in sources)), file)
            if first != file and first.read_bytes() != file.read_bytes():
                complaints[name] = (
                    f"{file} is ignored, because {first} has the same name and comes first. "
                    f"Rename yours, for example to my_{file.name}."
                )
    return complaints
