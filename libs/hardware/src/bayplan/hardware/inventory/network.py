"""A resource's `network` key: how its interfaces appear in a pod."""

import re
from dataclasses import dataclass
from ipaddress import ip_network
from typing import Annotated

from bayplan.hardware.device import Device

MAX_MTU = 65_535
MIN_MTU = 16
"""A CAN frame's."""
MAX_BITRATE = 1_000_000


def _parse_interface(text: str) -> str:
    # Linux allows 15 characters, and two are kept for the number of a pod's further interfaces.
    if not re.fullmatch("[A-Za-z][-A-Za-z0-9_.]{0,12}", text):
        raise ValueError(
            f"{text[:80]!r} must be a letter and at most 12 more letters, digits, '-', '_' and '.'"
        )
    if text in ("lo", "eth0"):
        raise ValueError(f"a pod has {text} already; choose another name, such as net1")
    return text


def _parse_range(text: str) -> str:
    try:
        return str(ip_network(text.strip()))
    except ValueError:
        raise ValueError(
            f"{text[:80]!r} is not a range of addresses; write its start and length, "
            "like 192.0.2.128/25"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Network:
    """Has the DRA driver move each device's interface into the pod that claims it."""

    interface: Annotated[str, _parse_interface] = "net1"
    """Its name in the pod. Further interfaces of one pod count up from it: net2, net3."""
    mtu: int = 0
    """In the pod. Without it, the host's."""
    bitrate: int = 0
    """Of a CAN interface, in bits a second. Without it, the host's."""
    allowed_addresses: tuple[Annotated[str, _parse_range], ...] = ()
    """The ranges from which a claim may choose addresses, in place of the host's."""

    def __post_init__(self) -> None:
        if not 0 <= self.mtu <= MAX_MTU:
            raise ValueError(f"mtu must be at most {MAX_MTU:,} bytes, not {self.mtu:,}")
        if 0 < self.mtu < MIN_MTU:
            raise ValueError(f"mtu must be at least {MIN_MTU} bytes, not {self.mtu}")
        if not 0 <= self.bitrate <= MAX_BITRATE:
            raise ValueError(f"bitrate must be at most {MAX_BITRATE:,}, not {self.bitrate:,}")

    def obstacle(self, device: Device) -> str:
        """Why the device's interface cannot be moved like this; empty if it can."""
        known = device.attributes
        if known.get("kind") == "wireless":
            return f"{device.id} is wireless, and can only move together with its radio"
        if known.get("driver") == "vfio-pci" or known.keys().isdisjoint(("interface", "pciBusID")):
            return f"{device.id} has no network interface to move"
        if self.bitrate and known.get("kind", "can") != "can":
            return f"{device.id} is no CAN interface, so it cannot be given a bitrate"
        return ""
