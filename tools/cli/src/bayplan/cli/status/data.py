"""What `bayplan status -o json` gives. Scripts read these names, so they only ever grow."""

from collections.abc import Sequence
from dataclasses import asdict

from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings, HeldDevice, PodHoldings
from bayplan.api.report.v1.types_pb2 import Freshness
from bayplan.cli.nodes.attention import Item, needing_attention
from bayplan.cli.nodes.figures import resource_figures
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.reports.view import FRESH, NODE_SERVICES, NOT_DEPLOYED, STALE

Data = dict[str, object]
_FRESHNESS: dict[Freshness.ValueType, str] = {
    FRESH: "fresh",
    STALE: "stale",
    NOT_DEPLOYED: "not-deployed",
}


def status_data(nodes: Sequence[NodeReports], namespace: str | None) -> Data:
    return {
        "attention": [_item(item) for item in attention_in(nodes, namespace)],
        "nodes": [_node(node, namespace) for node in nodes],
    }


def attention_in(nodes: Sequence[NodeReports], namespace: str | None) -> list[Item]:
    """What is about no pod concerns every namespace."""
    items = needing_attention(nodes)
    return [i for i in items if not (namespace and i.pod) or i.pod.startswith(f"{namespace}/")]


def pods_in(node: NodeReports, namespace: str | None) -> list[PodHoldings]:
    return [pod for pod in node.holdings.pods if namespace in (None, pod.pod.namespace)]


def _item(item: Item) -> Data:
    subject = {"pod": item.pod, "resource": item.resource, "id": item.id}
    named = {name: value for name, value in subject.items() if value}
    return {"kind": item.kind, "node": item.node, "message": item.message, **named}


def _node(node: NodeReports, namespace: str | None) -> Data:
    def device(held: HeldDevice) -> Data:
        data: Data = {"resource": held.resource, "id": held.id, "physical_id": held.physical_id}
        return data | ({"container_unknown": True} if held.container_unknown else {})

    def container(held: ContainerHoldings) -> Data:
        data: Data = {
            "name": held.name,
            "cpus": list(held.cpus),
            "memory_nodes": list(held.memory_nodes),
            "devices": list(map(device, held.devices)),
        }
        return data | ({"cpu_driver": held.cpu_driver} if held.cpu_driver else {})

    return {
        "name": node.name,
        "ready": node.ready,
        "reports": {s: _FRESHNESS.get(node.view(s).freshness, "unknown") for s in NODE_SERVICES},
        "resources": list(map(asdict, resource_figures(node))),
        "pods": [
            {
                "namespace": pod.pod.namespace,
                "name": pod.pod.name,
                "containers": list(map(container, pod.containers)),
            }
            for pod in pods_in(node, namespace)
        ],
    }
