"""Asks each node's services for their latest sample of usage.

Samples are in no report, so the informer has none. It still says which services have holders, and
only those are asked.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field

import msgspec

from bayplan.api.report.v1.types_pb2 import DOOR_DRA
from bayplan.cli.access import Access
from bayplan.cli.cluster.facts import ClusterFacts
from bayplan.cli.cluster.following import read_status
from bayplan.cli.cluster.overview import Overview
from bayplan.cli.nodes.direct import all_of
from bayplan.cli.nodes.figures import ResourceFigures
from bayplan.cli.nodes.installation import Installation, NoAnswerError, ServicePod
from bayplan.cli.nodes.reports import NodeReports
from bayplan.cli.nodes.sockets import has_sockets, read_this_node
from bayplan.common.aio.latest import Latest
from bayplan.common.aio.tasks import Supervisor
from bayplan.common.inspection.pages import PageError, read_usage_file
from bayplan.common.kube.client import KubeClient
from bayplan.node.usage.records import SAMPLE_SECONDS, HolderUsage, ServiceUsage

STALE_SECONDS = 12 * SAMPLE_SECONDS


@dataclass(frozen=True)
class NodeUsage:
    """What one node's holders use."""

    name: str
    stranded: Mapping[str, int]
    """By resource: the free devices that have no free CPU beside them."""
    holders: list[HolderUsage] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


async def read_usage(access: Access, name: str, *, watch: bool) -> AsyncIterator[list[NodeUsage]]:
    """One node or all: once, or with `watch` after each sample. Raises CommandError."""
    async with AsyncExitStack() as stack:
        changes = await stack.enter_async_context(aclosing(read_status(access, name, watch=watch)))
        status = Latest(await anext(changes))
        installation, here = None, ""
        if credentials := access.credentials():
            kube = await stack.enter_async_context(KubeClient(credentials))
            installation = await Installation.find(kube)
        if not access.names_a_cluster and has_sockets(access):
            here = (await read_this_node(access)).name

        async def follow() -> None:
            async for latest in changes:
                status.set(latest)

        if watch:
            (await stack.enter_async_context(Supervisor())).start("nodes", follow)
        asker = _Asker(access, installation, here)
        yield await asker.ask(*status.value, name)
        while watch:
            await asyncio.sleep(SAMPLE_SECONDS)
            yield await asker.ask(*status.value, name)


def measuring_services(node: NodeReports) -> set[str]:
    """Those that have given out exclusive CPUs, or a device that may be a GPU."""
    cards = {
        each.physical_id or each.id
        for each in node.holdings.devices
        if "uuid" in each.attributes or "pciBusID" in each.attributes
    }
    containers = [container for pod in node.holdings.pods for container in pod.containers]
    services = {
        "dra-driver" if device.door == DOOR_DRA else "device-plugin"
        for container in containers
        for device in container.devices
        if not cards.isdisjoint(device.physical_id.split("+"))
    }
    if any(container.cpus for container in containers):
        services.add("orm")
    return services.intersection(node.deployed)


@dataclass(frozen=True)
class _Asker:
    access: Access
    installation: Installation | None
    here: str
    """The node whose files this process can read; empty if there is none."""

    async def ask(
        self, nodes: Sequence[NodeReports], facts: ClusterFacts, name: str
    ) -> list[NodeUsage]:
        pods: Mapping[str, Mapping[str, ServicePod]] = {}
        if self.installation and any(n.name != self.here and measuring_services(n) for n in nodes):
            pods = await self.installation.service_pods(name)
        figures = Overview(nodes, facts=facts).figures
        return await all_of(self._node(n, figures[n.name], pods.get(n.name, {})) for n in nodes)

    async def _node(
        self, node: NodeReports, figures: Sequence[ResourceFigures], pods: Mapping[str, ServicePod]
    ) -> NodeUsage:
        stranded = {each.name: each.stranded for each in figures if each.stranded}
        usage = NodeUsage(node.name, stranded, caveats=list(node.caveats))
        for service in sorted(measuring_services(node)) if node.ready is not False else ():
            try:
                page = await self._page(node.name, service, pods.get(service))
                sample = msgspec.json.decode(page, type=ServiceUsage)
            except (NoAnswerError, PageError, msgspec.DecodeError) as error:
                usage.caveats.append(f"{service} gave no figures: {error}")
                continue
            if sample.holders and (age := time.time() - sample.measured_at) > STALE_SECONDS:
                usage.caveats.append(f"{service} measured its figures {age:.0f} s ago")
            usage.holders.extend(sample.holders)
        return usage

    async def _page(self, node: str, service: str, pod: ServicePod | None) -> bytes:
        if node == self.here:
            return read_usage_file(self.access.run_dir, service)
        if not (pod and self.installation):
            raise NoAnswerError("it has no pod to ask; run this command on that node")
        return await self.installation.ask(pod, "usage")
