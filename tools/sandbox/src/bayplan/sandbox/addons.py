"""What a sandbox runs only when asked: Service networking, Jaeger and a user's packages."""

import importlib.util
import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bayplan.sandbox.errors import run
from bayplan.sandbox.options import JAEGER_UI_PORT, NODE_ADDRESS, OTLP_PORT, POD_NETWORK
from bayplan.sandbox.sandbox import Sandbox

NETWORK_PROGRAMS = ("kube-proxy", "nft", "dnsmasq")
JAEGER_PROGRAMS = ("jaeger", "jaeger-all-in-one")
JAEGER_STORAGE_PORT = 17271


def start_cluster_network(sandbox: Sandbox) -> None:
    for node in sandbox.nodes:
        _start_kube_proxy(node)
    _start_dns(sandbox)
    for node in sandbox.nodes:
        node.wait_until(partial(node.fetch, 10256, "/healthz"), of="kube-proxy")


def _start_kube_proxy(sandbox: Sandbox) -> None:
    proxy = [
        "kube-proxy",
        f"--kubeconfig={sandbox.environment['KUBECONFIG']}",
        f"--hostname-override={sandbox.name}",
        f"--cluster-cidr={POD_NETWORK}",
        "--proxy-mode=nftables",
        # Replies from a pod on the same bridge would otherwise miss the reverse translation.
        "--masquerade-all",
        # Zero leaves these machine-wide settings alone.
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
        "--oom-score-adj=0",
    ]
    sandbox.spawn("kube-proxy", proxy)


def _start_dns(sandbox: Sandbox) -> None:
    sandbox.control_plane.path("/run/hosts").mkdir()
    sandbox.spawn("hosts", [sys.executable, "-m", "bayplan.sandbox.cluster_dns", "/run/hosts/all"])
    dns = [
        *("dnsmasq", "--keep-in-foreground", "--conf-file=/dev/null", "--log-facility=-"),
        *("--user=root", "--no-resolv", "--no-hosts", "--local=/#/", "--hostsdir=/run/hosts"),
        *("--bind-interfaces", f"--listen-address={NODE_ADDRESS}"),
    ]
    sandbox.spawn("dns", dns)


def start_jaeger(sandbox: Sandbox) -> None:
    """Jaeger 2 takes OTLP, but its Go module has no web pages; Jaeger 1 shows its store."""
    storage = f"127.0.0.1:{JAEGER_STORAGE_PORT}"
    pipeline = {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}
    config = {
        "receivers": {"otlp": {"protocols": {"grpc": {"endpoint": f"0.0.0.0:{OTLP_PORT}"}}}},
        "exporters": {"jaeger_storage_exporter": {"trace_storage": "memory"}},
        "extensions": {
            "jaeger_storage": {"backends": {"memory": {"memory": {"max_traces": 20_000}}}},
            "remote_storage": {"endpoint": storage, "storage": "memory"},
        },
        "service": {
            "extensions": ["jaeger_storage", "remote_storage"],
            "pipelines": {"traces": pipeline},
            "telemetry": {"metrics": {"level": "none"}},
        },
    }
    (sandbox.home / "jaeger.yaml").write_text(json.dumps(config))
    sandbox.spawn("jaeger", ["jaeger", f"--config={sandbox.home}/jaeger.yaml"])
    viewer = [
        "jaeger-all-in-one",
        f"--grpc-storage.server={storage}",
        f"--query.http-server.host-port=127.0.0.1:{JAEGER_UI_PORT}",
    ]
    # Jaeger 1 would otherwise trace its own queries into the store.
    sandbox.spawn(
        "jaeger-ui", viewer, {"SPAN_STORAGE_TYPE": "grpc-plugin", "JAEGER_DISABLED": "true"}
    )
    sandbox.wait_until(lambda: sandbox.fetch(JAEGER_UI_PORT, "/api/services"), of="jaeger-ui")


def jaeger_url(sandbox: Sandbox) -> str:
    return f"http://127.0.0.1:{sandbox.forward(JAEGER_UI_PORT)}"


def install_packages(packages: Sequence[Path], into: Path) -> None:
    """Without their dependencies, which must be installed beside bayplan."""
    installer = ["pip"] if importlib.util.find_spec("pip") else ["uv", "--system-certs", "pip"]
    paths = [package.absolute() for package in packages]
    run([sys.executable, "-m", *installer, "install", "--no-deps", "--target", into, *paths])
