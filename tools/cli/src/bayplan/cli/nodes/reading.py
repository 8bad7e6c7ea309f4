"""Chooses where the nodes' reports are read: the informer, each node, or this node's sockets."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace

from bayplan.api.informer.v1.informer_pb2 import NodeState
from bayplan.cli.access import Access
from bayplan.cli.nodes.direct import all_of, ask_services, cluster_objects, with_silent_services
from bayplan.cli.nodes.installation import Installation, ServicePod
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.nodes.sockets import follow_this_node, has_sockets, read_this_node
from bayplan.cli.output import warn
from bayplan.common.aio.retry import backoff
from bayplan.common.errors import CommandError
from bayplan.common.kube.client import ApiError, KubeClient
from bayplan.common.reports.view import NODE_SERVICES, ReportView
from bayplan.informer.client import Informer, NotDeployedError, UnreachableError, connect_informer

POLL_SECONDS = 3.0
"""Between two looks of a watch that the informer cannot serve."""


@dataclass(frozen=True, kw_only=True)
class Look:
    """One look at the cluster."""

    nodes: Sequence[NodeReports]
    informed: Sequence[NodeReports] = ()
    """What the informer alone said."""
    informer_error: UnreachableError | None = None
    service_pods: Mapping[str, Mapping[str, ServicePod]] = field(default_factory=dict)
    """Looked for only if some node lacks a fresh report."""
    missing_pods: Mapping[str, int] = field(default_factory=dict)
    """For each service that has a DaemonSet. Looked for with `service_pods`."""
    error: Exception | None = None
    """Why the nodes themselves could not be asked."""

    def marked(self, node: NodeReports) -> NodeReports:
        """The node, knowing which of its silent services have no pod there and are owed none."""
        if not self.missing_pods:  # The services do not run as DaemonSets, or that is not known.
            return node
        off = {
            service
            for service in {*node.stale, *node.turned_off} & {*NODE_SERVICES}
            if service not in self.service_pods.get(node.name, {})
            and not self.missing_pods.get(service)
        }
        return replace(node, turned_off=frozenset(off))


async def read_nodes(
    access: Access, name: str = "", *, watch: bool = False
) -> AsyncGenerator[list[NodeReports], None]:
    """One node or all: once, or with `watch` after every change. Raises CommandError."""
    if not (credentials := access.credentials()):
        async for node in _from_sockets(access, name, watch):
            yield [node]
        return
    async with KubeClient(credentials) as kube:
        installation = await Installation.find(kube)
        look = await look_at_cluster(installation, access, name)
        _say_what_is_missing(look, installation, name)
        yield list(look.nodes)
        if not watch:
            return
        if look.informer_error or look.nodes != look.informed:
            changes = _poll(installation, access, name)
        else:
            changes = _watch_informer(installation, access, name)
        async for nodes in changes:
            yield nodes


async def look_at_cluster(installation: Installation, access: Access, name: str = "") -> Look:
    """Asks the informer, and then each node of which it knows too little."""
    try:
        async with _informer(installation, access) as informer:
            informed = from_informer(await informer.nodes(name))
        look = Look(nodes=informed, informed=informed)
        if not any(node.unknown or node.stale or node.missing for node in informed):
            return look
    except UnreachableError as error:
        look = Look(nodes=(), informer_error=error)
    try:
        look = replace(look, service_pods=await installation.service_pods(name))
        look = replace(look, missing_pods=await installation.missing_pods())
    except ApiError as error:
        look = replace(look, error=error)
    look = replace(look, nodes=[look.marked(node) for node in look.informed])
    if look.informer_error or any(
        node.is_incomplete or (node.name in look.service_pods and not node.knows_holders)
        for node in look.nodes
    ):
        return await _ask_nodes(installation, access, name, look)
    nodes = [with_silent_services(n, look.service_pods.get(n.name, {})) for n in look.nodes]
    return replace(look, nodes=nodes, error=None)


async def _ask_nodes(installation: Installation, access: Access, name: str, look: Look) -> Look:
    objects = await cluster_objects(installation.kube, name)
    names = {*look.service_pods, *(objects.nodes if look.service_pods else ())}
    nodes = {each: NodeReports(each, {}) for each in names} | {n.name: n for n in look.informed}
    local = {}
    if not access.names_a_cluster and has_sockets(access):
        here = await read_this_node(access)
        if name in ("", here.name):
            here = replace(here, state=nodes.get(here.name, here).state)
            local[here.name] = nodes[here.name] = objects.describe(here)

    async def completed(node: NodeReports) -> NodeReports:
        node, pods = look.marked(node), look.service_pods.get(node.name, {})
        if pods and not node.knows_holders and node.name not in local:
            return await ask_services(installation, objects.describe(node), pods)
        return with_silent_services(objects.describe(node), pods)

    try:
        return replace(look, nodes=await all_of(completed(nodes[each]) for each in sorted(nodes)))
    except (ApiError, CommandError) as error:
        return replace(look, nodes=look.informed or list(local.values()), error=error)


def from_informer(states: Iterable[NodeState]) -> list[NodeReports]:
    return [
        NodeReports(
            state.name,
            {
                each.service: ReportView(
                    each.freshness, each.report if each.HasField("report") else None
                )
                for each in state.reports
            },
            state,
        )
        for state in sorted(states, key=lambda state: state.name)
    ]


def _informer(installation: Installation, access: Access) -> AbstractAsyncContextManager[Informer]:
    # The variables that name an informer may belong to another cluster than a named context.
    direct = not access.context
    return connect_informer(installation.kube, direct=direct, namespace=installation.namespace)


def _say_what_is_missing(look: Look, installation: Installation, name: str) -> None:
    """Raises where there is nothing to show. An informer that is not deployed is no fault."""
    if look.informer_error is None:
        if look.error:
            warn(f"cannot ask the nodes for what the informer lacks: {look.error}")
        return
    absent = isinstance(look.informer_error, NotDeployedError)
    if not look.nodes:
        if not absent:
            raise look.informer_error
        if look.error:
            raise CommandError(f"cannot ask the nodes: {look.error}")
        where = f" on a node named {name}" if name else ""
        raise CommandError(
            f"namespace {installation.namespace} has no pod of bayplan{where}; "
            "if it is installed elsewhere, set BAYPLAN_NAMESPACE"
        )
    if look.error or not look.service_pods:
        warn(f"{look.error or look.informer_error}; showing this node alone, from its sockets")
    elif not absent:
        warn(f"{look.informer_error}; asking each node instead")


async def _poll(
    installation: Installation, access: Access, name: str
) -> AsyncIterator[list[NodeReports]]:
    failures = 0
    while True:
        await asyncio.sleep(POLL_SECONDS)
        look = await look_at_cluster(installation, access, name)
        failures = 0 if look.nodes else failures + 1
        if look.nodes:
            yield list(look.nodes)
        elif failures == 2:
            _warn_of_outage(look.error or look.informer_error)


async def _watch_informer(
    installation: Installation, access: Access, name: str
) -> AsyncIterator[list[NodeReports]]:
    """A watch that has begun outlives its token and its replica."""
    failures = 0
    while True:
        try:
            async with _informer(installation, access) as informer:
                async for states in informer.watch(name):
                    failures = 0
                    yield from_informer(states)
        except UnreachableError as error:
            if (failures := failures + 1) == 2:
                _warn_of_outage(error)
            await asyncio.sleep(backoff(failures, first=0.5))


def _warn_of_outage(error: Exception | None) -> None:
    warn(f"{error}; what is shown may be out of date until it is back")


async def _from_sockets(access: Access, name: str, watch: bool) -> AsyncIterator[NodeReports]:
    node = await read_this_node(access)
    if not node.deployed:
        advice = "" if access.local else ", and no cluster is configured; pass --kubeconfig"
        raise CommandError(f"no bayplan service has a socket in {access.run_dir}{advice}")
    if name not in ("", node.name):
        raise CommandError(f"this is node {node.name}; it takes a cluster to see {name}")
    yield node
    if watch:
        async for later in follow_this_node(access, node):
            yield later
