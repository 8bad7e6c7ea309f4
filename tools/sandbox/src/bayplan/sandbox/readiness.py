"""How to tell that a daemon answers, and that a node takes pods."""

import socket
from collections.abc import Callable
from contextlib import suppress

from bayplan.common.files import is_served
from bayplan.sandbox.options import NODE_NAME, REDIS_PORT, RUNTIME_SOCKETS, SERVICES
from bayplan.sandbox.sandbox import Sandbox
from bayplan.sandbox.services import wait_for_service


def wait_for_daemon(sandbox: Sandbox, name: str) -> None:
    if name in SERVICES:
        wait_for_service(sandbox, name)
    elif name in _ANSWERS:
        sandbox.wait_until(lambda: _ANSWERS[name](sandbox), of=name)


def _redis_answers(sandbox: Sandbox) -> bool:
    address = ("127.0.0.1", sandbox.on(NODE_NAME).forward(REDIS_PORT))
    with suppress(OSError), socket.create_connection(address, timeout=5) as probe:
        probe.sendall(b"PING\r\n")
        return probe.recv(16).startswith(b"+PONG")
    return False


_ANSWERS: dict[str, Callable[[Sandbox], object]] = {
    "apiserver": lambda sandbox: sandbox.cluster.read("/readyz"),
    "containerd": lambda sandbox: is_served(sandbox.path(RUNTIME_SOCKETS["containerd"])),
    "crio": lambda sandbox: is_served(sandbox.path(RUNTIME_SOCKETS["cri-o"])),
    "kubelet": lambda sandbox: is_served(
        sandbox.path("/var/lib/kubelet/pod-resources/kubelet.sock")
    ),
    "redis": _redis_answers,
}


def node_is_ready(sandbox: Sandbox) -> bool:
    """By a report from the node's present boot."""
    status = (sandbox.cluster.read(f"/api/v1/nodes/{sandbox.name}") or {}).get("status", {})
    boot_id = sandbox.path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return status.get("nodeInfo", {}).get("bootID") == boot_id and any(
        (each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", [])
    )


def takes_pods(sandbox: Sandbox) -> bool:
    read = sandbox.cluster.read
    node = read(f"/api/v1/nodes/{sandbox.name}")
    return bool(
        node
        and not node["spec"].get("taints")
        and read("/api/v1/namespaces/default/serviceaccounts/default")
        and read("/api/v1/namespaces/default/configmaps/kube-root-ca.crt")
    )
