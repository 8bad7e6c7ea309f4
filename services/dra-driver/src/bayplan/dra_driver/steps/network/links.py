"""Reads, moves and configures the network interfaces of this thread's namespace.

Everything here blocks, and a refusal by the kernel is an OSError.
"""

import fcntl
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_interface
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from bayplan.common.mounts import call_libc
from bayplan.hardware.sources import netlink

Message = dict[str, Any]
"""An address or a route as the kernel told it, in the form of pyroute2's `dump`."""

OWN_NAMESPACE = "/proc/thread-self/ns/net"
_CLONE_NEWNET = 0x40000000
_IFF_UP, _IFF_RUNNING = 0x01, 0x40
_SIOCGIFFLAGS = 0x8913
_IFREQ = struct.Struct("16sH22x")
_IFF_MODES = 0x1380  # IFF_NOARP, IFF_PROMISC, IFF_ALLMULTI and IFF_MULTICAST
_RTM_NEWLINK, _RTM_NEWADDR, _RTM_NEWROUTE = 16, 20, 24
_RTM_NEWLINKPROP, _RTM_DELLINKPROP = 108, 109
_CREATE = 0x600  # NLM_F_EXCL and NLM_F_CREATE
_IFA_F_NODAD, _IFA_F_PERMANENT, _IFA_F_NOPREFIXROUTE = 0x02, 0x80, 0x200
_ADDRESS_FLAGS = _IFA_F_NODAD | _IFA_F_NOPREFIXROUTE
_IFAPROT_KERNEL_LL = 3
_RTNH_F_ONLINK = 4
_MAIN_TABLE = 254
_SELF_RENEWING_ROUTES = (2, 9, 16)  # The kernel's own, router advertisements' and DHCP's.
_ADDRESS_FIELDS = ("IFA_ADDRESS", "IFA_LOCAL", "IFA_BROADCAST", "IFA_LABEL", "IFA_RT_PRIORITY")
_ROUTE_FIELDS = (
    *("RTA_TABLE", "RTA_DST", "RTA_SRC", "RTA_GATEWAY", "RTA_VIA", "RTA_PREFSRC", "RTA_OIF"),
    *("RTA_PRIORITY", "RTA_METRICS", "RTA_PREF", "RTA_MULTIPATH"),
)


class Link(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An interface's settings. Leased addresses are left out, since their client gets new ones."""

    name: str
    index: int
    mtu: int
    up: bool
    mac: str = ""
    bitrate: int = 0
    queue_length: int = 0
    modes: int | None = None
    """The flags that a pod can change, such as promiscuous mode. None leaves them as they are."""
    addresses: tuple[Message, ...] = ()
    routes: tuple[Message, ...] = ()


def index_of(name: str) -> int | None:
    """An interface's index in this thread's network namespace, also by an alternative name."""
    try:
        return socket.if_nametoindex(name)
    except OSError:
        return None


def lacks_link(name: str) -> bool:
    """Whether it is switched on and has no link. Polled, so it avoids the cost of netlink."""
    with socket.socket(socket.AF_UNIX) as any_socket:
        answer = fcntl.ioctl(any_socket, _SIOCGIFFLAGS, _IFREQ.pack(name.encode(), 0))
    return bool(_IFREQ.unpack(answer)[1] & (_IFF_UP | _IFF_RUNNING) == _IFF_UP)


def read(index: int) -> Link:
    addresses = (
        _kept(each, _ADDRESS_FIELDS, flags=each.get("IFA_FLAGS") & _ADDRESS_FLAGS)
        for each in netlink.addresses_of(index)
        if each["flags"] & _IFA_F_PERMANENT
        if each.get("IFA_PROTO") != _IFAPROT_KERNEL_LL
    )
    routes = (
        _kept(each, _ROUTE_FIELDS, flags=each["flags"] & _RTNH_F_ONLINK)
        for each in netlink.routes(attrs=[("RTA_OIF", index)])
        if each["proto"] not in _SELF_RENEWING_ROUTES
    )
    return replace(
        _settings(index),
        addresses=tuple(addresses),
        # A gateway must be reachable first, and a route with no gateway has a narrower scope.
        routes=tuple(sorted(routes, key=lambda each: (-each["scope"], _has_gateway(each)))),
    )


def _settings(index: int) -> Link:
    [link] = netlink.ask_link(index)
    is_can = link.get(("linkinfo", "kind")) == "can"
    timing = link.get(("linkinfo", "data", "can_bittiming")) if is_can else None
    return Link(
        name=link.get("ifname"),
        index=index,
        mtu=link.get("mtu"),
        up=bool(link["flags"] & _IFF_UP),
        mac=link.get("address") or "",
        bitrate=timing["bitrate"] if timing else 0,
        queue_length=link.get("txqlen"),
        modes=link["flags"] & _IFF_MODES,
    )


def set_tag(index: int, tag: str, *, present: bool) -> None:
    """A tag is an alternative name, which stays with an interface wherever it goes."""
    if (index_of(tag) == index) != present:
        kind = _RTM_NEWLINKPROP if present else _RTM_DELLINKPROP
        netlink.ask_link(index, kind, **_nested(IFLA_PROP_LIST=_nested(IFLA_ALT_IFNAME=tag)))


def move(index: int, namespace: int, name: str) -> None:
    """Into the namespace of this file descriptor. It arrives down and without addresses."""
    _set(index, IFLA_NET_NS_FD=namespace, IFLA_IFNAME=name)


def configure(index: int, wanted: Link, *, awaits_lease: bool = False) -> list[str]:
    """Gives the interface these settings. Gives the kernel's reasons for routes it refused.

    With `awaits_lease`, a route that rests on a leased address is added in a form that does not.
    """
    now = _settings(index)
    changes = {
        key: value
        for key, value, current in (
            ("IFLA_IFNAME", wanted.name, now.name),
            ("IFLA_MTU", wanted.mtu, now.mtu),
            ("IFLA_ADDRESS", wanted.mac, now.mac),
            ("IFLA_TXQLEN", wanted.queue_length, now.queue_length),
        )
        if value and value != current
    }
    retime = wanted.bitrate not in (0, now.bitrate)
    if now.up and (changes or retime or not wanted.up):
        _set(index, 0, _IFF_UP)
    if "IFLA_IFNAME" in changes:  # udev may have given it that name as an alternative.
        set_tag(index, wanted.name, present=False)
    if retime:
        timing = _nested(IFLA_CAN_BITTIMING={"bitrate": wanted.bitrate})
        _set(index, IFLA_LINKINFO=_nested(IFLA_INFO_KIND="can", IFLA_INFO_DATA=timing))
    if wanted.modes is not None and wanted.modes != now.modes:
        _set(index, wanted.modes, _IFF_MODES)
    if changes or wanted.up:
        _set(index, _IFF_UP if wanted.up else 0, _IFF_UP, **changes)
    for address in wanted.addresses:
        _add_address(index, address)
    refusals = []
    for route in wanted.routes:
        if (refusal := _add_route(index, route, wanted.index)) and awaits_lease:
            refusal = _add_route(index, _without_lease(route), wanted.index)
        refusals.append(refusal)
    return list(filter(None, refusals))


def _without_lease(route: Message) -> Message:
    """It names no source address, and takes its gateway to be on the link."""
    fields = [field for field in route["attrs"] if field[0] != "RTA_PREFSRC"]
    return route | {"attrs": fields, "flags": _RTNH_F_ONLINK if _has_gateway(route) else 0}


def _set(index: int, flags: int = 0, mask: int = 0, /, **attributes: Any) -> None:
    netlink.ask_link(index, _RTM_NEWLINK, flags=flags, change=mask, **_nested(**attributes))


def _nested(**attributes: Any) -> Message:
    return {"attrs": list(attributes.items())}


def _add_address(index: int, saved: Message) -> None:
    from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg

    attributes = [*saved["attrs"], ("IFA_FLAGS", saved["flags"])]
    address = ifaddrmsg().load(saved | {"index": index, "flags": 0, "attrs": attributes})
    with suppress(FileExistsError):
        netlink.ask(address, _RTM_NEWADDR, _CREATE)


def _add_route(index: int, saved: Message, old_index: int) -> str:
    from pyroute2.netlink.rtnl.rtmsg import rtmsg

    fields = dict(saved["attrs"])
    if "RTA_OIF" in fields:
        fields["RTA_OIF"] = index
    if "RTA_MULTIPATH" in fields:
        fields["RTA_MULTIPATH"] = [
            hop
            | {"flags": hop["flags"] & _RTNH_F_ONLINK}
            | ({"oif": index} if hop["oif"] == old_index else {})
            for hop in fields["RTA_MULTIPATH"]
        ]
    try:
        with suppress(FileExistsError):
            netlink.ask(rtmsg().load(saved | _nested(**fields)), _RTM_NEWROUTE, _CREATE)
    except OSError as error:
        return f"{fields.get('RTA_DST', 'default')}/{saved['dst_len']}: {error.strerror}"
    return ""


@contextmanager
def inside_of(namespace: Path) -> Iterator[None]:
    """Puts this thread in that network namespace for the block."""
    with open(OWN_NAMESPACE, "rb") as own, namespace.open("rb") as other:
        call_libc("setns", other.fileno(), _CLONE_NEWNET)
        try:
            yield
        finally:
            call_libc("setns", own.fileno(), _CLONE_NEWNET)


def address_message(text: str) -> Message:
    """From 192.0.2.5/24."""
    address = ip_interface(text)
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    fields = [[name, str(address.ip)] for name in ("IFA_ADDRESS", "IFA_LOCAL")]
    header = {"family": family, "prefixlen": address.network.prefixlen, "flags": 0, "scope": 0}
    return _address_in_pod(header | {"attrs": fields})


def address_text(address: Message) -> str:
    fields = dict(address["attrs"])
    return f"{fields.get('IFA_LOCAL') or fields['IFA_ADDRESS']}/{address['prefixlen']}"


def for_a_pod(link: Link) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """The addresses and routes that mean the same in another namespace, under another name."""
    addresses = tuple(_address_in_pod(each) for each in link.addresses if each["scope"] == 0)
    routes = tuple(
        each
        for each in link.routes
        if each["table"] == _MAIN_TABLE and "RTA_OIF" in dict(each["attrs"])
    )
    return addresses, routes


def _address_in_pod(address: Message) -> Message:
    # Duplicate detection would leave an IPv6 address unusable for the pod's first second.
    flags = address["flags"] | (_IFA_F_NODAD if address["family"] == socket.AF_INET6 else 0)
    fields = [field for field in address["attrs"] if field[0] != "IFA_LABEL"]
    return address | {"flags": flags, "attrs": fields}


def _kept(message: Any, fields: tuple[str, ...], *, flags: int) -> Message:
    whole = message.dump()
    plain = {key: value for key, value in whole.items() if isinstance(value, int)}
    return plain | {"flags": flags, "attrs": [each for each in whole["attrs"] if each[0] in fields]}


def _has_gateway(route: Message) -> bool:
    return not dict(route["attrs"]).keys().isdisjoint(("RTA_GATEWAY", "RTA_VIA", "RTA_MULTIPATH"))
