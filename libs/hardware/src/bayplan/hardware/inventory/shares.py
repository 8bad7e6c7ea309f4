"""The sizes in which a device's memory is shared out, and the names that they get."""

import re

from bayplan.common.quantity import units

MIB, GIB = 1 << 20, 1 << 30
MAX_SIZES = 8
MAX_COPIES = 100
"""Of one size on one device. Each is an entry in a ResourceSlice."""


def parse_size(text: str) -> int:
    """Gives bytes. Other units are refused, since 80G is 5 GiB less than most people mean by it."""
    if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]{1,9})?[MGT]i", text.strip()):
        raise ValueError(f"{text[:80]!r} must be an amount in Mi or Gi, like 512Mi or 10Gi")
    if not (size := units(text)) or size % MIB:
        raise ValueError(f"{text} must be a whole number of Mi, and more than none")
    return size


def size_text(size: int) -> str:
    """Gives the exact size as a quantity: 10Gi, 1536Mi."""
    return f"{size // MIB}Mi" if size % GIB else f"{size // GIB}Gi"


def share_suffix(size: int) -> str:
    """What follows a resource's name to ask for a share of this size: -10gi."""
    return f"-{size_text(size).lower()}"


def copies(memory: int, size: int) -> int:
    """How many shares of this size a device with this much memory offers."""
    return min(memory // size, MAX_COPIES)
