"""The types behind the YAML files in conf/, one module an area.

A schema is a dataclass whose `__post_init__` refuses bad values without importing Keras. The values themselves
stay in the YAML file, which lists `/<name>_schema` in its defaults.
"""

from hydra.core.config_store import ConfigStore

from mpexp.app.schema import clouds, datasets, models, operators, optimizers, root

AREAS = (root, models, datasets, clouds, optimizers, operators)


def register() -> None:
    for area in AREAS:
        for name, schema in area.SCHEMAS.items():
            ConfigStore.instance().store(name=f"{name}_schema", node=schema)
