"""What only netlink says about the node's network. A capture of a machine gets no answers."""

import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from bayplan.hardware.host import Host

_UNICAST, _GLOBAL = 1, 0


def _ask(question: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """In a thread, since pyroute2 runs an event loop and the caller may be inside one."""
    from pyroute2 import IPRoute  # It is large, and most inventories have no interface.

    def ask() -> list[Any]:
        with IPRoute(groups=0) as netlink:
            return list(question(netlink))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(ask).result()


def default_route_interfaces(host: Host) -> set[str]:
    """Every next hop of every default route, in every table, of this process's own network."""
    found = _ask(lambda netlink: netlink.get_default_routes())
    routes = [each for each in found if each["type"] == _UNICAST]
    indices = {route.get_attr("RTA_OIF") for route in routes}
    indices |= {hop["oif"] for route in routes for hop in route.get_attr("RTA_MULTIPATH") or ()}
    names = set()
    for index in filter(None, indices):
        with suppress(OSError):  # It has just gone, and its route with it.
            names.add(socket.if_indextoname(index))
    return names


def main_name(host: Host, name: str) -> str:
    """The name of the interface that has this alternative name; empty if there is none."""
    if not host.shares_network:
        return ""
    from pyroute2 import NetlinkError

    with suppress(NetlinkError):
        [link] = _ask(lambda netlink: netlink.link("get", altname=name))
        return str(link.get_attr("IFLA_IFNAME"))
    return ""


def has_address(host: Host, name: str) -> bool:
    """Whether the interface has more than the link-local address that it gives itself."""
    if not host.shares_network:
        return False
    with suppress(OSError):
        found = _ask(lambda netlink: netlink.get_addr(index=socket.if_nametoindex(name)))
        return any(each["scope"] == _GLOBAL for each in found)
    return False
