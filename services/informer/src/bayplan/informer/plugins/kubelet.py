"""Finds the node's kubelet, and polls its pods and configuration."""

import asyncio
import ssl
import time
from typing import NamedTuple

import msgspec
import structlog

from bayplan.common.aio.tasks import first_of
from bayplan.common.errors import describe
from bayplan.common.kubelet.stub import KubeletError, KubeletStub
from bayplan.informer.objects import SafePod
from bayplan.informer.pace import jittered
from bayplan.informer.plugin import POLLED, PluginContext
from bayplan.informer.plugins.counters import POLLS

CONFIG_SECONDS = 300.0
RETRY_SECONDS = 10.0
FIRST_POLL_SECONDS = 3.0
MAX_PODS = 4096
MAX_ERROR_LENGTH = 1000
SOURCE_ANNOTATION = "kubernetes.io/config.source"
# The rest stays out of Redis and the API: staticPodURLHeader, for one, holds credentials.
_CONFIG_FIELDS = (
    "cgroupDriver",
    "cgroupRoot",
    "cpuManagerPolicy",
    "cpuManagerPolicyOptions",
    "kubeReserved",
    "maxPods",
    "memoryManagerPolicy",
    "reservedMemory",
    "reservedSystemCPUs",
    "systemReserved",
    "topologyManagerPolicy",
    "topologyManagerPolicyOptions",
    "topologyManagerScope",
)

log = structlog.get_logger()


class _PodList(msgspec.Struct):
    items: list[SafePod] | None = None


class _Endpoint(NamedTuple):
    address: str
    port: int
    tls: ssl.SSLContext | None


async def kubelet_informer(context: PluginContext) -> None:
    """Polls the node's kubelet. It counts as synced only once kubelet has answered or failed.

    Otherwise a node that moves to another replica would lose its static pods, cgroup folders and
    topology policy for a moment.
    """
    impatience = asyncio.get_running_loop().call_later(FIRST_POLL_SECONDS, context.synced)
    try:
        await _follow_kubelet(context)
    except Exception as error:
        # A node writes its own addresses, and must not be able to keep its replica unready.
        _fail(context, describe(error))
        raise
    finally:
        impatience.cancel()


async def _follow_kubelet(context: PluginContext) -> None:
    config = context.cluster.config
    if config.proxies_kubelets:
        await _use(context, context.cluster.kubelet_proxy.stub(context.node_name))

    async def moved(endpoint: _Endpoint | None) -> None:
        every = RETRY_SECONDS if config.kubelet_ca_file else None
        async for _ in context.changes("node", every=every):
            if _endpoint(context) != endpoint:
                return

    async for _ in context.changes("node"):
        while endpoint := _endpoint(context):
            direct = KubeletStub(
                endpoint.address,
                endpoint.port,
                scheme="https" if endpoint.tls else "http",
                timeout=config.kubelet_sync_timeout,
                tls=endpoint.tls,
                auth=context.cluster.kubelet_auth,
                server_name=config.kubelet_server_name.replace("{node}", context.node_name),
            )
            await first_of(_use(context, direct), moved(endpoint))
        if context.state.node:
            wanted = config.kubelet_preferred_address_type
            _fail(
                context,
                f"the Node has no {wanted} address, or no kubelet port; "
                "--kubelet-preferred-address-type picks another kind of address",
            )


async def _use(context: PluginContext, kubelet: KubeletStub) -> None:
    """Polls this kubelet, and lends it to the other plugins, until cancelled."""
    async with kubelet:
        context.state.kubelet = kubelet
        try:
            await _poll(context, kubelet)
        finally:
            context.state.kubelet = None


def _endpoint(context: PluginContext) -> _Endpoint | None:
    config, node = context.cluster.config, context.state.node
    if node is None:
        return None
    wanted = config.kubelet_preferred_address_type
    address = next((each.address for each in node.status.addresses if each.type == wanted), "")
    if config.kubelet_insecure_tls:
        port, tls = config.kubelet_read_only_port, None
    else:
        port = node.status.daemon_endpoints.get("kubeletEndpoint", {}).get("Port", 0)
        tls = context.cluster.kubelet_tls()
    return _Endpoint(address, port, tls) if address and 0 < port < 65536 else None


async def _poll(context: PluginContext, kubelet: KubeletStub) -> None:
    config, state = context.cluster.config, context.state
    # The read-only port does not serve the configuration.
    reads_config = not (config.disable_query_kubelet_config or config.kubelet_insecure_tls)
    interval, config_due = config.kubelet_sync_interval, 0.0
    while True:
        path = "pods"
        try:
            if interval > 0:
                await _read_pods(context, kubelet)
                POLLS.labels(path, "ok").inc()
            if reads_config and time.monotonic() >= config_due:
                path = "configz"
                found = await kubelet.get_kubelet_configuration()
                state.kubelet_config = {f: found[f] for f in _CONFIG_FIELDS if f in found}
                config_due = time.monotonic() + jittered(CONFIG_SECONDS)
                POLLS.labels(path, "ok").inc()
            state.kubelet_error = ""
            context.synced()
        except KubeletError as error:
            POLLS.labels(path, "error").inc()
            _fail(context, str(error))
            config_due = 0.0  # It may be restarting, with another configuration.
        await context.rest(interval if interval > 0 else RETRY_SECONDS)


async def _read_pods(context: PluginContext, kubelet: KubeletStub) -> None:
    pods = (await kubelet.get("/pods/", _PodList)).items or []
    if len(pods) > MAX_PODS:
        raise KubeletError(f"kubelet lists {len(pods)} pods; the limit is {MAX_PODS}")
    context.state.kubelet_uids = frozenset(pod.metadata.uid for pod in pods)
    context.state.static_pods = tuple(
        pod for pod in pods if pod.metadata.annotations.get(SOURCE_ANNOTATION, "api") != "api"
    )
    context.cluster.signals.send(POLLED, context.node_name)


def _fail(context: PluginContext, reason: str) -> None:
    reason = reason[:MAX_ERROR_LENGTH]
    if reason != context.state.kubelet_error:
        log.warning("cannot read kubelet", node=context.node_name, error=reason)
    context.state.kubelet_error = reason
    context.synced()
