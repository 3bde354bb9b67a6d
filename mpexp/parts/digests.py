"""Settings that are stored only as a digest, so that they can be compared and not read."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache

HIDDEN = "hidden:"


@cache
def hidden(key: str, value: str) -> str:
    """Gives a digest of a secret that is the same on every machine.

    It is slow to compute, so that a weak password cannot be found by trying.
    """
    secret = value.encode(errors="backslashreplace")
    return HIDDEN + hashlib.scrypt(secret, salt=f"mpexp {key}".encode(), n=2**14, r=8, p=1, dklen=8).hex()


def comparable(all_settings: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Hides in all of them each key that one hides, since another run may have had the same value in the open."""
    keys = {key for settings in all_settings for key, value in settings.items() if value.startswith(HIDDEN)}

    def form(key: str, value: str) -> str:
        return hidden(key, value) if key in keys and not value.startswith(HIDDEN) else value

    return [{key: form(key, value) for key, value in settings.items()} for settings in all_settings]
