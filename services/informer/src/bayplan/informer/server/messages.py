"""A node's state as the API gives it."""

from collections.abc import Mapping

import msgspec

from bayplan.api.informer.v1 import informer_pb2 as api
from bayplan.common.kube.client import Json
from bayplan.common.kube.objects import Node, Quantity, within_budget
from bayplan.common.reports.view import NODE_SERVICES, STALE, ReportView
from bayplan.informer.objects import PodMeta
from bayplan.informer.plugin import PluginState

TOPICS = ("node", "pods", "node_slo", "topology", "reports", "kubelet_config", "kubelet_error")
"""The fields of the state that a message is made from."""


def outline(node: Node, replica: str, *, has_cache: bool) -> api.NodeState:
    """What any replica can say from the Node object alone."""
    message = node_message(node, replica)
    for service in NODE_SERVICES:
        message.reports.add(service=service, freshness=STALE if has_cache else None)
    return message


class StateEncoder:
    """Serialises one node's state. Joined messages merge, so each pod's bytes can be kept."""

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._pods: dict[int, tuple[PodMeta, bytes]] = {}

    def encode(self, node: Node, state: PluginState) -> bytes:
        message = node_message(node, self._replica)
        message.has_synced = True
        message.node_slo_json = _json(state.node_slo)
        message.topology_json = _json(state.topology)
        message.kubelet_config_json = _json(state.kubelet_config)
        message.kubelet_error = state.kubelet_error
        for service in NODE_SERVICES:
            view: ReportView | None = state.reports.get(service)
            entry = message.reports.add(service=service)
            if view:
                entry.freshness = view.freshness
            if view and view.report:
                entry.report.CopyFrom(view.report)
        self._pods = {
            id(meta): self._pods.get(id(meta)) or (meta, _encode_pod(meta)) for meta in state.pods
        }
        pods = (content for _, content in self._pods.values())
        return b"".join([message.SerializeToString(deterministic=True), *pods])


def node_message(node: Node, replica: str = "") -> api.NodeState:
    return api.NodeState(
        name=node.metadata.name,
        uid=node.metadata.uid,
        labels=node.metadata.labels,
        annotations=node.metadata.annotations,
        capacity=_quantities(node.status.capacity),
        allocatable=_quantities(node.status.allocatable),
        ready=node.is_ready,
        replica=replica,
    )


def _encode_pod(meta: PodMeta) -> bytes:
    metadata, spec, status = meta.pod.metadata, meta.pod.spec, meta.pod.status
    statuses = status.all_container_statuses
    ids = {each.name: each.container_id for each in statuses}
    pod = api.Pod(
        namespace=metadata.namespace,
        name=metadata.name,
        uid=metadata.uid,
        node_uid=meta.uid,
        phase=status.phase,
        qos_class=meta.pod.qos_class,
        cgroup_dir=meta.cgroup_dir,
        labels=within_budget(metadata.labels),
        annotations=within_budget(metadata.annotations),
        terminating=metadata.deletion_timestamp is not None,
        priority=spec.priority,
        overhead=_quantities(spec.overhead),
        requests=_quantities(spec.resources.requests if spec.resources else {}),
        containers=[
            api.Container(
                name=container.name,
                init=init,
                sidecar=init and container.restart_policy == "Always",
                id=ids.get(container.name, ""),
                requests=_quantities(container.resources.requests),
                limits=_quantities(container.resources.limits),
            )
            for init, containers in ((True, spec.init_containers), (False, spec.containers))
            for container in containers
        ],
    )
    return api.NodeState(pods=[pod]).SerializeToString(deterministic=True)


def _quantities(amounts: Mapping[str, Quantity]) -> dict[str, str]:
    return {name: str(amount) for name, amount in amounts.items()}


def _json(value: Json | None) -> str:
    return "" if value is None else msgspec.json.encode(value).decode()
