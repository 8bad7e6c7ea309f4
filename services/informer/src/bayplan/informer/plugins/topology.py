"""Keeps the node's NodeResourceTopology and Device objects true to its reports."""

import asyncio
from collections.abc import Callable
from functools import partial

import structlog

from bayplan.common.aio.retry import retrying
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.kube.client import ApiError, Json, has_status
from bayplan.common.kube.resources import Resource
from bayplan.common.reports.view import NOT_DEPLOYED
from bayplan.informer.objects import DEVICES, TOPOLOGIES, BareObject
from bayplan.informer.plugin import PluginContext
from bayplan.informer.plugins.counters import WRITES
from bayplan.informer.topology.gpus import describe_gpus, merge_gpus
from bayplan.informer.topology.koordinator import RESOURCE_STATUS
from bayplan.informer.topology.zones import describe_topology, merge_topology, withdraw_topology

SETTLE_SECONDS = 0.05
REFILL_INTERVALS = 20
SMALL_BYTES = 32 << 10
log = structlog.get_logger()


async def node_topo_informer(context: PluginContext) -> None:
    config, state = context.cluster.config, context.state
    if config.node_topology_sync_interval <= 0:
        return
    await context.all_synced("nodeInformer", "kubeletInformer", "podsInformer", "reportsInformer")
    async with Supervisor() as tasks:
        if config.feature_gates.node_topology_report:
            write = partial(_keep_written, context, TOPOLOGIES, "topology", merge_topology)
            tasks.start("write-topology", write)
            tasks.start("withdraw-topology", _withdraw_when_expired, context)
        async for _ in context.changes("reports", "pods", "node", "kubelet_config"):
            # The change that caused this is delivered first, and a burst is worked out once.
            await asyncio.sleep(SETTLE_SECONDS)
            try:
                state.topology = await _describe(context)
            finally:
                context.synced()  # A report that breaks this must not hide the node's pods.


async def _describe(context: PluginContext) -> Json | None:
    state = context.state
    if not state.node or not any(view.report for view in state.reports.values()):
        return None
    describe = partial(
        describe_topology,
        state.node,
        state.pods,
        state.reports,
        state.kubelet_config,
        huge_pages=context.cluster.config.feature_gates.huge_page_report,
    )
    # A large or hostile input would hold up other nodes. For the rest a thread costs more than it
    # saves, since the event loop waits for the interpreter's lock after each system call.
    size = sum(view.report.ByteSize() for view in state.reports.values() if view.report)
    is_pinned = any(RESOURCE_STATUS in meta.pod.metadata.annotations for meta in state.pods)
    return await asyncio.to_thread(describe) if is_pinned or size > SMALL_BYTES else describe()


async def _withdraw_when_expired(context: PluginContext) -> None:
    """Takes the figures back once no report describes the machine, since they can only go wrong."""
    cluster, state, name = context.cluster, context.state, context.node_name
    objects = cluster.watch(TOPOLOGIES, BareObject)

    def have_expired() -> bool:
        views = [state.reports.get(service) for service in ("orm", "podresources")]
        return all(view and view.freshness == NOT_DEPLOYED for view in views)

    await context.tenure.begun.until(bool)
    async for _ in context.changes("reports", TOPOLOGIES.plural):
        if not (have_expired() and objects.get(name)):
            continue
        # A Redis that is new looks the same, until the nodes have sent their reports again.
        await asyncio.sleep(REFILL_INTERVALS * cluster.config.node_topology_sync_interval)
        current = await cluster.client.find(TOPOLOGIES, name, Json)
        bare = current and state.node and withdraw_topology(current, state.node)
        if bare and have_expired() and context.tenure.held():
            await cluster.client.replace(TOPOLOGIES, bare)
            WRITES.labels(TOPOLOGIES.plural).inc()


async def device_informer(context: PluginContext) -> None:
    config, state = context.cluster.config, context.state
    if config.node_topology_sync_interval <= 0 or not config.feature_gates.accelerators:
        return
    context.synced()
    await context.all_synced()
    async with Supervisor() as tasks:
        tasks.start("write-devices", _keep_written, context, DEVICES, "gpus", merge_gpus)
        async for _ in context.changes("reports", "node"):
            state.gpus = describe_gpus(state.node, state.reports) if state.node else None


async def _keep_written(
    context: PluginContext,
    resource: Resource,
    field: str,
    merge: Callable[[Json | None, Json], Json | None],
) -> None:
    """Looks at the object when what we want has changed, or when somebody else has touched it."""
    cluster, name = context.cluster, context.node_name
    objects = cluster.watch(resource, BareObject)
    settled: tuple[Json, str] | None = None

    async def reconcile() -> bool:
        nonlocal settled
        wanted, seen = getattr(context.state, field), objects.get(name)
        version = seen.metadata.resource_version if seen else ""
        if not objects.served.value or wanted is None or settled == (wanted, version):
            return False
        current = await cluster.client.find(resource, name, Json)
        merged = merge(current, wanted)
        # The write carries the version just read, so it fails if a later owner has written since.
        if written := merged != current:
            if merged is None or not context.tenure.held():
                return False
            save = cluster.client.replace if current else cluster.client.create
            current = await save(resource, merged)
            WRITES.labels(resource.plural).inc()
        settled = wanted, current["metadata"]["resourceVersion"] if current else ""
        return written

    await context.tenure.begun.until(bool)
    if objects.get(name):
        # An earlier owner wrote it. When many nodes are taken over at once, their pods come first.
        await context.rest(cluster.config.node_topology_sync_interval)
    async for _ in context.changes(field, resource.plural):
        try:
            written: bool = await retrying(
                f"write {resource.plural}/{name}",
                when=lambda error: isinstance(error, ApiError) and not has_status(error, 413, 422),
                first=0.2,
                longest=60,
            )(reconcile)
        except ApiError as error:
            log.warning("the API server refuses this object", node=name, error=str(error)[:1000])
            written = True
        if written:
            await asyncio.sleep(cluster.config.node_topology_sync_interval)
