"""Runs bayplan's services in a sandbox, each as its own process with its own account."""

import sys
from collections.abc import Sequence
from pathlib import Path

from bayplan.sandbox import machine
from bayplan.sandbox.options import (
    API_PORT,
    FIRST_HTTP_PORT,
    INFORMER_PORT,
    INVENTORY_CONFIG_MAP,
    NAMESPACE,
    NODE_ADDRESS,
    NODE_NAME,
    OTLP_PORT,
    REDIS_PORT,
)
from bayplan.sandbox.pki import write_kubeconfig
from bayplan.sandbox.sandbox import Sandbox

GUARD = "network-guard"


def start_service(
    sandbox: Sandbox, service: str, inventory: Path, arguments: Sequence[str] = (), alias: str = ""
) -> None:
    """An `alias` names a second instance. Its rights must have been granted."""
    name = alias or service
    if service == "informer":
        sandbox = sandbox.on(NODE_NAME)
    if service == "dra-driver" and "inventory-copy" not in sandbox.ask("status"):
        _start_inventory_copy(sandbox, inventory)
    suffix = sandbox.name.removeprefix(NODE_NAME)
    kubeconfig = write_kubeconfig(
        sandbox.pki / f"{name}{suffix}.kubeconfig",
        server=f"https://{NODE_ADDRESS}:{API_PORT}",
        pki=sandbox.pki,
        user={"token": sandbox.cluster.token(service, node=sandbox.name)},
    )
    own = (
        [
            f"--listen-address=0.0.0.0:{INFORMER_PORT}",
            f"--tls-cert-file={sandbox.pki}/informer.crt",
            f"--tls-key-file={sandbox.pki}/informer.key",
            f"--namespace={NAMESPACE}",
            f"--redis-url=redis://127.0.0.1:{REDIS_PORT}",
        ]
        if service == "informer"
        else [f"--config={inventory}", f"--node-name={sandbox.name}"]
    )
    if service == "orm" and sandbox.node.layout.machine.exists():
        own.append(f"--cgroup-root={sandbox.node.layout.machine / machine.NO_CGROUPS}")
    command = [
        *(sys.executable, "-m", "bayplan.common.launch", service),
        f"--kubeconfig={kubeconfig}",
        f"--http-address=127.0.0.1:{http_port(sandbox, name)}",
        *own,
        *arguments,
    ]
    tracing = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{sandbox.control_plane_address}:{OTLP_PORT}",
        "OTEL_BSP_SCHEDULE_DELAY": "500",
    }
    traced = "jaeger" in sandbox.ask("status")
    # No service may fall back on the administrator's kubeconfig.
    variables = {"KUBECONFIG": "", **(tracing if traced else {})}
    if service != "informer":
        token = sandbox.pki / f"{name}{suffix}.token"
        token.write_text(
            sandbox.cluster.token(service, node=sandbox.name, audience="bayplan-informer")
        )
        # The informer's address and CA are in every process's environment.
        variables["BAYPLAN_INFORMER_TOKEN_FILE"] = str(token)
        variables["BAYPLAN_ACT_AS_NODE"] = str(sandbox.cluster.confines_nodes)
    sandbox.spawn(name, command, variables)


def start_guard(sandbox: Sandbox) -> None:
    """What the `network` component runs beside the DRA driver."""
    command = [sys.executable, "-m", "bayplan.node.nri.network_guard"]
    sandbox.spawn(GUARD, [*command, "/run/nri/nri.sock", "/run/bayplan/network"])


def _start_inventory_copy(sandbox: Sandbox, inventory: Path) -> None:
    command = [sys.executable, "-m", "bayplan.sandbox.inventory_copy"]
    sandbox.spawn("inventory-copy", [*command, sandbox.home, inventory])
    copy = f"/api/v1/namespaces/{NAMESPACE}/configmaps/{INVENTORY_CONFIG_MAP}"
    sandbox.wait_until(lambda: sandbox.cluster.read(copy), of="inventory-copy")


def http_port(sandbox: Sandbox, name: str) -> int:
    """The same on every node, and by the order of first use, so that instances never share one."""
    record = sandbox.home / "http-ports"
    with record.open("a+") as file:
        file.seek(0)
        if name not in file.read().split():
            file.write(f"{name}\n")
    return FIRST_HTTP_PORT + record.read_text().split().index(name)


def fetch_page(sandbox: Sandbox, name: str, path: str) -> str | None:
    """A page of a service, such as /metrics; None unless it answers 200."""
    node = sandbox.on(NODE_NAME) if name == "informer" else sandbox
    return node.fetch(http_port(sandbox, name), path)


def wait_for_service(sandbox: Sandbox, name: str) -> None:
    sandbox.wait_until(lambda: fetch_page(sandbox, name, "/readyz"), of=name)
