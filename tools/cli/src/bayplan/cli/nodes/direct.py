"""Reads nodes with no informer: reports from their services, and the rest from the API server."""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import DecodeError

from bayplan.api.report.v1.report_pb2 import Report
from bayplan.cli.access import list_if_allowed
from bayplan.cli.nodes.installation import Installation, NoAnswerError, ServicePod
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.aio.tasks import cancel_all
from bayplan.common.inspection.pages import KubeletAnswers
from bayplan.common.kube.client import KubeClient
from bayplan.common.kube.objects import Node, Pod
from bayplan.common.kube.resources import NODES, PODS
from bayplan.common.reports.view import FRESH, STALE, ReportView
from bayplan.informer.server.messages import node_message

T = TypeVar("T")


@dataclass(frozen=True)
class ClusterObjects:
    """By node. Either is empty for a user who may not list that kind."""

    nodes: Mapping[str, Node] = field(default_factory=dict)
    pods: Mapping[str, Sequence[Pod]] | None = None

    def describe(self, node: NodeReports) -> NodeReports:
        """The node with its pods, and with its Node in the form in which the informer gives it."""
        pods = (self.pods or {}).get(node.name, ())
        if node.state.name or not (found := self.nodes.get(node.name)):
            return replace(node, pods=pods)
        state = node_message(found)
        state.has_synced = self.pods is not None
        return replace(node, state=state, pods=pods)


async def cluster_objects(kube: KubeClient, name: str) -> ClusterObjects:
    listed = await list_if_allowed(kube, NODES, Node, fields=name and f"metadata.name={name}")
    nodes = {node.metadata.name: node for node in listed or ()}
    on_a_node = f"spec.nodeName={name}" if name else "spec.nodeName!="
    if (pods := await list_if_allowed(kube, PODS, Pod, fields=on_a_node)) is None:
        return ClusterObjects(nodes)
    by_node = defaultdict(list)
    for pod in pods:
        by_node[pod.spec.node_name].append(pod)
    return ClusterObjects(nodes, by_node)


async def ask_services(
    installation: Installation, node: NodeReports, pods: Mapping[str, ServicePod]
) -> NodeReports:
    """The node with what its services say now. What a silent one said before still stands."""
    views = {service: ReportView(STALE, node.view(service).report) for service in pods}
    if node.ready is False:  # The API server would wait in vain for its kubelet.
        return replace(node, views=views)
    silences: dict[str, str] = {}

    async def ask(service: str) -> None:
        try:
            report = Report.FromString(await installation.ask(pods[service], "report"))
            views[service] = ReportView(FRESH, report)
        except (NoAnswerError, DecodeError) as error:
            silences[service] = pods[service].trouble or f"{error}{pods[service].last_words}"

    await all_of(map(ask, pods))
    node = replace(node, views=views, silences=silences)
    answering = [pods[service] for service, view in views.items() if view.freshness == FRESH]
    if node.knows_holders or not answering:
        return node
    try:
        page = await installation.ask(answering[0], "kubelet")
        return replace(node, kubelet=msgspec.msgpack.decode(page, type=KubeletAnswers))
    except (NoAnswerError, msgspec.DecodeError) as error:
        return replace(node, silences=silences | {"kubelet": str(error)})


def with_silent_services(node: NodeReports, pods: Mapping[str, ServicePod]) -> NodeReports:
    """To the informer, a service that has never reported looks like one that is not deployed."""
    silences = {
        service: pod.trouble or f"its pod runs, but no report arrives{pod.last_words}"
        for service, pod in pods.items()
        if node.view(service).freshness != FRESH
    }
    views = {service: ReportView(STALE, node.view(service).report) for service in silences}
    return replace(node, views={**node.views, **views}, silences={**node.silences, **silences})


async def all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results in order. The first error ends the rest, and is raised as it is."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)
