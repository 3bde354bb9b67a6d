"""The types behind the YAML files in conf/, one module an area.

A schema is a dataclass whose `__post_init__` refuses bad values without importing Keras. The values themselves
stay in the YAML file, which lists `/<name>_schema` in its defaults.
"""

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from mpexp.app.config.schema import datasets, models, optimizers, root
from mpexp.parts import catalogue


def register() -> None:
    for area in (root, optimizers, models, datasets):
        for name, schema in area.SCHEMAS.items():
            node = OmegaConf.structured(schema)
            if issubclass(schema, optimizers.Optimizer):
                OmegaConf.set_struct(node, False)
            ConfigStore.instance().store(name=f"{name}_schema", node=node)
    further = [f"/checks/{name}@_here_" for name in catalogue.further_checks()]
    ConfigStore.instance().store(name=catalogue.FURTHER_CHECKS, node={"defaults": [*further, "_self_"]})
