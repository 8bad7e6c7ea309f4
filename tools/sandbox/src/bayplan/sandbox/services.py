"""Runs bayplan's services in a sandbox, each as its own process with its own account."""

import sys
from collections.abc import Sequence
from pathlib import Path

from bayplan.sandbox.options import (
    API_PORT,
    FIRST_HTTP_PORT,
    INFORMER_PORT,
    NAMESPACE,
    NODE_ADDRESS,
    NODE_NAME,
    OTLP_PORT,
    REDIS_PORT,
)
from bayplan.sandbox.pki import write_kubeconfig
from bayplan.sandbox.sandbox import Sandbox


def start_service(
    sandbox: Sandbox, service: str, inventory: Path, arguments: Sequence[str] = (), alias: str = ""
) -> None:
    """An `alias` names a second instance. Its rights must have been granted."""
    name = alias or service
    kubeconfig = write_kubeconfig(
        sandbox.pki / f"{name}.kubeconfig",
        server=f"https://{NODE_ADDRESS}:{API_PORT}",
        pki=sandbox.pki,
        user={"token": sandbox.cluster.token(service, node=NODE_NAME)},
    )
    own = (
        [
            f"--listen-address=127.0.0.1:{INFORMER_PORT}",
            f"--tls-cert-file={sandbox.pki}/informer.crt",
            f"--tls-key-file={sandbox.pki}/informer.key",
            f"--namespace={NAMESPACE}",
        ]
        if service == "informer"
        else [f"--config={inventory}", f"--node-name={NODE_NAME}"]
    )
    command = [
        *(sys.executable, "-m", "bayplan.common.launch", service),
        f"--kubeconfig={kubeconfig}",
        f"--redis-url=redis://127.0.0.1:{REDIS_PORT}",
        f"--http-address=127.0.0.1:{http_port(sandbox, name)}",
        *own,
        *arguments,
    ]
    tracing = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{OTLP_PORT}",
        "OTEL_BSP_SCHEDULE_DELAY": "500",
    }
    traced = "jaeger" in sandbox.ask("status")
    # No service may fall back on the administrator's kubeconfig.
    sandbox.spawn(name, command, {"KUBECONFIG": "", **(tracing if traced else {})})


def http_port(sandbox: Sandbox, name: str) -> int:
    """By the order in which daemons were first started, so that instances never share one."""
    names = [*sandbox.ask("status"), name]
    return FIRST_HTTP_PORT + names.index(name)


def wait_for_service(sandbox: Sandbox, name: str) -> None:
    port = http_port(sandbox, name)
    sandbox.wait_until(lambda: sandbox.fetch(port, "/readyz"), of=name)
