"""The three things that Hydra offers only from its private package. Their tests fail when Hydra changes.

Composing, launching and `instantiate` go through its public interface, in the modules beside this one.
"""

from hydra._internal.callbacks import Callbacks
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import get_args_parser
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource

# `run_job` and the launchers need a `Callbacks`, which only `hydra.main` would make. The parser defines Hydra's flags.
__all__ = ["Callbacks", "get_args_parser", "read_files_with"]


def read_files_with(source: type[ConfigSource]) -> None:
    """A plugin may add a scheme, but not take over `file`, which --config-dir and `hydra.searchpath` name."""
    Plugins.instance()  # It registers Hydra's own source.
    SourcesRegistry.instance().types["file"] = source
