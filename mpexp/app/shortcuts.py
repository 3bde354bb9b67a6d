"""Hydra's composition without its repeated work, which would cost a small sweep more than its training."""

import copy
import pickle
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins import structured_config_source
from omegaconf import DictConfig


class StructuredConfigSource(structured_config_source.StructuredConfigSource):
    """Hydra copies its sources at each look-up, and with this one every schema, though it only ever reads them.

    It keeps the name because Hydra knows this source by it.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> "StructuredConfigSource":
        return self


class Loader(ConfigLoaderImpl):
    """Reads each file once, and merges each list of files once. Jobs that differ only in a value start from a copy.

    The copies travel with it, so a worker sees the files as they were when the sweep was checked.
    """

    def __init__(self, search_path: Any) -> None:
        super().__init__(search_path)
        self._merged: dict[tuple[str, ...], bytes] = {}
        self._read: dict[str, dict[str, Any]] = {}

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        repo.cache = self._read.setdefault(repr(repo.get_sources()), repo.cache)
        return parsed, repo

    def _compose_config_from_defaults_list(self, defaults: list[Any], repo: Any) -> DictConfig:
        key = tuple(map(repr, [*repo.get_sources(), *defaults]))
        if key not in self._merged:
            # Merging changes the nodes that it is given, so it gets its own.
            own = copy.copy(repo)
            own.cache = pickle.loads(pickle.dumps(repo.cache))
            self._merged[key] = pickle.dumps(super()._compose_config_from_defaults_list(defaults, own))
        # Several times faster than a deep copy. The bytes are only ever those made just above.
        return pickle.loads(self._merged[key])
