"""The network interfaces that keep a node connected. A pod that took one would cut the node off."""

from collections.abc import Iterator
from contextlib import suppress

from bayplan.common.checkpoint import Checkpoint, DamagedCheckpointError
from bayplan.hardware.host import Host
from bayplan.hardware.sources.interface import INTERFACES
from bayplan.hardware.sources.netlink import default_route_interfaces

OPEN_VSWITCH = "ovs-system"


def uplinks(host: Host) -> frozenset[str]:
    """Those with a default route, and the ports of a bond, bridge or VLAN that has one.

    While there is no default route at all, as when a lease is renewed or the node boots, the last
    answer stands.
    """
    if "uplinks" not in host.cache:
        host.cache["uplinks"] = _uplinks(host)
    return frozenset(host.cache["uplinks"])


def _uplinks(host: Host) -> frozenset[str]:
    found: set[str] = set()
    waiting = [*(default_route_interfaces if host.shares_network else _with_default_route)(host)]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += _ports(host, name)
    return _or_the_last(host, frozenset(found))


def _or_the_last(host: Host, found: frozenset[str]) -> frozenset[str]:
    """Saves the answer for later processes, or gives the saved one if it is empty."""
    last: frozenset[str] = host.memory.get("uplinks", frozenset())
    if host.state_dir and (not found or found != last):
        file = Checkpoint(host.state_dir / "uplinks.json", frozenset[str], kind="uplinks")
        with suppress(DamagedCheckpointError, OSError):  # A full disk must not cost the devices.
            last = file.load() or last
        if found and found != last:
            with suppress(OSError):
                file.save(found)
    host.memory["uplinks"] = found or last
    return found or last


def _with_default_route(host: Host) -> Iterator[str]:
    """From /proc. It has fewer routes than netlink, but a capture has it too."""
    for row in _table(host, "route"):
        if len(row) > 7 and row[1] == row[7] == "00000000" and row[0] != "*":
            yield row[0]
    for row in _table(host, "ipv6_route"):
        # The kernel always lists a default route through lo, which only rejects packets.
        if len(row) == 10 and row[1] == "00" and row[9] != "lo":
            yield row[9]


def _table(host: Host, name: str) -> Iterator[list[str]]:
    # /proc/net is the reader's own network. In the host's /proc, that of PID 1 is the node's.
    text = host.proc_text(f"/proc/1/net/{name}") or host.proc_text(f"/proc/net/{name}")
    return map(str.split, text.splitlines())


def _ports(host: Host, interface: str) -> list[str]:
    names = host.names(f"{INTERFACES}/{interface}")
    ports = [name.removeprefix("lower_") for name in names if name.startswith("lower_")]
    if ports or "device" in names or not host.stat(f"{INTERFACES}/{OPEN_VSWITCH}"):
        return ports
    # Open vSwitch does not show which of its ports belong to a bridge, so they all count.
    return [
        name
        for name in host.names(INTERFACES)
        if host.link_name(f"{INTERFACES}/{name}/master") == OPEN_VSWITCH
    ]
