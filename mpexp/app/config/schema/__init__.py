"""The types behind the YAML files in conf/, one module an area.

A schema is a dataclass that refuses bad values without importing Keras. `root` and `sections` declare the keys that
every job has, with their defaults. An option's values stay in its YAML file, which lists `/<name>_schema`.
"""

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from mpexp.app.config.schema import datasets, models, optimizers, root
from mpexp.app.config.schema.declaration import declared_in
from mpexp.parts import catalogue

DEFAULT_OPTIONS = "default_options"
"""conf/config.yaml includes each group's default option under this name."""


def register() -> None:
    for area in (root, optimizers, models, datasets):
        for name, schema in area.SCHEMAS.items():
            node = OmegaConf.structured(schema)
            if issubclass(schema, optimizers.Optimizer):
                OmegaConf.set_struct(node, False)
            ConfigStore.instance().store(name=f"{name}_schema", node=node)
    further = [f"/checks/{name}@_here_" for name in catalogue.further_checks()]
    ConfigStore.instance().store(name=catalogue.FURTHER_CHECKS, node={"defaults": [*further, "_self_"]})
    ConfigStore.instance().store(name=DEFAULT_OPTIONS, node={"defaults": [*_default_options(), "_self_"]})


def _default_options() -> list[dict[str, str | None]]:
    options = {field.name: one.default_option for field, one in declared_in(root.Config) if one.is_group}
    # A model's file can pick its dataset only if that group comes before its own.
    order = sorted(options, key=lambda name: name != "dataset")
    return [{name: options[name]} for name in order]
