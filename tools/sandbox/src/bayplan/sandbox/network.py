"""The sandbox's network, which leads nowhere else.

The control plane and the first node share a namespace. It has two bridges, one for that node's
pods and one for the other nodes, and it routes between all of them.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bayplan.sandbox.errors import SandboxError, run
from bayplan.sandbox.namespaces import Namespaces
from bayplan.sandbox.options import BRIDGE, NODE_ADDRESS, NODE_NAME

NODES_BRIDGE = "nodes0"
ROUTER = "10.245.0.1"


@dataclass(frozen=True)
class Addresses:
    """The addresses of one node and of its pods."""

    node: str
    pods: str
    pod_gateway: str
    hardware: str

    @classmethod
    def of(cls, node: str) -> Self:
        number = 1 if node == NODE_NAME else int(node.rpartition("-")[2])
        pods = f"10.244.{(number - 1) * 16}"
        return cls(
            node=NODE_ADDRESS if number == 1 else f"10.245.0.{number}",
            pods=f"{pods}.0/20",
            pod_gateway=f"{pods}.1",
            hardware=f"02:00:00:00:01:{number:02x}",
        )


def make_bridges(control_plane: Namespaces, busybox: Path) -> None:
    first = Addresses.of(NODE_NAME)
    # A bridge with no hardware address takes the lowest of its ports', which changes as they go.
    for bridge, hardware, address in (
        (BRIDGE, "02:00:00:00:00:01", f"{first.pod_gateway}/20"),
        (NODES_BRIDGE, first.hardware, f"{ROUTER}/24"),
    ):
        run_ip(
            control_plane,
            busybox,
            f"link add name {bridge} type bridge",
            f"link set {bridge} address {hardware}",
            f"address add {address} dev {bridge}",
            f"link set {bridge} up",
        )
    # There is a default route only because kubelet wants one.
    run_ip(control_plane, busybox, "link set lo up", f"route add default dev {BRIDGE}")
    _forward(control_plane)


def plug_in(node: Namespaces, control_plane: Namespaces, busybox: Path) -> None:
    """Join a node's new network namespace to the bridge, by a link that is named after it."""
    name = node.layout.name
    own = Addresses.of(name)
    with suppress(SandboxError):  # The kernel takes its time over the link from before a reboot.
        run_ip(control_plane, busybox, f"link delete {name}")
    run_ip(
        node,
        busybox,
        "link set lo up",
        "link add name eth0 type veth",  # Busybox cannot name the peer, so that is veth0.
        f"link set veth0 name {name}",
        f"link set {name} netns {control_plane.init_pid}",
        f"link set eth0 address {own.hardware}",
        f"address add {own.node}/24 dev eth0",
        "link set eth0 up",
        f"route add default via {ROUTER}",
    )
    _forward(node)
    route = f"route replace {own.pods} via {own.node}"
    run_ip(control_plane, busybox, f"link set {name} up", route)
    run_ip(control_plane, busybox, f"link set {name} master {NODES_BRIDGE}")


def run_ip(where: Namespaces, busybox: Path, *commands: str) -> None:
    for command in commands:
        run(["nsenter", f"--target={where.init_pid}", "--net", busybox, "ip", *command.split()])


def _forward(where: Namespaces) -> None:
    run(where.entering(["sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"]))
