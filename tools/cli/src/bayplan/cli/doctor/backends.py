"""Checks of Redis and the collector: by a call if an address is given, else from the cluster."""

import os
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from bayplan.cli.doctor.findings import Check, Finding
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.errors import describe
from bayplan.common.kube.client import Json, KubeClient
from bayplan.common.kube.objects import ConfigMap
from bayplan.common.kube.resources import CONFIG_MAPS, PODS, Resource
from bayplan.informer.redis_client import connect_redis, is_cache_error

DEADLINE_SECONDS = 5.0
ENDPOINT_SLICES = Resource("discovery.k8s.io", "v1", "endpointslices")
REDIS_FIX = "start Redis, and check the informer's --redis-url and password; it refills itself"
ARRIVAL_FIX = (
    "read the logs: a node service says why it cannot reach the informer, and that one, Redis"
)
COLLECTOR_FIX = "start the collector, or point OTEL_EXPORTER_OTLP_ENDPOINT at an OTLP gRPC port"
_VARIABLES: dict[str, tuple[Check, str]] = {
    "BAYPLAN_REDIS_URL": ("redis", REDIS_FIX),
    "OTEL_EXPORTER_OTLP_ENDPOINT": ("collector", COLLECTOR_FIX),
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": ("collector", COLLECTOR_FIX),
}


async def check_redis(url: str, password_file: Path | None) -> Finding:
    try:
        async with connect_redis(url, password_file=password_file) as redis:
            await redis.ping()
    except Exception as error:
        if not is_cache_error(error):
            raise
        return Finding("redis", "fault", f"Redis does not answer: {describe(error)}", REDIS_FIX)
    return Finding("redis", "ok", "Redis answers")


def check_reports_arrive(
    informed: Sequence[NodeReports], asked: Sequence[NodeReports]
) -> Iterator[Finding]:
    """The informer reads each report back from Redis, so a fresh one proves the whole way.

    `asked` has the same nodes, with what those that were asked said themselves.
    """
    informed = [node for node in informed if node.ready is not False]
    if any(node.unknown for node in informed):
        problem = "the informer has no Redis, so it cannot read the nodes' reports"
        fix = "add the component redis to your overlay, or set redis.enabled in the chart"
        yield Finding("redis", "warning", problem, fix)
        return
    arrived = {node.name: node.fresh for node in informed}
    lost = {
        node.name: services
        for node in asked
        if (services := [s for s in node.fresh if s not in arrived.get(node.name, [s])])
    }
    for name, services in lost.items():
        problem = f"these run, and their reports do not reach the informer: {', '.join(services)}"
        yield Finding("redis", "fault", problem, ARRIVAL_FIX, (name,))
    if lost:
        return
    if any(node.fresh for node in informed):
        yield Finding("redis", "ok", "reports reach the informer")
    elif any(node.stale for node in informed):
        yield Finding("redis", "fault", "no report reaches the informer any more", ARRIVAL_FIX)


async def check_collector(endpoint: str) -> Finding:
    """Sends an export with no spans, which an open port of another kind would not accept."""
    try:
        address, channel = _collector_channel(endpoint)
    except (OSError, ValueError) as error:
        fix = "write it as http://HOST:4317, and check the OTEL_EXPORTER_OTLP_* variables"
        return Finding("collector", "fault", f"its settings are unusable: {error}", fix)
    async with channel:
        export: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        try:
            await export(b"", timeout=DEADLINE_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.UNAUTHENTICATED:
                problem = f"{address} takes no spans: {describe(error)}"
                return Finding("collector", "fault", problem, COLLECTOR_FIX)
    return Finding("collector", "ok", f"{address} speaks OTLP")


def _collector_channel(endpoint: str) -> tuple[str, grpc.aio.Channel]:
    """With TLS or without, by the exporter's own rules."""
    url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    if not url.hostname:
        raise ValueError("the endpoint names no host")
    address = url.netloc.rpartition("@")[2]
    insecure = os.environ.get("OTEL_EXPORTER_OTLP_INSECURE", "").lower() == "true"
    if url.scheme == "http" or (insecure and not url.scheme):
        return address, grpc.aio.insecure_channel(address)
    authority = os.environ.get("OTEL_EXPORTER_OTLP_CERTIFICATE")
    trusted = grpc.ssl_channel_credentials(Path(authority).read_bytes() if authority else None)
    return address, grpc.aio.secure_channel(address, trusted)


async def check_configured_services(kube: KubeClient, own: str) -> AsyncIterator[Finding]:
    """A Service that the pods in namespace `own` name as Redis or collector needs a ready pod."""
    pods = await kube.list_all(
        PODS, Json, namespace=own, labels="app.kubernetes.io/part-of=bayplan"
    )
    variables = {
        repr(variable): variable
        for pod in pods.items
        for container in pod["spec"]["containers"]
        for variable in container.get("env", ())
        if variable["name"] in _VARIABLES
    }
    for variable in variables.values():
        check, fix = _VARIABLES[variable["name"]]
        address = await _value(kube, own, variable)
        host = address.rpartition("://")[2].rpartition("@")[2].split("/")[0].split(":")[0]
        match host.split("."):
            case [name, namespace, "svc", *_]:
                pass
            case [name] if name not in ("", "localhost") and name[0].isalpha():
                namespace = own
            case _:
                continue
        labels = f"kubernetes.io/service-name={name}"
        slices = await kube.list_all(ENDPOINT_SLICES, Json, namespace=namespace, labels=labels)
        endpoints = [endpoint for each in slices.items for endpoint in each.get("endpoints") or ()]
        if any(endpoint.get("conditions", {}).get("ready", True) for endpoint in endpoints):
            yield Finding(check, "ok", f"Service {namespace}/{name} has a ready pod")
        else:
            yield Finding(check, "fault", f"Service {namespace}/{name} has no ready pod", fix)


async def _value(kube: KubeClient, own: str, variable: Json) -> str:
    """A value that is kept in a Secret is left there."""
    if not (source := variable.get("valueFrom", {}).get("configMapKeyRef")):
        return str(variable.get("value", ""))
    found = await kube.find(CONFIG_MAPS, str(source["name"]), ConfigMap, namespace=own)
    return found.data.get(str(source["key"]), "") if found else ""
