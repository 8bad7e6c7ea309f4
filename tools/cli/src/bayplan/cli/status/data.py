"""What `bayplan status -o json` gives. Scripts read these names, so they only ever grow."""

from dataclasses import asdict

from bayplan.api.report.v1.holdings_pb2 import ContainerHoldings, HeldDevice, PodHoldings
from bayplan.api.report.v1.types_pb2 import Freshness, PodRef
from bayplan.cli.cluster.overview import Overview
from bayplan.cli.nodes.attention import Item
from bayplan.cli.nodes.reports import NodeReports
from bayplan.common.reports.view import FRESH, NODE_SERVICES, NOT_DEPLOYED, STALE

Data = dict[str, object]
_FRESHNESS: dict[Freshness.ValueType, str] = {
    FRESH: "fresh",
    STALE: "stale",
    NOT_DEPLOYED: "not-deployed",
}


def status_data(overview: Overview) -> Data:
    return {
        "attention": list(map(_item, overview.attention)),
        "queues": [{"resources": [*key], "pods": pods} for key, pods in overview.queues.items()],
        "nodes": [_node(node, overview) for node in overview.nodes],
    }


def versions(node: NodeReports) -> dict[str, str]:
    """By service. 0.1.0 is the one release whose reports do not say."""
    return {s: node.report(s).version or "0.1.0" for s in NODE_SERVICES if node.view(s).report}


def pods_in(node: NodeReports, namespace: str | None) -> list[PodHoldings]:
    return [pod for pod in node.holdings.pods if namespace in (None, pod.pod.namespace)]


def _item(item: Item) -> Data:
    subject = {"pod": item.pod, "resource": item.resource, "id": item.id}
    named = {name: value for name, value in subject.items() if value}
    return {"kind": item.kind, "node": item.node, "message": item.message, **named}


def _node(node: NodeReports, overview: Overview) -> Data:
    def device(held: HeldDevice, pod: PodRef) -> Data:
        data: Data = {"resource": held.resource, "id": held.id, "physical_id": held.physical_id}
        marks = {"container_unknown": held.container_unknown, "waiting": node.waits(pod)}
        return data | {name: True for name, applies in marks.items() if applies}

    def container(held: ContainerHoldings, pod: PodRef) -> Data:
        data: Data = {
            "name": held.name,
            "cpus": list(held.cpus),
            "memory_nodes": list(held.memory_nodes),
            "devices": [device(each, pod) for each in held.devices],
        }
        return data | ({"cpu_driver": held.cpu_driver} if held.cpu_driver else {})

    return {
        "name": node.name,
        "ready": node.ready,
        "reports": {s: _FRESHNESS.get(node.view(s).freshness, "unknown") for s in NODE_SERVICES},
        "versions": versions(node),
        "awaiting_inventory": overview.awaiting_inventory(node),
        "resources": list(map(asdict, overview.figures[node.name])),
        "memory_limits": [
            {"resource": e.resource, "id": e.id, "enforced_by": e.enforced_by, "reason": e.reason}
            for e in node.dra.memory_limits
        ],
        "pods": [
            {
                "namespace": pod.pod.namespace,
                "name": pod.pod.name,
                "containers": [container(each, pod.pod) for each in pod.containers],
            }
            for pod in pods_in(node, overview.namespace)
        ],
    }
