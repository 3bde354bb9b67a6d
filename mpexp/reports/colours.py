"""A policy has one colour, in every chart and in MLflow's UI."""

import zlib

PALETTE = ("#1d4ed8", "#d97706", "#0d9488", "#7c3aed", "#db2777", "#65a30d", "#0891b2", "#92400e")
OF_POLICIES = {
    "float32": "#9aa1ac",
    **dict(zip(("mixed_float16", "mixed_bfloat16", "float8", "float16", "bfloat16"), PALETTE, strict=False)),
    **dict(zip(("mxfp8", "mxfp4", "nvfp4"), PALETTE[5:], strict=True)),
    **{"float8_rowwise": "#4f46e5", "int8": "#c026d3", "int4": "#b91c1c"},
}


def policy_colour(policy: str) -> str:
    return OF_POLICIES.get(policy) or PALETTE[zlib.crc32(policy.encode()) % len(PALETTE)]
