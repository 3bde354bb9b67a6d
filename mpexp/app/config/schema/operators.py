"""Options of the operators. Each operator is a dataclass that checks its own, so its schema only adds the target."""

from dataclasses import dataclass, make_dataclass

from mpexp.app.config.schema.rules import require_function
from mpexp.calibration.operators import OPERATORS
from mpexp.calibration.operators.custom import Custom


@dataclass(kw_only=True)
class CustomOperator(Custom):
    _target_: str

    def __post_init__(self) -> None:
        sources = [("source", self.source), ("reference", self.reference), *(("mutants", one) for one in self.mutants)]
        for key, source in sources:
            if source is not None or key != "reference":
                require_function(f"operator.{key}", str(source))
        super().__post_init__()


def _schema(operator: type) -> type:
    schema = make_dataclass(operator.__name__, [("_target_", str)], bases=(operator,), kw_only=True)
    # Launchers pickle a configuration, which finds its schema by module and name.
    schema.__module__ = __name__
    globals()[schema.__name__] = schema
    return schema


SCHEMAS: dict[str, type] = {
    f"{name}_operator": CustomOperator if operator is Custom else _schema(operator)
    for name, operator in OPERATORS.items()
}
