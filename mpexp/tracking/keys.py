"""Names that MLflow accepts."""

import hashlib
import re
from functools import lru_cache

LONGEST = 250
UNSAFE = re.compile(r"[^/\w.\- ]")


@lru_cache(maxsize=16384)
def safe_key(name: str) -> str:
    """`name` if MLflow takes it, else a readable likeness that ends in its hash, so that no two names collide."""
    parts = UNSAFE.sub("_", name).split("/")
    # A key must also be a normalised relative path.
    key = "/".join(part if part.strip(".") else "_" for part in parts)
    if key.startswith(".."):
        key = f"_{key}"
    if key == name and len(key) <= LONGEST:
        return key
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    if len(key) > LONGEST - 13:
        key = f"{key[:140]}---{key[-90:]}"
    return f"{key}-{digest}"
