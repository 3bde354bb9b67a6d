"""The types behind the YAML files in conf/, one module an area.

A schema is a dataclass whose `__post_init__` refuses bad values without importing Keras. The values themselves
stay in the YAML file, which lists `/<name>_schema` in its defaults.
"""

from hydra.core.config_store import ConfigStore

from mpexp.app.config.schema import datasets, models, root
from mpexp.parts import catalogue


def register() -> None:
    for area in (root, models, datasets):
        for name, schema in area.SCHEMAS.items():
            ConfigStore.instance().store(name=f"{name}_schema", node=schema)
    further = [f"/checks/{name}@_here_" for name in catalogue.further_checks()]
    ConfigStore.instance().store(name=catalogue.FURTHER_CHECKS, node={"defaults": [*further, "_self_"]})
