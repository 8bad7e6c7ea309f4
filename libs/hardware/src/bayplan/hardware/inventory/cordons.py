"""Cordons: devices that an operator has taken out of service. The Node's annotations hold them.

Each cordon has an annotation of its own, so that two operators never overwrite each other's.
"""

from collections.abc import Mapping
from contextlib import suppress

import msgspec
import xxhash

PREFIX = "cordon.bayplan.dev/"
CORDON_TAINT = "cordoned"
"""The key of a cordoned device's taint, after the DRA driver's name."""


class Cordon(msgspec.Struct, frozen=True, order=True):
    """An operator's order to keep new pods off one device."""

    resource: str
    id: str
    reason: str = ""

    @property
    def annotation(self) -> dict[str, str]:
        """An id may hold characters that a key may not, so the key is a hash."""
        name = xxhash.xxh3_64_hexdigest(f"{self.resource} {self.id}".encode())
        return {PREFIX + name: msgspec.json.encode(self).decode()}


def cordons_in(annotations: Mapping[str, str]) -> dict[str, Cordon]:
    """By the annotation's key. A value that is not a cordon is passed over."""
    found = {}
    for key, value in annotations.items():
        if key.startswith(PREFIX):
            with suppress(msgspec.MsgspecError, RecursionError):
                found[key] = msgspec.json.decode(value, type=Cordon)
    return found
