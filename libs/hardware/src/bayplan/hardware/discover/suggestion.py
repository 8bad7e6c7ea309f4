"""What discovery finds. A node's service sends it to the command as JSON."""

import re
from typing import Any, Literal

import msgspec

from bayplan.hardware.device import Door

OPEN_TO_ALL = {"fileMode": "0666"}
"""Lets a container that is not root open the device node."""
OWN_NAME = "{name}"
"""In a `containerPath` it becomes the resource's final name, so that no two have the same path."""
SHARED_REPLICAS = 100


class Model(msgspec.Struct, frozen=True):
    """What to look up in usb.ids or pci.ids."""

    bus: Literal["usb", "pci"]
    vendor: str
    product: str
    own_name: str = ""
    """What a USB device calls itself."""


class Suggestion(msgspec.Struct, frozen=True):
    """A resource that the machine could offer."""

    name: str
    """Without a domain."""
    what: str
    keys: dict[str, Any]
    """Its source, and any other keys of the resource."""
    model: Model | None = None
    advice: str = ""
    devices: int = 0
    gives: tuple[str, ...] = ()
    """The paths that a container gets with the first of its devices."""
    faults: tuple[str, ...] = ()
    """A line for each of its devices that is unhealthy now."""
    domain: str = ""
    """The vendor's own, where that is what workloads ask for."""
    address: str = ""
    """The PCI function that suggested it. Its keys must match only those that suggest the same."""


class LeftOut(msgspec.Struct, frozen=True):
    """Something that a pod might want and that is not offered."""

    what: str
    why: str
    model: Model | None = None
    hardware: str = ""
    """As in `Device.hardware`. It is not left out after all if some suggestion has this."""


class Survey(msgspec.Struct, frozen=True):
    """What a machine could offer, and what was left out."""

    suggestions: tuple[Suggestion, ...]
    left_out: tuple[LeftOut, ...]
    door: Door = "device-plugin"
    """The door of the service that made the survey."""


def slug(text: str, otherwise: str) -> str:
    """The text as a name that is valid for both a resource and a DeviceClass."""
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")[:40].rstrip("-") or otherwise


def by_path(path: str, **keys: object) -> dict[str, object]:
    """An entry of `paths` for exactly this file, whatever is in its name."""
    pattern = re.sub("[\ud800-\udfff]", "?", re.sub(r"[*?\[]", r"[\g<0>]", path))
    return {"path": pattern, **OPEN_TO_ALL, **keys}
