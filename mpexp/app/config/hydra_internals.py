"""This module holds all that mpexp needs of Hydra's private parts.

The tests in tests/app/test_hydra.py fail when those change.
"""

from hydra._internal.callbacks import Callbacks
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource

# `run_job` and the launchers need a `Callbacks`, which only `hydra.main` would make. The parser defines Hydra's flags.
__all__ = ["Callbacks", "get_args_parser", "read_files_with"]

# Hydra copies its sources at each look-up, and with them this singleton and every schema in it. It only reads them.
ConfigStore.__deepcopy__ = lambda self, memo: self  # type: ignore[attr-defined]


def read_files_with(source: type[ConfigSource]) -> None:
    """A plugin may add a scheme, but not take over `file`, which --config-dir and `hydra.searchpath` name."""
    Plugins.instance()  # It registers Hydra's own source.
    SourcesRegistry.instance().types["file"] = source
