"""A model's dtypes as MLflow's params: a count, and one for each layer."""

from collections import Counter
from typing import Any

MOST_LAYERS = 200
"""Of a larger model, only the layers that differ from most are listed."""


def dtype_params(layers: list[dict[str, Any]]) -> dict[str, str]:
    """`layers` is the content of dtypes.json. Blocks are left out, since their layers do the computing."""
    blocks = {one["where"].rpartition("/")[0] for one in layers}
    dtypes = {one["where"]: _described(one) for one in layers if one["where"] not in blocks}
    counts = Counter(dtypes.values()).most_common()
    if len(dtypes) > MOST_LAYERS:
        dtypes = dict([item for item in dtypes.items() if item[1] != counts[0][0]][:MOST_LAYERS])
    summary = ", ".join(f"{count} in {dtype}" for dtype, count in counts)
    return {"dtypes": summary, **{f"dtypes.{where}": dtype for where, dtype in dtypes.items()}} if counts else {}


def _described(layer: dict[str, Any]) -> str:
    has_narrow_weights = layer["variable"] not in (None, "float32")
    return f"{layer['compute']} with {layer['variable']} weights" if has_narrow_weights else layer["compute"]
